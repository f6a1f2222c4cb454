"""The command line. Commands only parse and print, and import lazily so that `--help` is quick."""

import signal
import sys
from collections.abc import Sequence
from types import FrameType

import typer

from warpstore.cli import bench, check, doctor, graph, inspect
from warpstore.cli.terminal import reporting_errors

__all__ = ["main"]

app = typer.Typer(
    help="GPU kernels that index files larger than GPU memory, and run on a CPU too.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(graph.app, name="graph")
app.command(cls=check.Command, short_help="Find the races in a CUDA program or a Python script.")(
    check.check
)
app.command()(inspect.inspect)
app.command()(bench.bench)
app.command()(doctor.doctor)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and raise SystemExit with its exit status."""
    # Unwind on these as on Ctrl-C, so that temporary files go too. Under nohup, SIGHUP is ignored.
    fatal = [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, _unwind)
    try:
        with reporting_errors():
            # Without standalone mode, the parser's errors are reported like any other.
            sys.exit(app(arguments, prog_name="warpstore", standalone_mode=False) or 0)
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _unwind(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)
