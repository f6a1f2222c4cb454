"""`warpstore inspect`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from warpstore.cli.terminal import FAILURE, progress_bar, show
from warpstore.errors import CorruptionError, FormatError, UnsupportedError

File = Annotated[Path, typer.Argument(metavar="PATH", help="A log, .npy, safetensors or set file.")]
Unused = Annotated[str | None, typer.Option("--device", hidden=True)]  # every command takes it


def inspect(path: File, device: Unused = None) -> None:
    """Describe and verify a log or an array file.

    It needs no device and changes nothing. The exit status is 1 if the file is damaged.
    """
    from warpstore.arrays import inspecting as arrays
    from warpstore.files.datafile import DataFile
    from warpstore.log import inspecting as logs

    try:
        with contextlib.closing(DataFile(path)) as file, progress_bar() as progress:
            if not file.size:
                raise FormatError(f"{file.path!r} is empty")
            progress("Verifying", 0, 0)
            rows = logs.describe(file) or arrays.describe(file)
    except (CorruptionError, FormatError) as error:
        if isinstance(error, UnsupportedError) and not isinstance(error, CorruptionError):
            raise
        show([("state", "damaged"), ("cause", str(error))])
        raise typer.Exit(FAILURE) from None
    if rows is None:
        raise FormatError(
            f"{str(path)!r} is not a log, a .npy or safetensors file, or part of a set"
        )
    show(rows)
