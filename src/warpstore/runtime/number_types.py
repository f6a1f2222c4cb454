"""The kinds and ranges of the numeric dtypes, with those of ml_dtypes treated like NumPy's."""

import functools
import importlib
import math
from typing import Any, NamedTuple

import numpy as np

from warpstore.extension_types import is_extension


class NumberType(NamedTuple):
    kind: str  # NumPy's letter: "b", "i", "u", "f" or "c"
    least: Any  # the finite range, as Python's integers or floats
    greatest: Any
    digits: int  # significant bits
    has_infinity: bool = False  # and NaN

    @property
    def is_integer(self) -> bool:
        """True for bool too, whose range is 0 to 1."""
        return self.kind in "biu"

    def holds(self, other: "NumberType", *, exact_integers: bool = False) -> bool:
        """Return whether every number of `other` fits, apart from the rounding of floats."""
        if not (self.least <= other.least and other.greatest <= self.greatest):
            return False
        if other.is_integer:
            return not exact_integers or other.digits <= self.digits
        return self.has_infinity and (self.kind == "c" or other.kind == "f")


@functools.lru_cache(maxsize=256)
def number_type(dtype: np.dtype[Any]) -> NumberType | None:
    """Describe a dtype, or return None if it is not numeric."""
    library: Any = np
    kind: str = dtype.kind
    if is_extension(dtype):
        library, name = importlib.import_module("ml_dtypes"), dtype.type.__name__
        kind = "c" if "complex" in name else "f" if "float" in name else name[0]
    if kind == "b":
        return NumberType(kind, 0, 1, 1)
    if kind in "iu":
        info = library.iinfo(dtype.type)
        return NumberType(kind, int(info.min), int(info.max), int(info.max).bit_length())
    if kind not in "fc":
        return None
    info = library.finfo(dtype.type)
    with np.errstate(all="ignore"):
        has_infinity = np.array(math.inf).astype(dtype).item() == math.inf
    return NumberType(kind, float(info.min), float(info.max), info.nmant + 1, bool(has_infinity))


def native_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return a dtype of NumPy's own that holds every value of a numeric `dtype` exactly."""
    if is_extension(dtype) and (number := number_type(dtype)):
        return np.dtype({"f": "f4", "c": "c8"}.get(number.kind, "i1"))
    return dtype
