"""`warpstore check`."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from warpstore import scratch
from warpstore.checker.options import validated
from warpstore.checker.suppressions import read_entries
from warpstore.cli import check_arguments
from warpstore.cli.options import DeviceName

_SEEDS = 2**64


class Command(TyperCommand):
    """Sets nvcc's flags aside before parsing, since they break the parser's rules."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            name: not getattr(parameter, "is_flag", False)
            for parameter in self.get_params(ctx)
            for name in parameter.opts
            if name.startswith("-")
        }
        split = ctx.meta[__name__] = check_arguments.split_arguments(args, takes_value)
        return super().parse_args(ctx, [*split.options, *split.files])


def _flag(name: str, meaning: str) -> Any:
    return typer.Option(name, help=meaning)


def _option(name: str, value: str, meaning: str) -> Any:
    return typer.Option(name, metavar=value, help=meaning, show_default=False)


Files = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="FILE.cu..|SCRIPT.py|COMMAND|BINARY [NVCC FLAGS] [-- ARGS]", hidden=True
    ),
]
Strict = Annotated[bool, _flag("--strict", "Count warnings as errors.")]
Schedules = Annotated[
    int, _option("--schedules", "N", "Run N times with different schedules. CPU device only.")
]
Seed = Annotated[int | None, _option("--seed", "N", "Seed the first schedule. CPU device only.")]
Json = Annotated[Path | None, _option("--json", "FILE", "Save the report as JSON.")]
AllowIncomplete = Annotated[
    bool, _flag("--allow-incomplete", "Pass even if some of the run could not be checked.")
]
Kernels = Annotated[
    list[str] | None, _option("--kernels", "GLOB", "Check only these kernels. May be repeated.")
]
Suppress = Annotated[
    list[str] | None,
    _option("--suppress", "ENTRY", "Hide findings by KIND, FILE[:LINE] or both. May be repeated."),
]
Suppressions = Annotated[
    list[Path] | None, _option("--suppressions", "FILE", "Read --suppress entries, one per line.")
]
StopAtFirst = Annotated[bool, _flag("--stop-at-first", "End the program at its first race.")]
Granularity = Annotated[
    int, _option("--granularity", "BYTES", "Track memory in units of this size. Default: 1.")
]
NoLocks = Annotated[bool, _flag("--no-locks", "Turn off the lockset checks.")]
NoWarps = Annotated[bool, _flag("--no-warps", "Turn off the checks within a warp.")]
Memory = Annotated[
    str | None, _option("--memory", "SIZE", "The checker's device memory limit, such as 2GiB.")
]
Timeout = Annotated[
    float, _option("--timeout", "SECONDS", "Time limit per launch, or 0 for none. Default: 60.")
]
PrintLibrary = Annotated[
    bool, _flag("--print-library", "Print the path of the runtime library to link a BINARY with.")
]


def check(
    context: typer.Context,
    files: Files = None,
    strict: Strict = False,
    schedules: Schedules = 1,
    seed: Seed = None,
    json: Json = None,
    allow_incomplete: AllowIncomplete = False,
    kernels: Kernels = None,
    suppress: Suppress = None,
    suppressions: Suppressions = None,
    stop_at_first: StopAtFirst = False,
    granularity: Granularity = 1,
    no_locks: NoLocks = False,
    no_warps: NoWarps = False,
    memory: Memory = None,
    timeout: Timeout = 60.0,
    print_library: PrintLibrary = False,
    device: DeviceName = None,
) -> None:
    """Run a CUDA program or a Python script, and report the races in its kernels.

    The processes that it starts are checked too, as in: warpstore check torchrun -- train.py

    On a GPU, a script's Numba, CuPy and Triton kernels are checked too.

    Options that are not listed here, such as -DFIXED or -O3, go to nvcc, and the arguments after --
    go to the program.

    The exit status is 1 for races; else 3 if the program failed by itself; else 2 if it could not
    be checked, launched nothing, or the check is incomplete; else 0.
    """
    import warpstore as ws
    from warpstore.checker import scripts, supervision
    from warpstore.cli.check_exit import Finalizer, refuse_to_overwrite

    if print_library:
        return _print_library()
    split: check_arguments.SplitArguments = context.meta[__name__]
    files = [*map(check_arguments.find_command, (files or [])[:1]), *(files or [])[1:]]
    inputs = [each.absolute() for each in files]
    kind = check_arguments.kind_of(files, split.flags)
    options = validated(
        strict=strict,
        raises=False,
        kernels=kernels or None,
        suppress=[*(suppress or ()), *(e for f in suppressions or () for e in read_entries(f))],
        stop_at_first=stop_at_first,
        granularity=granularity,
        locks=not no_locks,
        warps=not no_warps,
        memory=memory,
        timeout=timeout or None,
    )
    device_name = _device_name(device)
    _check_seeds(seed, schedules, device_name)
    if json is not None:
        refuse_to_overwrite(json, [*inputs, *(suppressions or ())])
    finalizer = Finalizer(options, json, allow_incomplete=allow_incomplete)

    def prepare() -> Callable[[], int]:
        if kind == "script":
            command = [*scripts.command_for(inputs[0]), *split.arguments]
            return functools.partial(scripts.run, command, device_name, finalizer.supervisor)
        from warpstore.checker.programs import build, run

        binary, dev = inputs[0], ws.device(device_name)
        if kind == "source":
            folder = Path(finalizer.temporaries.enter_context(scratch.folder()))
            binary = build.build(files, split.flags, folder, dev)
        return functools.partial(run.run, binary, split.arguments, dev, finalizer.supervisor)

    finalizer.supervisor.run(prepare, supervision.schedules(seed, schedules))
    finalizer.finish()


def _print_library() -> None:
    from warpstore.checker.programs import build
    from warpstore.errors import CompileError, Error

    try:
        typer.echo(build.library())
    except CompileError as error:
        raise Error(str(error)) from error  # a CompileError's status, 1, would mean races


def _device_name(given: str | None) -> str:
    """Return the name of the device that `ws.device(given)` selects, or raise its error.

    This does not open a GPU: a context here would use its memory, or in exclusive mode lock the
    program out.
    """
    import warpstore as ws

    name = os.environ.get("WARPSTORE_DEVICE") if given is None else given
    if gpu := re.fullmatch(r"(?:cuda(?::([0-9]{1,4}))?)?", name or ""):
        from warpstore.backends.cuda import driver

        ordinal = int(gpu[1] or 0)
        if given != "" and driver.usable() and ordinal < driver.count_gpus():
            return f"cuda:{ordinal}"
    return ws.device(given).name


def _check_seeds(first: int | None, count: int, device_name: str) -> None:
    if count < 1:
        raise ValueError(f"--schedules must be at least 1, not {count}")
    if not 0 <= (first or 0) <= _SEEDS - count:
        raise ValueError(f"seeds are between 0 and 2**64 - 1, and these start at {first or 0}")
    if device_name != "cpu" and (count > 1 or first is not None):
        option = "--schedules" if count > 1 else "--seed"
        raise ValueError(f"{option} needs --device cpu, since a GPU picks its own schedule")
