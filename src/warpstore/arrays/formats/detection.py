"""Locating the array in a file, from its header or from the caller's description of a raw file."""

import math
import operator
from typing import Any

import numpy as np

from warpstore.arrays import multifile
from warpstore.arrays.formats import npy, safetensors, signatures
from warpstore.arrays.formats.npy import Layout
from warpstore.errors import FormatError, UnsupportedError
from warpstore.extension_types import as_void
from warpstore.io.datafile import DataFile
from warpstore.runtime.shapes import parse_dtype, parse_shape


def find_layout(
    file: DataFile, dtype: Any, offset: int, shape: Any, name: str | None = None
) -> Layout:
    """Detect a file's format, and return its array's layout. The arguments are `Cache.open`'s."""
    offset = operator.index(offset)
    if offset < 0:
        raise ValueError(f"the offset cannot be negative: {offset}")
    dtype = None if dtype is None else parse_dtype(dtype)
    shape = None if shape is None else parse_shape(shape)
    if name is not None:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name is a str, not {name!r}")
        if dtype is not None or offset or shape is not None:
            raise ValueError(
                "name picks a tensor, which has its own dtype, offset and shape; leave those out"
            )
    start = file.read(0, 64)
    try:
        if dtype == np.uint8 and (offset, shape) == (0, (file.size,)):  # any file, as bytes
            layout = Layout(0, (file.size,), np.dtype(np.uint8))
        elif start.startswith(npy.MAGIC) and offset == 0:
            if name is not None:
                raise ValueError(f"name is for safetensors files, and {file.path!r} is a .npy")
            layout = _npy_layout(file, dtype, shape)
        elif offset == 0 and is_safetensors(file, start, name):
            layout = _tensor_layout(file, name, dtype, shape)
        elif dtype is not None:
            if explanation := signatures.identify(file, dtype, from_start=not offset):
                raise UnsupportedError(
                    f"{explanation}. To read its bytes as they are, "
                    f"give dtype='uint8' and shape={file.size}"
                )
            replica = multifile.read_member(file)  # a replica's padding and label are not data
            size = replica.layout.offset + replica.layout.nbytes if replica else file.size
            layout = _raw_layout(size, dtype, offset, shape)
        elif offset or shape is not None:
            raise ValueError("offset and shape describe a raw file, which needs a dtype too")
        else:
            raise FormatError(_why_unknown(file, start))
        if (needed := layout.offset + layout.nbytes) > file.size:
            raise FormatError(
                f"it is cut short: {layout.shape} of {layout.dtype} takes {needed} bytes, "
                f"and the file has {file.size}"
            )
    except FormatError as error:
        raise type(error)(f"cannot open {file.path!r}: {error}") from None
    return layout


def _why_unknown(file: DataFile, start: bytes) -> str:
    if npy.MAGIC.startswith(start):
        return "it is cut short inside its header" if start else "it is empty"
    return signatures.identify(file, None) or (
        "it is not a .npy or safetensors file; to read it as raw data, give its dtype"
    )


def _npy_layout(
    file: DataFile, dtype: np.dtype[Any] | None, shape: tuple[int, ...] | None
) -> Layout:
    """Return a .npy file's layout. Reject a dtype or shape that contradicts its header.

    Treating such a file as raw would read the header as data.
    """
    layout = npy.read_header(file.read)
    if dtype is not None and as_void(dtype) == layout.dtype:
        layout = layout._replace(dtype=dtype)  # np.save writes bfloat16 as void
    if (dtype is not None and dtype != layout.dtype) or shape not in (None, layout.shape):
        raise ValueError(
            f"the file is a .npy of {layout.shape} {layout.dtype}; "
            f"to read its data as something else, give offset={layout.offset}"
        )
    return layout


def is_safetensors(file: DataFile, start: bytes, name: str | None) -> bool:
    """Return whether to read the file as safetensors.

    A tensor name or the file's suffix is enough, so that a damaged file gets a specific error.
    """
    if safetensors.is_start(start):
        return True
    if name is None and not file.path.endswith(".safetensors"):
        return False
    if explanation := signatures.identify(file, None):
        raise UnsupportedError(explanation)
    return True


def _tensor_layout(
    file: DataFile, name: str | None, dtype: np.dtype[Any] | None, shape: tuple[int, ...] | None
) -> Layout:
    header = safetensors.read_header(file.read, file.size)
    if name is None and list(header.tensors) == [safetensors.SOLE_NAME]:
        layout = header.layout(safetensors.SOLE_NAME)
        if (dtype is None or dtype == layout.dtype) and shape in (None, layout.shape):
            return layout
    if name is None:
        described = dtype is not None or shape is not None
        raw = f"; to read its data as something else, give offset={header.data_offset}"
        raise ValueError(
            f"{file.path!r} is a safetensors file, so give a tensor's name: "
            f"it has {header.list_names()}{raw if described else ''}"
        )
    if name not in header.tensors:
        raise ValueError(f"{file.path!r} has no tensor {name!r}; it has {header.list_names(name)}")
    return header.layout(name)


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
                f"its {size - offset} bytes of data are not a multiple of {unit}: "
                "it is cut short, or the dtype, offset or shape is wrong"
            )
        shape = tuple(count if length == -1 else length for length in shape)
    if any(length >= 2**63 for length in shape):
        raise ValueError(f"a length must be below 2**63: {shape}")
    return Layout(offset, shape, dtype)


def header_bytes(file: DataFile, start: int) -> int:
    """Return how many of the bytes before the array at `start` may belong to its header."""
    first = file.read(0, 64)
    if safetensors.is_start(first):  # other tensors lie between its header and this one
        return min(start, 8 + int.from_bytes(first[:8], "little"))
    return min(start, npy.MAX_HEADER_BYTES)
