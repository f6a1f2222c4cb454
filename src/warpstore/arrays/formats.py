"""Finding the array in a file: by its .npy header, or from what the caller says of a raw file."""

import math
import operator
from typing import Any

import numpy as np

from warpstore.arrays import npy
from warpstore.arrays.npy import Layout
from warpstore.devices.shapes import parse_dtype, parse_shape
from warpstore.errors import FormatError
from warpstore.files.datafile import DataFile

_LOOKALIKES = {
    b"PK\x03\x04": "a zip archive, such as .npz or .pt; save the array alone with np.save",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x89HDF": "HDF5; save the array with np.save",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file itself with `git lfs pull`",
}


def find_layout(file: DataFile, dtype: Any, offset: int, shape: Any) -> Layout:
    offset = operator.index(offset)
    if offset < 0:
        raise ValueError(f"the offset cannot be negative: {offset}")
    dtype = None if dtype is None else parse_dtype(dtype)
    shape = None if shape is None else parse_shape(shape)
    start = file.read(0, 32)
    try:
        if start.startswith(npy.MAGIC) and offset == 0:
            layout = npy.read_header(file.read)
            _check_agreement(layout, dtype, shape)
        elif dtype is not None:
            layout = _raw_layout(file.size, dtype, offset, shape)
        elif offset or shape is not None:
            raise ValueError("offset and shape describe a raw file, which needs a dtype too")
        else:
            raise FormatError(_why_not_npy(start))
        if (needed := layout.offset + layout.nbytes) > file.size:
            raise FormatError(
                f"it is cut short: {layout.shape} of {layout.dtype} takes {needed} bytes, "
                f"and the file has {file.size}"
            )
    except FormatError as error:
        raise FormatError(f"cannot open {file.path!r}: {error}") from None
    return layout


def _why_not_npy(start: bytes) -> str:
    if npy.MAGIC.startswith(start):
        return "it is cut short inside its header" if start else "it is empty"
    for magic, explanation in _LOOKALIKES.items():
        if start.startswith(magic):
            return f"it is {explanation}"
    return "it is not a .npy file; to read it as raw data, give its dtype"


def _check_agreement(
    layout: Layout, dtype: np.dtype[Any] | None, shape: tuple[int, ...] | None
) -> None:
    """Else the header would be read as data."""
    if (dtype is not None and dtype != layout.dtype) or shape not in (None, layout.shape):
        raise ValueError(
            f"the file is a .npy of {layout.shape} {layout.dtype}; "
            f"to read its data as something else, give offset={layout.offset}"
        )


def _raw_layout(
    size: int, dtype: np.dtype[Any], offset: int, shape: tuple[int, ...] | None
) -> Layout:
    shape = (-1,) if shape is None else shape
    if shape.count(-1) > 1 or any(length < -1 for length in shape) or {0, -1} <= set(shape):
        raise ValueError(f"a shape has lengths and at most one -1, not {shape}")
    if offset > size:
        raise FormatError(f"it is cut short: the offset is {offset}, and it has {size} bytes")
    if -1 in shape:
        unit = -math.prod(shape) * dtype.itemsize
        count, spare = divmod(size - offset, unit)
        if spare:
            raise FormatError(
                f"its {size - offset} bytes of data are no multiple of {unit}: "
                "it is cut short, or the dtype, offset or shape is wrong"
            )
        shape = tuple(count if length == -1 else length for length in shape)
    if any(length >= 2**63 for length in shape):
        raise ValueError(f"a length must be below 2**63: {shape}")
    return Layout(offset, shape, dtype)
