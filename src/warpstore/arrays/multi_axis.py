"""NumPy's rules for a key on several axes, as a selection of contiguous runs of elements.

The trailing axes of the result that are contiguous in the file make a run. If the runs are evenly
spaced, or an index array on the first axis alone picks them, the batch kernels find them directly.
Otherwise locate.cu first computes their offsets.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from warpstore.arrays import indexing
from warpstore.arrays.indexing import HostIndices, Index, Selection, Window
from warpstore.arrays.locate import Axis, IndexArray, locate
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.queue import Queue
from warpstore.runtime.shapes import MOST_AXES

if TYPE_CHECKING:
    from warpstore.arrays.array import Array


def select(array: Array, key: Any, queue: Queue, *, reports: bool) -> Selection | HostIndices:
    """Return what `array[key]` selects. A bad index on the device is an error if it `reports`."""
    shape = array.shape
    if shape and (tensor := queue.share_tensor(key)) is not None and tensor.dtype.kind in "iu":
        return Selection(tensor.shape, tensor)
    items = [indexing.parse_index(e, queue) for e in (key if isinstance(key, tuple) else (key,))]
    if sum(each is Ellipsis for each in items) > 1:
        raise IndexError("a key can have only one ellipsis")
    if (indexed := sum(map(_axes_indexed, items))) > len(shape):
        axes = {0: "no axes", 1: "1 axis"}.get(len(shape), f"{len(shape)} axes")
        raise IndexError(f"too many indices: the array has {axes}, and the key indexes {indexed}")
    if shape and items and _takes_whole_rows(items):
        return indexing.rows_of(items[0], shape[0])
    return _select_runs(array, _Key(items, shape, len(shape) - indexed), queue, reports)


class _Key:
    """A key, resolved to the result's axes. Strides and `base` count elements."""

    def __init__(self, items: Sequence[Index], shape: tuple[int, ...], unindexed: int) -> None:
        self._shape = shape
        self.base = 0
        self.axes: list[Axis] = []
        self.arrays: list[IndexArray] = []
        self._array_shapes: list[tuple[int, ...]] = []
        places: list[int] = []  # of the integers and arrays among the items
        axis = first_place = 0
        for place, item in enumerate(items):
            if item is None:
                self.axes.append(Axis(1, 0))
            elif item is Ellipsis:
                self._add_whole(range(axis, axis + unindexed))
                axis += unindexed
            elif isinstance(item, slice):
                self._add_slice(item, axis)
            else:  # beside an array, an integer counts as one too
                first_place = first_place if places else len(self.axes)
                places.append(place)
                self._add_advanced(item, axis)
            axis += _axes_indexed(item)
        self._add_whole(range(axis, len(shape)))
        # The arrays' axes replace them if they are side by side, and else come first.
        are_adjacent = bool(places) and places[-1] - places[0] == len(places) - 1
        first_place *= are_adjacent
        self.axes[first_place:first_place] = self._broadcast()
        if len(self.axes) > MOST_AXES:
            raise IndexError(f"a result has at most {MOST_AXES} axes, not {len(self.axes)}")

    def _stride(self, axis: int) -> int:
        return math.prod(self._shape[axis + 1 :])

    def _add_whole(self, axes: range) -> None:
        self.axes += (Axis(self._shape[axis], self._stride(axis)) for axis in axes)

    def _add_slice(self, item: slice, axis: int) -> None:
        chosen, stride = range(self._shape[axis])[item], self._stride(axis)
        self.base += chosen.start * stride
        self.axes.append(Axis(len(chosen), chosen.step * stride if len(chosen) > 1 else 0))

    def _add_advanced(self, item: int | Buffer | HostIndices, axis: int) -> None:
        if isinstance(item, int):
            position = indexing.checked_integer(item, self._shape[axis], axis)
            self.base += position * self._stride(axis)
        elif isinstance(item, Buffer) or item.dtype != bool:
            self.arrays.append(IndexArray(item, axis, self._shape[axis], self._stride(axis)))
            self._array_shapes.append(item.shape)
        else:
            # The axes that a mask covers act as one. True or False alone covers none.
            indexing.check_mask(item, self._shape[axis : axis + item.ndim], axis)
            chosen = np.flatnonzero(item)
            self._array_shapes.append(chosen.shape)
            if item.ndim:
                stride = self._stride(axis + item.ndim - 1)
                self.arrays.append(IndexArray(chosen, axis, item.size, stride))

    def _broadcast(self) -> list[Axis]:
        """Check the index arrays, and return the axes that they make together."""
        shapes = self._array_shapes
        lengths = [1] * max(map(len, shapes), default=0)
        for shape in shapes:
            for place, length in enumerate(shape, len(lengths) - len(shape)):
                if length != 1 and lengths[place] not in (1, length):
                    listed = " and ".join(map(str, shapes))
                    raise IndexError(f"index arrays of the shapes {listed} do not broadcast")
                lengths[place] = lengths[place] if length == 1 else length
        for place, (indices, axis, length, _) in enumerate(self.arrays if all(lengths) else ()):
            if isinstance(indices, np.ndarray):
                checked = indexing.checked_array(indices, length, axis)
                self.arrays[place] = self.arrays[place]._replace(indices=checked)
        strides = [_broadcast_strides(each.indices.shape, len(lengths)) for each in self.arrays]
        return [
            Axis(length, 0, tuple(each[place] for each in strides))
            for place, length in enumerate(lengths)
        ]


def _select_runs(array: Array, key: _Key, queue: Queue, reports: bool) -> Selection:
    # The first axis stays out of the run, so that values from the host can go in batches.
    split, run = len(key.axes), 1
    while split > 1 and (last := key.axes[split - 1]).continues(run):
        split, run = split - 1, run * last.length
    lengths = tuple(each.length for each in key.axes)
    shape, run_shape = lengths[:split], lengths[split:]
    itemsize = array.dtype.itemsize
    if not math.prod(lengths):
        return Selection(shape, range(math.prod(shape)), Window(run_shape, 0, 0, 0))

    loops = _merged(key.axes[:split])
    if not key.arrays and len(loops) <= 1:
        count, stride, _ = loops[0] if loops else Axis(1, run)
        base = key.base + min(stride, 0) * (count - 1)
        window = Window(run_shape, base * itemsize, abs(stride) * itemsize, count)
        return Selection(shape, range(count)[:: -1 if stride < 0 else 1], window)
    if len(key.arrays) == 1 and key.arrays[0].axis == 0 and not any(e.stride for e in loops):
        _, _, length, stride = key.arrays[0]
        window = Window(run_shape, key.base * itemsize, stride * itemsize, length)
        return Selection(shape, key.arrays[0].on_device(queue), window)
    offsets = locate(array, key.base, loops, key.arrays, queue, reports=reports)
    window = Window(run_shape, 0, itemsize, array.size, True, is_distinct=not key.arrays)
    return Selection(shape, offsets, window)


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """Drop the axes of length 1, and join neighbours that make one evenly spaced walk."""
    loops: list[Axis] = []
    for axis in axes:
        if axis.length == 1:
            continue
        span = axis.length * axis.stride, tuple(axis.length * n for n in axis.index_strides)
        if loops and (loops[-1].stride, loops[-1].index_strides) == span:
            axis = axis._replace(length=loops.pop().length * axis.length)
        loops.append(axis)
    return loops


def _broadcast_strides(shape: tuple[int, ...], ndim: int) -> list[int]:
    own = [math.prod(shape[axis + 1 :]) * (length > 1) for axis, length in enumerate(shape)]
    return [0] * (ndim - len(shape)) + own


def _axes_indexed(item: Index) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1


def _takes_whole_rows(items: Sequence[Index]) -> bool:
    first, *others = items
    return (first is Ellipsis or _axes_indexed(first) == 1) and all(
        each is Ellipsis
        or (isinstance(each, slice) and each.start is each.stop is each.step is None)
        for each in others
    )
