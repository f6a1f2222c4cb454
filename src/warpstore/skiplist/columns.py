"""Casts keys, operations and the ends of ranges on the host."""

from typing import Any

import numpy as np

from warpstore.primitives.columns import Column
from warpstore.runtime import host_data
from warpstore.runtime.buffer import is_on_device
from warpstore.runtime.number_types import NumberType
from warpstore.skiplist.merge import Bounds


class KeyColumn(Column):
    """Casts keys, and the ends of ranges."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        super().__init__("key", dtype, is_key=True)

    def bounds(self, low: Any, high: Any) -> Bounds:
        """Cast the ends of a range. Unlike a key, an end may lie beyond the dtype's range."""
        lowest, highest = self._end(low), self._end(high)
        if low is not None and lowest is None:
            return Bounds(0, 0)
        word = f"u{self.dtype.itemsize}"
        low, high = (end if end is None else int(end.view(word)) for end in (lowest, highest))
        return Bounds(low, high)

    def _end(self, given: Any) -> Any:
        """Return the least key that is not less, or None. A float is first rounded, as a key is."""
        if given is None:
            return None
        if is_on_device(given) and hasattr(given, "item"):
            given = given.item()
        array = np.asarray(host_data.unwrap(given, "ends"))
        if array.shape:
            raise TypeError(f"an end of a range is one key or None, not an array of {array.shape}")
        number = array[()]
        if not host_data.is_integer(number):
            largest = np.finfo(self.dtype).max if self.dtype.kind == "f" else None
            if largest is None or array.dtype.kind != "f" or not largest < abs(number) < np.inf:
                return self.cast(array)
        if self.dtype.kind in "iu":
            least, greatest = self.limits()
            return None if int(number) > greatest else self.dtype.type(max(int(number), least))
        largest = int(np.finfo(self.dtype).max)
        key = self.dtype.type(max(min(int(number), largest), -largest))
        with np.errstate(over="ignore"):
            return key if int(key) >= int(number) else np.nextafter(key, self.dtype.type(np.inf))


class OperationColumn(Column):
    """Casts the operations of `SkipList.apply`, which run from 0 to `greatest`."""

    def __init__(self, greatest: int) -> None:
        super().__init__("operation", np.dtype(np.uint8), is_key=True)
        self.number = NumberType("u", 0, greatest, greatest.bit_length())

    def _unfit(self, value: object) -> ValueError:
        return ValueError(f"there is no operation {value}")

    def _wrong_type(self, given: object) -> TypeError:
        return TypeError(f"operations are ws.Op, and these are {given}")
