"""CSV output of a value for each vertex, with the graph's own ids."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from numpy.typing import NDArray

from warpstore.graph.csr import Csr
from warpstore.graph.progress import Progress

_BATCH = 1 << 16


def check_destination(path: Path, graph_files: list[Path]) -> None:
    """Raise if the results cannot be written to `path`. Call it before any long work."""
    if path.exists():
        if not path.is_file():
            raise ValueError(f"cannot write the results to {path}: it is not a regular file")
        if any(file.exists() and path.samefile(file) for file in graph_files):
            raise ValueError(f"cannot write the results to {path}: it is the graph itself")
    folder = path.resolve().parent
    if not folder.is_dir():
        raise ValueError(f"cannot write the results to {path}: its folder does not exist")
    if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def write_csv(path: Path, graph: Csr, values: NDArray[Any], progress: Progress) -> None:
    """Write the values as CSV, replacing `path` atomically."""
    with _replacing(path.resolve()) as file:
        file.write("vertex,value\n")
        for start in range(0, graph.vertices, _BATCH):
            stop = min(start + _BATCH, graph.vertices)
            ids = range(start, stop) if graph.ids is None else graph.ids[start:stop].tolist()
            rows = zip(ids, values[start:stop].tolist(), strict=True)
            file.write("%d,%s\n" * (stop - start) % tuple(chain.from_iterable(rows)))
            progress("Writing results", stop, graph.vertices)


@contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    staging = path.with_name(f".warpstore-{secrets.token_hex(8)}")
    try:
        with staging.open("x", encoding="ascii") as file:
            if path.exists():
                shutil.copymode(path, staging)
            yield file
            file.flush()
            os.fsync(file.fileno())
        staging.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        staging.unlink(missing_ok=True)
