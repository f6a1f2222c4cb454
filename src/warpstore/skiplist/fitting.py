"""Batches as users give them, in the list's own types. What does not fit is refused."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.devices import dlpack
from warpstore.devices.buffer import Buffer, is_on_device
from warpstore.skiplist.kinds import MOST_KEYS, number_type
from warpstore.skiplist.merging import Bounds
from warpstore.skiplist.work import Work


class Column(NamedTuple):
    noun: str
    dtype: np.dtype[Any]
    is_key: bool = False
    greatest: int | None = None  # if that is less than the dtype's

    def limits(self) -> tuple[int, int]:
        info = np.iinfo(self.dtype)
        return info.min, info.max if self.greatest is None else self.greatest

    def refusal(self, number: object) -> ValueError:
        if self.greatest is not None:
            return ValueError(f"there is no {self.noun} {number}")
        return ValueError(f"the {self.noun} {number} does not fit {self.dtype}")


def fit(work: Work, given: Any, column: Column, shape: tuple[int, ...] | None = None) -> Buffer:
    """A Buffer with the right bits, though its dtype may differ in sign."""
    if is_on_device(given):
        buffer = work.device._asarray(given, work.stream)
        _check_length(buffer.shape)
        if (
            shape in (None, buffer.shape)
            and (fitted := _on_device(work, buffer, column)) is not None
        ):
            return fitted
        work.finish()
        given = buffer.numpy()  # to convert it, or to say what is wrong with it
    array = on_host(given, column)
    if shape is not None:
        try:
            array = np.broadcast_to(array, shape)
        except ValueError:
            raise ValueError(
                f"the {column.noun}s have the shape {array.shape}, and the keys {shape}"
            ) from None
    return work.device._upload(array, work.stream)


def on_host(given: Any, column: Column) -> NDArray[Any]:
    dtype = column.dtype
    if np.ma.is_masked(given):
        raise ValueError(f"some {column.noun}s are masked; pass compressed() or filled()")
    if dlpack.is_tensor(given):
        given = dlpack.view_on_host(given)
    spelt_out = not isinstance(given, np.ndarray | np.generic)
    array = np.asarray(given, dtype if spelt_out and dtype.names else None)
    _check_length(array.shape)
    if not array.size:
        return np.empty(array.shape, dtype)
    kind = array.dtype.kind
    # NumPy makes floats or objects of integers that share no dtype.
    if dtype.kind in "iuf" and (kind == "O" or (kind == "f" and spelt_out)):
        exact = np.asarray(given, object)
        if all(isinstance(each, int | np.integer) for each in exact.flat):
            array, kind = np.array([int(n) for n in exact.flat], object).reshape(exact.shape), "i"
    integers = "iu" if column.is_key else "iub"
    if dtype.kind in "iu" and kind in integers:
        least, greatest = column.limits()
        for extreme in (int(array.min()), int(array.max())):
            if not least <= extreme <= greatest:
                raise column.refusal(extreme)
    elif dtype.kind == "f" and kind in integers + "f":
        return _as_floats(array, column)
    elif dtype.kind in "iuf" or not np.can_cast(
        array.dtype, dtype, "same_kind" if dtype.kind == "c" else "safe"
    ):
        wanted = "ws.Op" if column.greatest is not None else dtype
        raise TypeError(f"{column.noun}s are {wanted}, and these are {array.dtype}")
    return array.astype(dtype, copy=False)


def bounds(low: Any, high: Any, column: Column) -> Bounds:
    """An integer beyond the keys' own range is no key, but is as good a bound as any."""
    ends = [_scalar(low), _scalar(high)]
    if column.dtype.kind in "iu":
        least, greatest = column.limits()
        if isinstance(ends[0], int) and ends[0] > greatest:
            ends = [least, least]
        if isinstance(ends[1], int) and ends[1] > greatest:
            ends[1] = None
        ends = [least if isinstance(end, int) and end < least else end for end in ends]
    word = f"u{column.dtype.itemsize}"
    return Bounds(*(None if end is None else int(on_host(end, column).view(word)) for end in ends))


def _scalar(bound: Any) -> Any:
    if bound is None:
        return None
    array = np.asarray(
        bound.item() if dlpack.is_tensor(bound) and hasattr(bound, "item") else bound
    )
    if array.shape:
        raise TypeError(f"an end of a range is one key or None, not an array of {array.shape}")
    return array.item()


def _as_floats(array: NDArray[Any], column: Column) -> NDArray[Any]:
    """Floats are rounded. An integer is a key only if the float is the same number."""
    with np.errstate(over="ignore", invalid="ignore"):
        try:
            floats = array.astype(column.dtype, copy=False)
        except OverflowError:
            raise column.refusal(f"of {max(map(abs, array.flat)).bit_length()} bits") from None
        wrong = np.isinf(floats)
        if array.dtype.kind == "f":
            wrong &= np.isfinite(array)
        elif column.is_key:
            wrong |= floats.astype(array.dtype) != array
            if array.dtype != object:  # a cast back from one past the end may saturate
                wrong |= floats >= np.float64(np.iinfo(array.dtype).max + 1)
    if wrong.any():
        raise column.refusal(array[wrong].flat[0])
    if column.is_key and np.isnan(floats).any():
        raise ValueError("NaN cannot be a key, since it has no place in the order")
    return floats


def _on_device(work: Work, buffer: Buffer, column: Column) -> Buffer | None:
    """None if it is for the host to decide."""
    source, dtype = buffer.dtype, column.dtype
    least = greatest = 0
    if source.kind in "iu" and dtype.kind in "iu":
        least, greatest = column.limits()
        certain = least <= np.iinfo(source).min and np.iinfo(source).max <= greatest
    elif source == dtype:
        certain = not column.is_key
    else:
        return None
    target = None if source.itemsize == dtype.itemsize else work.empty(buffer.shape, dtype)
    if certain and target is None:
        return buffer
    count, refused = math.prod(buffer.shape), work.zeros(1, np.uint32)
    given = buffer, number_type(source), count, least, greatest
    work.run("fitting.fit", count, *given, target, dtype.itemsize, refused)
    if not certain and work.read(refused)[0]:
        return None
    return buffer if target is None else target


def _check_length(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_KEYS:
        raise ValueError(f"a batch has at most {MOST_KEYS:,} keys, not {math.prod(shape):,}")
