"""The dtypes that a list can hold."""

import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from warpstore.compiler.parameters import Element
from warpstore.runtime.shapes import parse_dtype

KEY_DTYPES = tuple(map(np.dtype, ("uint32", "int32", "float32", "uint64", "int64", "float64")))
VALUE_BYTES = (4, 8)


class Dtypes(NamedTuple):
    """The dtypes of a list's keys and values. A set has no values."""

    key: np.dtype[Any]
    value: np.dtype[Any] | None

    @classmethod
    def parse(cls, key: DTypeLike, value: DTypeLike | None) -> "Dtypes":
        keys, values = (None if each is None else parse_dtype(each) for each in (key, value))
        if keys is None or keys not in KEY_DTYPES:
            raise TypeError(f"a key is one of {', '.join(map(str, KEY_DTYPES))}, not {keys}")
        if values is not None and values.itemsize not in VALUE_BYTES:
            raise TypeError(f"a value has 4 or 8 bytes, and {values} has {values.itemsize}")
        return cls(keys, values)

    @property
    def value_bytes(self) -> int:
        return 0 if self.value is None else self.value.itemsize

    @property
    def key_view(self) -> bytes:
        """A ws::detail::KeyType."""
        return struct.pack("<2I", Element.of(self.key).kind, self.key.itemsize)

    def __str__(self) -> str:
        return f"{self.key} keys and {'no' if self.value is None else self.value} values"
