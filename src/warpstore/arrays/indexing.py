"""Selections of rows, and NumPy's rules for an index on one axis."""

import operator
from collections.abc import Sized
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from warpstore.runtime import host_data
from warpstore.runtime.buffer import Buffer, is_on_device
from warpstore.runtime.queue import Queue

_KINDS = "an integer, a slice, a mask or an array of integers"

HostIndices = np.ndarray[Any, Any]  # in range, if they stand for a Selection
Index = int | slice | EllipsisType | Buffer | HostIndices | None


class Window(NamedTuple):
    """Rows other than the array's own: contiguous runs of elements, at regular distances."""

    shape: tuple[int, ...]  # of each
    base: int  # where row 0 starts, in bytes
    pitch: int  # from one to the next, in bytes
    available: int
    is_located: bool = False  # the indices are from locate.cu, which reports bad ones
    is_distinct: bool = False  # they are known to be in range and to differ


class Selection(NamedTuple):
    """The rows that a key selects. The result's shape is `shape`, and then that of a row."""

    shape: tuple[int, ...]
    rows: range | Buffer  # a Buffer from the device has not been checked
    window: Window | None = None


def row_shape(chosen: Selection | HostIndices, array_shape: tuple[int, ...]) -> tuple[int, ...]:
    window = chosen.window if isinstance(chosen, Selection) else None
    return window.shape if window else array_shape[1:]


def choose(index: Any, row_count: int, queue: Queue) -> Selection | HostIndices:
    """Return the rows that an index on the first axis selects."""
    if (tensor := queue.share_tensor(index)) is not None and tensor.dtype.kind in "iu":
        return Selection(tensor.shape, tensor)
    return rows_of(parse_index(index, queue), row_count)


def rows_of(index: Index, row_count: int) -> Selection | HostIndices:
    if isinstance(index, Buffer):
        return Selection(index.shape, index)
    if isinstance(index, slice) or index is Ellipsis:
        rows = range(row_count)[slice(None) if index is Ellipsis else index]
        return Selection((len(rows),), rows)
    if isinstance(index, int):
        row = checked_integer(index, row_count, 0)
        return Selection((), range(row, row + 1))
    if index is None:
        raise IndexError("None selects no rows")
    if index.dtype == bool:
        check_mask(index, (row_count,), 0)
        indices = np.flatnonzero(index)
    else:
        indices = checked_array(index, row_count, 0)
    return Selection(indices.shape, run) if (run := _as_run(indices)) else indices


def uploaded(chosen: Selection | HostIndices, queue: Queue) -> Selection:
    if isinstance(chosen, Selection):
        return chosen
    return Selection(chosen.shape, queue.constant(chosen))


def parse_index(index: Any, queue: Queue) -> Index:
    """Return one item of a key in its plainest form. Masks come to the host."""
    if index is None or index is Ellipsis or isinstance(index, slice):
        return index
    if isinstance(index, int | np.integer) and not isinstance(index, bool):
        return int(index)
    if is_on_device(index):
        buffer = queue.asarray(index)
        if buffer.dtype.kind in "iu":
            return buffer
        if buffer.dtype != bool:
            raise IndexError(f"an index is {_KINDS}, not {type(index).__name__} of {buffer.dtype}")
        queue.refuse_capture("a mask on the GPU", "it decides the result's shape, so use indices")
        return buffer.numpy()
    refuse_capture_of_host_array(index, "indices", queue)
    return _on_host(host_data.unwrap(index, "indices"))


def refuse_capture_of_host_array(given: Any, noun: str, queue: Queue) -> None:
    """Raise if a graph would copy a host array once, where its user expects each replay to."""
    if queue.is_capturing and not isinstance(given, np.generic):
        is_array = hasattr(given, "__array__") or isinstance(given, Sized)
        is_literal = isinstance(given, list | tuple | range | str | bytes)
        if host_data.lists_arrays(given) or (is_array and not is_literal):
            queue.refuse_capture(f"an array of {noun} on the host", "put it on the GPU beforehand")


def checked_integer(index: int, length: int, axis: int) -> int:
    """Return an index as a position from the start of its axis, or raise if it is out of range."""
    if not -length <= index < length:
        bound = f"axis {axis}, whose length is {length}" if axis else f"{length} rows (axis 0)"
        raise IndexError(f"index {index} is out of range for {bound}")
    return index % length


def checked_array(indices: HostIndices, length: int, axis: int) -> HostIndices:
    """Return host indices in a dtype that a kernel reads, or raise if one is out of range."""
    is_exact = indices.dtype == object
    if indices.size and (is_exact or not _all_below(indices, length)):
        for extreme in (indices.min(), indices.max()):
            checked_integer(int(extreme), length, axis)
    return indices.astype(np.int64) if is_exact else indices


def check_mask(mask: HostIndices, lengths: tuple[int, ...], axis: int) -> None:
    if mask.shape != lengths:
        where = f"axis {axis}" if len(lengths) == 1 else f"the axes from axis {axis} on"
        raise IndexError(f"a mask for {where} needs the shape {lengths}, not {mask.shape}")


def _as_run(indices: np.ndarray[Any, Any]) -> range | None:
    """Return consecutive indices as a range, so that a write to whole pages need not read them."""
    if indices.size:
        first, last = int(indices.flat[0]), int(indices.flat[-1])
        if first >= 0 and last - first == indices.size - 1:
            rising = indices.ravel()
            return range(first, last + 1) if (rising[1:] > rising[:-1]).all() else None
    return None


def _on_host(index: Any) -> int | HostIndices:
    """Return a mask or an array of integers, which may be Python's, or what `__index__` gives."""
    indices = np.asarray(index)
    if indices.dtype.kind in "biu":
        return indices
    if not isinstance(index, np.ndarray | np.generic) and indices.dtype.kind in "fO":
        if hasattr(index, "__index__"):
            return operator.index(index)
        # NumPy gives these dtypes to an empty list, and to integers that share no dtype.
        exact = np.asarray(index, object)
        if all(isinstance(each, int | np.integer) for each in exact.flat):
            return exact
    raise IndexError(f"an index is {_KINDS}, not {type(index).__name__} of {indices.dtype}")


def _all_below(indices: np.ndarray[Any, Any], row_count: int) -> bool:
    """Return whether all are in range and none is negative, in one pass in place of two."""
    unsigned = indices.view(indices.dtype.str.replace("i", "u"))
    return int(unsigned.max()) < min(row_count, 1 << (8 * indices.itemsize - 1))
