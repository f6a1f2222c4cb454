"""`warpstore inspect`."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from warpstore.cli.terminal import FAILURE, progress_bar, show
from warpstore.errors import CorruptionError, FormatError, UnsupportedError

File = Annotated[
    Path,
    typer.Argument(
        metavar="PATH",
        help="A store's folder, a log, a .npy or safetensors file, or a stripe or replica.",
    ),
]
Unused = Annotated[str | None, typer.Option("--device", hidden=True)]  # every command takes it


def inspect(path: File, device: Unused = None) -> None:
    """Describe and verify a store, a log or an array file.

    This needs no device and changes nothing. The exit status is 1 if the data is damaged, and 2 if
    it cannot be read.
    """
    try:
        with progress_bar() as progress:
            progress("Verifying", 0, 0)
            rows = _describe(path, progress)
    except (CorruptionError, FormatError) as error:
        if isinstance(error, UnsupportedError) and not isinstance(error, CorruptionError):
            raise
        show([("state", "damaged"), ("cause", str(error))])
        raise typer.Exit(FAILURE) from None
    if rows is None:
        raise FormatError(
            f"{str(path)!r} is not a log, a .npy or safetensors file, or a stripe or replica"
        )
    show(rows)


def _describe(
    path: Path, progress: Callable[[str, int, int], None]
) -> list[tuple[str, str]] | None:
    from warpstore.arrays import inspection as arrays
    from warpstore.io.datafile import DataFile
    from warpstore.log import inspection as logs
    from warpstore.store import inspection as stores

    if path.is_dir():
        return stores.describe(str(path), progress)
    with contextlib.closing(DataFile(path)) as file:
        if not file.size:
            raise FormatError(f"{file.path!r} is empty")
        return logs.describe(file) or arrays.describe(file)
