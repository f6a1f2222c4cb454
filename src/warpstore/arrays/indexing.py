"""Which rows an index means, as NumPy has it for the first axis."""

from typing import Any, NamedTuple

import numpy as np

from warpstore.runtime import host_data
from warpstore.runtime.buffer import Buffer, is_on_device
from warpstore.runtime.queue import Queue

_KINDS = "an integer, a slice, a mask or an array of integers"

HostIndices = np.ndarray[Any, Any]  # all in range


class Selection(NamedTuple):
    shape: tuple[int, ...]
    rows: range | Buffer  # a Buffer from the device has not been checked


def choose(index: Any, row_count: int, queue: Queue) -> Selection | HostIndices:
    if (tensor := queue.share_tensor(index)) is not None and tensor.dtype.kind in "iu":
        return Selection(tensor.shape, tensor)
    if isinstance(index, slice) or index is Ellipsis:
        rows = range(row_count)[slice(None) if index is Ellipsis else index]
        return Selection((len(rows),), rows)
    if isinstance(index, int | np.integer) and not isinstance(index, bool):
        _check_range(int(index), int(index), row_count)
        row = int(index) % row_count
        return Selection((), range(row, row + 1))
    if is_on_device(index):
        buffer = queue.asarray(index)
        if buffer.dtype.kind in "iu":
            return Selection(buffer.shape, buffer)
        index = buffer.numpy()  # a mask, whose count the host needs for the result's shape
    indices = _host_indices(host_data.unwrap(index, "indices"), row_count)
    return Selection(indices.shape, run) if (run := _as_run(indices)) else indices


def uploaded(chosen: Selection | HostIndices, queue: Queue) -> Selection:
    if isinstance(chosen, Selection):
        return chosen
    return Selection(chosen.shape, queue.upload(chosen))


def first_axis(key: Any, ndim: int) -> Any:
    """The part of `x[key]` that picks rows. The rest may only take whole axes."""
    if not isinstance(key, tuple):
        return key
    whole = [part is Ellipsis or (isinstance(part, slice) and part == slice(None)) for part in key]
    if not all(whole[1:]) or sum(part is not Ellipsis for part in key) > ndim:
        raise IndexError("an Array indexes its first axis only; index the rows that it gives")
    return key[0] if key else Ellipsis


def _as_run(indices: np.ndarray[Any, Any]) -> range | None:
    """Rows that follow each other are moved as one, so that whole pages are seen to be whole."""
    if indices.size:
        first, last = int(indices.flat[0]), int(indices.flat[-1])
        if first >= 0 and last - first == indices.size - 1:
            rising = indices.ravel()
            return range(first, last + 1) if (rising[1:] > rising[:-1]).all() else None
    return None


def _host_indices(index: Any, row_count: int) -> np.ndarray[Any, Any]:
    indices = np.asarray(index)
    if indices.dtype == bool:
        if indices.shape != (row_count,):
            raise IndexError(f"a mask for {row_count} rows cannot have the shape {indices.shape}")
        return np.flatnonzero(indices)
    if not isinstance(index, np.ndarray) and indices.dtype.kind in "fO":
        # NumPy gives these dtypes to an empty list, and to integers that share no dtype.
        exact = np.asarray(index, object)
        if all(isinstance(each, int | np.integer) for each in exact.flat):
            for each in exact.flat:
                _check_range(int(each), int(each), row_count)
            return exact.astype(np.int64)
    if indices.dtype.kind not in "iu":
        raise IndexError(f"an index is {_KINDS}, not {type(index).__name__} of {indices.dtype}")
    if indices.size and not _all_below(indices, row_count):
        _check_range(int(indices.min()), int(indices.max()), row_count)
    return indices


def _all_below(indices: np.ndarray[Any, Any], row_count: int) -> bool:
    """One pass in place of two, for the usual batch with no negative index."""
    unsigned = indices.view(indices.dtype.str.replace("i", "u"))
    return int(unsigned.max()) < min(row_count, 1 << (8 * indices.itemsize - 1))


def _check_range(lowest: int, highest: int, row_count: int) -> None:
    for index in (lowest, highest):
        if not -row_count <= index < row_count:
            raise IndexError(f"index {index} is out of range for {row_count} rows")
