"""Terminal output for the commands. Control characters in file names and contents are escaped."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TextIO

import typer

from warpstore.errors import CompileError, Error, KernelError

FAILURE = 1
USAGE_ERROR = 2

_UsageError: Any = typer.BadParameter.__base__  # Typer does not export it


def show(rows: Iterable[tuple[str, str]]) -> None:
    """Print labels and values in two columns."""
    rows = list(rows)
    width = max(len(label) for label, _ in rows)
    for label, value in rows:
        _write(sys.stdout, f"{label:<{width}}  {value}")


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turn an error that the user can act on into one message and an exit status."""
    try:
        yield
    except _UsageError as error:
        _exit_with_usage(error)
    except (CompileError, KernelError) as error:
        _exit(FAILURE, *str(error).split("\n"))
    except OSError as error:
        place = "" if error.filename is None else f"{error.filename}: "
        _exit(USAGE_ERROR, place + (error.strerror or str(error)))
    except MemoryError:
        _exit(USAGE_ERROR, "this machine does not have enough memory for that")
    except (Error, ValueError, ModuleNotFoundError) as error:
        _exit(USAGE_ERROR, str(error))


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yield `report(stage, done, total)`, which draws only on a terminal. Total 0 is unknown."""
    if not sys.stderr.isatty():
        yield lambda stage, done, total: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:

        def report(stage: str, done: int, total: int) -> None:
            if bar.tasks and bar.tasks[0].description != stage:
                bar.remove_task(bar.task_ids[0])
            if not bar.tasks:
                bar.add_task(stage, total=total or None)
            bar.update(bar.task_ids[0], completed=done)

        yield report


def _exit_with_usage(error: Any) -> NoReturn:
    message, context = error.format_message(), error.ctx
    if context is not None and message == context.get_help():  # there were no arguments
        error.show()
        sys.exit(USAGE_ERROR)
    command = "warpstore" if context is None else context.command_path
    message = message[:1].lower() + message[1:].removesuffix(".")
    _exit(USAGE_ERROR, f"{message} (see `{command} --help`)")


def _exit(status: int, message: str, *details: str) -> NoReturn:
    for line in (f"warpstore: {message}", *details):
        _write(sys.stderr, line)
    sys.exit(status)


def _write(stream: TextIO, line: str) -> None:
    printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
    encoding = stream.encoding or "utf-8"
    print(printable.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
