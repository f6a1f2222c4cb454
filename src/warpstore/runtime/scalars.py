"""Python and NumPy scalars as the bytes of a kernel parameter."""

import struct

import numpy as np

from warpstore.compiler.parameters import Element, Kind
from warpstore.extension_types import is_extension, lookup
from warpstore.runtime.casting import Caster

_FLOAT_FORMATS = {2: "<e", 4: "<f", 8: "<d"}  # which NumPy reads too
_Integer = int | np.integer | np.bool_
_Real = float | np.floating


def pack_scalar(value: object, element: Element) -> bytes | None:
    """Pack a value. Return None if its type is wrong, and raise ValueError if it does not fit."""
    kind = element.kind
    if kind is Kind.OPAQUE:
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            value = value.tobytes()
        return value if isinstance(value, bytes) and len(value) == element.nbytes else None
    if isinstance(value, np.timedelta64):  # NumPy counts it as an integer, which drops its unit
        return None
    if isinstance(value, np.generic) and is_extension(value.dtype):
        if kind is Kind.BITS and value.itemsize == element.nbytes:
            return value.tobytes()  # as a Python float, two bytes would be packed as a float16
        value = value.item()
    if kind in (Kind.FLOAT, Kind.BFLOAT) or (kind is Kind.BITS and isinstance(value, _Real)):
        return _pack_real(value, element) if isinstance(value, _Integer | _Real) else None
    return _pack_integer(int(value), element) if isinstance(value, _Integer) else None


def _pack_integer(value: int, element: Element) -> bytes:
    span = 1 << 8 * element.nbytes
    ranges = {Kind.INT: (-span // 2, span // 2), Kind.UINT: (0, span), Kind.BOOL: (0, 2)}
    low, high = ranges.get(element.kind, (-span // 2, span))
    if not low <= value < high:
        raise ValueError(f"{value} does not fit {element}")
    return (value % span).to_bytes(element.nbytes, "little")


def _pack_real(value: _Integer | _Real, element: Element) -> bytes | None:
    code = "bfloat16" if element.kind is Kind.BFLOAT else _FLOAT_FORMATS.get(element.nbytes)
    if code is None:
        return None
    if element.kind is not Kind.BFLOAT and not isinstance(value, np.longdouble):
        try:
            return struct.pack(code, float(value))  # a short cut, since launches are hot
        except OverflowError:
            pass
    return Caster("value", lookup(code)).cast(value).tobytes()
