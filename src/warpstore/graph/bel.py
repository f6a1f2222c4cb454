"""The .bel format of EMOGI and BaM, which is read in place.

NAME.bel.col holds offsets and NAME.bel.dst neighbours, as uint64. The optional NAME.bel.val holds
4-byte weights. Each file starts with two uint64: a count, and an unused word.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpstore.errors import FormatError
from warpstore.graph import stored
from warpstore.graph.csr import UNWEIGHTED_ADVICE, Csr
from warpstore.graph.flatfile import FlatFile
from warpstore.graph.progress import Progress

_SUFFIXES = (".col", ".dst", ".val")
_HEADER_BYTES = 16
_SMALLEST_NORMAL_FLOAT = 2**23  # its bits, as an integer
_LIKELY_FLOATS = (2.0**-60, 2.0**60)


def find(path: Path) -> list[Path] | None:
    """Return the .col, .dst and .val paths of the set that `path` names, or else None."""
    if path.suffix in _SUFFIXES:
        stem = path.with_suffix("")
        files = _files(stem)
        return files if stem.suffix == ".bel" or all(map(Path.exists, files[:2])) else None
    if path.suffix == ".bel" or not path.exists():
        for files in (_files(path), _files(f"{path}.bel")):
            if any(map(Path.exists, files[:2])):
                return files
    return None


def read(files: list[Path], weights: str, progress: Progress) -> Csr:
    col, dst, val = files
    # Converters disagree on whether the count in .col includes the last offset.
    offsets = stored.read_offsets(_whole(col, "<u8"))
    neighbours = _per_edge(dst, "<u8", int(offsets[-1]), col)
    stored.check_neighbours(neighbours, len(offsets) - 1, progress)
    graph = Csr(offsets, neighbours, None)
    if weights == "none" or (weights == "auto" and not os.path.lexists(val)):
        return graph
    try:
        words = _per_edge(val, "<u4", graph.edges, col)
    except FormatError as error:
        raise FormatError(f"{error}; {UNWEIGHTED_ADVICE}") from None
    dtype = _weight_dtype(words, progress) if weights == "auto" else weights
    file = FlatFile(val, dtype, _HEADER_BYTES, graph.edges)
    return stored.attach_weights(graph, file, f"{val.name}, read as {dtype}", progress)


def _files(stem: Path | str) -> list[Path]:
    return [Path(f"{stem}{suffix}") for suffix in _SUFFIXES]


def _whole(path: Path, dtype: str) -> FlatFile:
    """Return all the values after the header, counting them from the file's size."""
    size, width = path.stat().st_size, np.dtype(dtype).itemsize
    if not path.is_file():
        raise FormatError(f"{path} is not a regular file")
    if size < _HEADER_BYTES or size % width:
        raise FormatError(
            f"{path} is cut short or not a .bel file: its {size:,} bytes are not "
            f"a header of {_HEADER_BYTES} and values of {width}"
        )
    return FlatFile(path, dtype, _HEADER_BYTES, (size - _HEADER_BYTES) // width)


def _per_edge(path: Path, dtype: str, edges: int, col: Path) -> FlatFile:
    held = _whole(path, dtype).count
    counted = int(np.fromfile(path, "<u8", 1)[0])
    # Data after the counted values is padding, unless it doubles the size, as a wider type would.
    padded = counted == edges < held != 2 * edges
    if held != edges and not padded:
        raise FormatError(
            f"{path} holds {held:,} values of {np.dtype(dtype).itemsize} bytes, and the offsets in "
            f"{col.name} end at {edges:,}: one of them is cut short or has another type"
        )
    return FlatFile(path, dtype, _HEADER_BYTES, edges)


def _weight_dtype(words: FlatFile, progress: Progress) -> str:
    """Guess whether the weights are uint32 or float32. EMOGI uses both, and no header says which.

    Read as floats, small integers are below 1e-38. Read as integers, typical floats are over 5e8,
    and are not all round numbers.
    """

    def is_unlikely_float(block: NDArray[Any]) -> NDArray[np.bool_]:
        size = np.abs(block.view(np.float32))
        return np.asarray((size != 0) & ((size < _LIKELY_FLOATS[0]) | (size > _LIKELY_FLOATS[1])))

    stage = "Checking weights"
    large = stored.first_where(
        words, lambda block: block >= _SMALLEST_NORMAL_FLOAT, stage, progress
    )
    if not large:
        return "uint32"
    uneven = stored.first_where(words, lambda block: block % 1000 != 0, stage, progress)
    if uneven and not stored.first_where(words, is_unlikely_float, stage, progress):
        return "float32"
    raise FormatError(
        f"{words.path} may hold uint32 or float32, so that edge {large[0]} weighs {large[1]} or "
        f"{large[1].view(np.float32):g}: give the type, with --weights uint32 or float32"
    )
