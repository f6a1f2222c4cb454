"""Keys and rows as users give them. What does not fit is refused."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from warpstore.devices import dlpack
from warpstore.devices.buffer import Buffer, is_on_device
from warpstore.devices.extension_types import is_extension
from warpstore.skiplist import fitting
from warpstore.skiplist.columns import Column
from warpstore.store.format import Geometry
from warpstore.store.work import Work

PART_BYTES = 1 << 30  # of rows that are worked on at once, since they are copied on the device

_KEYS = Column("key", np.dtype(np.uint64), is_key=True)
_MOST_PART_KEYS = 1 << 26


def keys_on_device(work: Work, given: Any) -> Buffer:
    """With the right bits, though its dtype may be signed."""
    return fitting.fit(work.of_the_index(), given, _KEYS)


def check_bounds(lo: Any, hi: Any) -> None:
    _KEYS.bounds(lo, hi)


def flat(keys: Buffer) -> Buffer:
    return keys._part(0, (math.prod(keys.shape),))


def parts(
    work: Work, keys: Buffer, given: Any, geometry: Geometry
) -> Iterator[tuple[Buffer, Buffer]]:
    """Keys and their rows. What is wrong with `given` is raised at once, and not on the way."""
    rows, count = _rows(work, given, geometry), math.prod(keys.shape)
    if rows.shape != keys.shape + geometry.shape and (count or math.prod(rows.shape)):
        raise ValueError(
            f"the rows have the shape {rows.shape}, but keys of the shape {keys.shape} need "
            f"{keys.shape + geometry.shape}, since a row of this store has {geometry.shape}"
        )
    step = min(max(PART_BYTES // geometry.row_bytes, 1), _MOST_PART_KEYS)
    if isinstance(rows, np.ndarray):
        rows = rows.reshape(count, *geometry.shape)

    def part(first: int) -> tuple[Buffer, Buffer]:
        taken = min(step, count - first)
        if isinstance(rows, Buffer):
            own = rows._part(first * math.prod(geometry.shape), (taken, *geometry.shape))
        else:
            own = work.upload(_cast(rows[first:][:taken], geometry.dtype))
        return keys._part(first, (taken,)), own

    return map(part, range(0, count, step))


def _rows(work: Work, given: Any, geometry: Geometry) -> Buffer | np.ndarray:
    dtype = geometry.dtype
    if is_on_device(given):
        buffer = work.device._asarray(given, work.stream)
        if buffer.dtype != dtype:
            raise TypeError(
                f"the rows on the device hold {buffer.dtype}, and the store {dtype}; cast them"
            )
        if buffer._memory.address % dtype.alignment:
            raise ValueError(f"the rows on the device are not aligned for {dtype}")
        return buffer
    if dlpack.is_tensor(given):
        given = dlpack.view_on_host(given)
    if not isinstance(given, np.ndarray) or np.ma.isMaskedArray(given):
        return _cast(_column(dtype).convert(given), dtype)
    if given.size * dtype.itemsize <= PART_BYTES:
        return _cast(given, dtype)
    # Cast for a trial, so that no part is refused after others have been written.
    step = max(PART_BYTES // 64 // given[:1].nbytes, 1)
    for first in range(0, len(given), step):
        _cast(given[first : first + step], dtype)
    return given


def _cast(rows: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    if rows.dtype == dtype:
        return rows
    if is_extension(rows.dtype):
        rows = rows.astype(_column(rows.dtype).dtype)
    wide = _column(dtype).convert(rows)
    if not is_extension(dtype):
        return wide
    with np.errstate(all="ignore"):
        narrow = wide.astype(dtype)
        back = narrow.astype(wide.dtype)
    lost = back != wide if wide.dtype.kind == "i" else np.isfinite(wide) != np.isfinite(back)
    if lost.any():
        raise ValueError(f"the row value {wide[lost].flat[0]} does not fit {dtype}")
    return narrow


def _column(dtype: np.dtype[Any]) -> Column:
    """The types of ml_dtypes are judged as NumPy's own type that holds them."""
    if is_extension(dtype):
        name = dtype.type.__name__
        dtype = np.dtype("i1" if "int" in name else "c8" if "complex" in name else "f4")
    return Column("row value", dtype)
