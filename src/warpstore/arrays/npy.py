"""The header of a .npy file, versions 1 to 3. Needs no device."""

import ast
import math
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from warpstore.devices.shapes import MOST_AXES, parse_dtype
from warpstore.errors import FormatError

MAGIC = b"\x93NUMPY"
LONGEST_HEADER = 1 << 20

# For each version, the bytes that give the header's length, and the header's encoding.
_VERSIONS = {(1, 0): (2, "latin-1"), (2, 0): (4, "latin-1"), (3, 0): (4, "utf-8")}
_PYTHON_2_LONG = re.compile(r"(?<=\d)L(?=\s*[,)])")


class Layout(NamedTuple):
    """Where a C-order array lies in its file."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(read: Callable[[int, int], bytes]) -> Layout:
    """`read(position, nbytes)` gives the bytes of a file that starts with MAGIC."""

    def exactly(position: int, nbytes: int) -> bytes:
        if len(data := read(position, nbytes)) < nbytes:
            raise FormatError("it is cut short inside its header")
        return data

    major, minor = exactly(len(MAGIC), 2)
    if (major, minor) not in _VERSIONS:
        raise FormatError(f"it is .npy version {major}.{minor}, and warpstore reads 1.0 to 3.0")
    width, encoding = _VERSIONS[major, minor]
    length = int.from_bytes(exactly(8, width), "little")
    if length > LONGEST_HEADER:
        raise FormatError(f"its header has {length} bytes, past the limit of {LONGEST_HEADER}")
    header = exactly(8 + width, length)
    if header.endswith(b"\r"):
        raise FormatError("it is damaged: a copy in text mode changed its line ends")
    fields = _parse(header, encoding)
    shape, dtype = _shape(fields["shape"]), _dtype(fields["descr"])
    if fields["fortran_order"] and 0 not in shape and sum(n > 1 for n in shape) > 1:
        raise FormatError("it is in Fortran order; save np.ascontiguousarray(array) instead")
    return Layout(8 + width + length, shape, dtype)


def _parse(header: bytes, encoding: str) -> dict[str, Any]:
    try:
        text = header.decode(encoding).strip()
        with warnings.catch_warnings(action="ignore"):
            try:
                fields = ast.literal_eval(text)
            except SyntaxError:
                fields = ast.literal_eval(_PYTHON_2_LONG.sub("", text))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise FormatError("its header is damaged, or nested too deeply to read") from None
    if not isinstance(fields, dict) or fields.keys() != {"descr", "fortran_order", "shape"}:
        raise FormatError("its header does not have just descr, fortran_order and shape")
    if not isinstance(fields["fortran_order"], bool):
        raise FormatError("its header's fortran_order is not True or False")
    return fields


def _shape(shape: object) -> tuple[int, ...]:
    if not isinstance(shape, tuple) or any(type(n) is not int or not 0 <= n < 2**63 for n in shape):
        raise FormatError("its header's shape is not a tuple of lengths")
    if len(shape) > MOST_AXES:
        raise FormatError(f"it has {len(shape)} axes, past the limit of {MOST_AXES}")
    return shape


def _dtype(description: Any) -> np.dtype[Any]:
    try:
        dtype = np.lib.format.descr_to_dtype(description)
    except (TypeError, ValueError, IndexError, SyntaxError, OverflowError, RecursionError):
        raise FormatError("its header's descr is not a dtype") from None
    try:
        return parse_dtype(dtype)
    except TypeError as error:
        raise FormatError(str(error)) from None
