"""Element types in NumPy, Numba and C++, and the checks on them."""

from typing import Any

import numpy as np
from numba.cuda import types
from numba.cuda.core.errors import NumbaError, TypingError
from numba.cuda.np import numpy_support

Dtype = np.dtype[Any]

_NUMBERS = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
}
ERROR_MARKER = "warpstore: "


def typing_error(reason: str) -> Exception:
    """Return an error with a marker, by which it is found among the overloads that Numba tried."""
    error: Exception = TypingError(ERROR_MARKER + reason)
    return error


def cpp_type(dtype: Dtype) -> str:
    return _NUMBERS.get(dtype.name) or f"Opaque<{dtype.itemsize}, {dtype.alignment}>"


def has_arithmetic(dtype: Dtype) -> bool:
    return dtype.name in _NUMBERS and dtype.kind != "b"


def numba_type(dtype: Dtype) -> Any:
    try:
        return numpy_support.from_dtype(dtype)
    except (NumbaError, NotImplementedError):
        raise typing_error(f"Numba has no type for {dtype}") from None


def scalar_type(dtype: Dtype) -> Any:
    """Return a value's Numba type. Records and strings are rejected, since they need memory."""
    if dtype.fields is not None or dtype.kind in "SU":
        raise typing_error(f"a value cannot be of {dtype}; go through an array of that dtype")
    return numba_type(dtype)


def dtype_of(kind: Any) -> Dtype | None:
    """Return the dtype of a scalar's or a record's Numba type, or None for any other."""
    kind = types.unliteral(kind)
    if isinstance(kind, types.Record | types.NPDatetime | types.NPTimedelta):
        dtype: Dtype = numpy_support.as_dtype(kind)
        return dtype
    return next((each for each, its in numpy_support.FROM_DTYPE.items() if its == kind), None)


def check_fits(given: Any, dtype: Dtype, what: str) -> None:
    """Reject a type that can never fit. casts.py checks the values of the others."""
    wanted, given = scalar_type(dtype), types.unliteral(given)
    numbers = types.Number | types.Boolean
    both_numbers = isinstance(given, numbers) and isinstance(wanted, numbers)
    loses_part = isinstance(given, types.Complex) and not isinstance(wanted, types.Complex)
    if given != wanted and (not both_numbers or loses_part):
        raise typing_error(f"{what} is {dtype}, not {given}")


def check_integer(given: Any, what: str) -> None:
    if not isinstance(given, types.Integer):
        raise typing_error(f"{what} is an integer, not {given}")


def check_memory(given: Any, dtype: Dtype | None, what: str, *, written: bool) -> None:
    if not isinstance(given, types.Array) or given.layout != "C":
        raise typing_error(f"{what} is a contiguous array, not {given}")
    if dtype is not None and given.dtype != numba_type(dtype):
        raise typing_error(f"{what} must hold {dtype}, not {given.dtype}")
    if written and not given.mutable:
        raise typing_error(f"{what} is read-only")
