"""Reading and writing .npy headers, versions 1 to 3. Needs no device."""

import ast
import contextlib
import itertools
import math
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from warpstore import extension_types
from warpstore.errors import FormatError, UnsupportedError
from warpstore.runtime.shapes import MOST_AXES, parse_dtype

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 1 << 20
DATA_ALIGNMENT = 4096

# For each version: the width in bytes of the header's length field, and the header's encoding.
_VERSIONS = {(1, 0): (2, "latin-1"), (2, 0): (4, "latin-1"), (3, 0): (4, "utf-8")}
_PYTHON_2_LONG = re.compile(r"(?<=\d)L(?=\s*[,)])")
_LONGEST_FOR_NUMPY = 10_000  # np.load's default max_header_size, in characters
_NUMPY_ALIGNMENT = 64
# A descr can express bfloat16 and other extension types only as void. So a comment, which NumPy
# ignores, names the type of each void in order. A short list of names repeats.
_TYPES_MARK = " # voids: "
_TYPES_COMMENT = re.compile(rf"\}}{_TYPES_MARK}([\w ]+)\s*\Z".encode())


class Layout(NamedTuple):
    """The position, shape and dtype of a C-order array in its file."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """Return the header for a new C-order file.

    Its length is a multiple of DATA_ALIGNMENT, unless that padding alone would make np.load reject
    the file, as it would for a description of 8 to 10 thousand characters.
    """
    try:
        description = np.lib.format.dtype_to_descr(extension_types.as_void(dtype))
    except ValueError:
        raise ValueError(
            f"a .npy file cannot have fields that overlap or are out of order: {dtype}"
        ) from None
    fields = {"descr": description, "fortran_order": False, "shape": tuple(map(int, shape))}
    text = repr(fields) + _types_comment(dtype)
    framed, characters = _frame(text, DATA_ALIGNMENT)
    if len(framed) > MAX_HEADER_BYTES:
        raise ValueError(
            f"the dtype needs a header of {len(framed)} bytes, past the limit of {MAX_HEADER_BYTES}"
        )
    if characters > _LONGEST_FOR_NUMPY:
        tight, characters = _frame(text, _NUMPY_ALIGNMENT)
        if characters <= _LONGEST_FOR_NUMPY:
            return tight
    return framed


def _frame(text: str, alignment: int) -> tuple[bytes, int]:
    """Encode a header in the oldest version that fits. Return it and its length in characters."""
    for version, (width, encoding) in _VERSIONS.items():
        try:
            encoded = text.encode(encoding)
        except UnicodeEncodeError:
            continue
        padding = b" " * (-(8 + width + len(encoded) + 1) % alignment) + b"\n"
        if (length := len(encoded) + len(padding)) < 1 << 8 * width:
            prefix = MAGIC + bytes(version) + length.to_bytes(width, "little")
            return prefix + encoded + padding, len(text) + len(padding)
    raise ValueError("no version of .npy can describe the dtype")


def _types_comment(dtype: np.dtype[Any]) -> str:
    names = []

    def note(leaf: np.dtype[Any]) -> np.dtype[Any]:
        if extension_types.is_extension(leaf) or leaf.kind == "V":
            names.append(leaf.type.__name__)
        return leaf

    extension_types.replace_leaves(dtype, note)
    if set(names) <= {"void"}:
        return ""
    return _TYPES_MARK + " ".join(names[:1] if len(set(names)) == 1 else names)


def read_header(read: Callable[[int, int], bytes]) -> Layout:
    """Parse the header of a file that starts with MAGIC. `read(position, nbytes)` reads it."""

    def exactly(position: int, nbytes: int) -> bytes:
        if len(data := read(position, nbytes)) < nbytes:
            raise FormatError("it is cut short inside its header")
        return data

    major, minor = exactly(len(MAGIC), 2)
    if (major, minor) not in _VERSIONS:
        raise UnsupportedError(
            f"it is .npy version {major}.{minor}, and warpstore reads 1.0 to 3.0"
        )
    width, encoding = _VERSIONS[major, minor]
    length = int.from_bytes(exactly(8, width), "little")
    if length > MAX_HEADER_BYTES:
        raise FormatError(f"its header has {length} bytes, past the limit of {MAX_HEADER_BYTES}")
    text = exactly(8 + width, length)
    if text.endswith(b"\r"):
        raise FormatError("it is damaged: a copy in text mode changed its line ends")
    fields = _parse(text, encoding)
    shape, dtype = _shape(fields["shape"]), _dtype(fields["descr"])
    if comment := _TYPES_COMMENT.search(text):
        dtype = _with_types(dtype, comment[1].decode().split() or ["void"])
    if fields["fortran_order"] and 0 not in shape and sum(n > 1 for n in shape) > 1:
        raise UnsupportedError("it is in Fortran order; save np.ascontiguousarray(array) instead")
    return Layout(8 + width + length, shape, dtype)


def _parse(encoded: bytes, encoding: str) -> dict[str, Any]:
    try:
        text = encoded.decode(encoding).strip()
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


def _with_types(dtype: np.dtype[Any], names: list[str]) -> np.dtype[Any]:
    remaining = itertools.cycle(names)

    def restore(leaf: np.dtype[Any]) -> np.dtype[Any]:
        if leaf.kind != "V" or (name := next(remaining)) == "void":
            return leaf
        with contextlib.suppress(TypeError, ValueError, SyntaxError):
            named = extension_types.lookup(name)
            if extension_types.is_extension(named) and named.itemsize == leaf.itemsize:
                return named
        raise FormatError(
            f"its header names {name[:50]!r}, which is not an ml_dtypes type for {leaf}"
        )

    return extension_types.replace_leaves(dtype, restore)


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
        raise UnsupportedError(str(error)) from None
