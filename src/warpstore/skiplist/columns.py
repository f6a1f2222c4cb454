"""Keys and values as users give them on the host. What does not fit is refused."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.devices import dlpack
from warpstore.devices.buffer import is_on_device
from warpstore.skiplist.kinds import MOST_KEYS
from warpstore.skiplist.merging import Bounds

_MOST_AXES = 64  # past which NumPy refuses a list, such as one that holds itself


class Column(NamedTuple):
    noun: str
    dtype: np.dtype[Any]
    is_key: bool = False
    greatest: int | None = None  # if that is less than the dtype's

    def limits(self) -> tuple[int, int]:
        info = np.iinfo(self.dtype)
        return info.min, info.max if self.greatest is None else self.greatest

    def convert(self, given: Any) -> NDArray[Any]:
        if 1 in np.ma.getmask(given).tobytes():  # is_masked fails on records
            raise ValueError(f"some {self.noun}s are masked; pass compressed() or filled()")
        if dlpack.is_tensor(given):
            given = dlpack.view_on_host(given)
        if self.dtype.names:
            return self._records(given)
        if _has_parts(given):
            return np.array(list(map(self.convert, given)), self.dtype)
        array = np.asarray(given)
        check_length(array.shape)
        if not array.size:
            return np.empty(array.shape, self.dtype)
        kind, spelt_out = array.dtype.kind, not isinstance(given, np.ndarray | np.generic)
        # NumPy makes floats or objects of numbers that share no dtype, and may round them.
        if self.dtype.kind in "iuf" and (kind == "O" or (kind == "f" and spelt_out)):
            exact = np.asarray(given, object)
            if kind == "O" or any(map(_is_integer, exact.flat)):
                return self._mixed(exact, array.dtype)
        return self._cast(array, kind)

    def bounds(self, low: Any, high: Any) -> Bounds:
        """A number beyond the keys' own range is no key, but is as good an end as any."""
        lowest, highest = self._end(low), self._end(high)
        if low is not None and lowest is None:
            return Bounds(0, 0)
        word = f"u{self.dtype.itemsize}"
        low, high = (end if end is None else int(end.view(word)) for end in (lowest, highest))
        return Bounds(low, high)

    def _end(self, given: Any) -> Any:
        """The least key that is not less, or None. A float is first rounded, as a key would be."""
        if given is None:
            return None
        array = np.asarray(
            given.item() if is_on_device(given) and hasattr(given, "item") else given
        )
        if array.shape:
            raise TypeError(f"an end of a range is one key or None, not an array of {array.shape}")
        number = array[()]
        if not _is_integer(number):
            largest = np.finfo(self.dtype).max if self.dtype.kind == "f" else None
            if largest is None or array.dtype.kind != "f" or not largest < abs(number) < np.inf:
                return self.convert(array)
        if self.dtype.kind in "iu":
            least, greatest = self.limits()
            return None if int(number) > greatest else self.dtype.type(max(int(number), least))
        largest = int(np.finfo(self.dtype).max)
        key = self.dtype.type(max(min(int(number), largest), -largest))
        with np.errstate(over="ignore"):
            return key if int(key) >= int(number) else np.nextafter(key, self.dtype.type(np.inf))

    def _mixed(self, exact: NDArray[Any], seen_as: np.dtype[Any]) -> NDArray[Any]:
        whole = np.array(list(map(_is_integer, exact.flat))).reshape(exact.shape)
        converted, rest = np.empty(exact.shape, self.dtype), np.array(exact[~whole].tolist())
        if rest.size:
            if rest.dtype.kind not in "fb" or rest.ndim != 1:
                raise self._wrong_type(seen_as)
            converted[~whole] = self._cast(rest, rest.dtype.kind)
        if whole.any():
            converted[whole] = self._cast(np.array(list(map(int, exact[whole])), object), "i")
        return converted

    def _cast(self, array: NDArray[Any], kind: str) -> NDArray[Any]:
        dtype, integers = self.dtype, "iu" if self.is_key else "iub"
        kinds = {"i": integers, "u": integers, "f": integers + "f", "c": "iubfc"}
        if kind not in kinds.get(dtype.kind, dtype.kind) or (kind == "V" and array.dtype != dtype):
            raise self._wrong_type(array.dtype)
        if dtype.kind in "iu":
            least, greatest = self.limits()
            for extreme in (int(array.min()), int(array.max())):
                if not least <= extreme <= greatest:
                    raise self._unfit(extreme)
            return array.astype(dtype, copy=False)
        with np.errstate(over="ignore", invalid="ignore"):
            try:
                converted = array.astype(dtype, copy=False)
            except OverflowError:
                raise self._unfit("that is greatest in size") from None
            if array.dtype != dtype and (changed := self._changed(array, converted)).any():
                raise self._unfit(array[changed].flat[0])
        if self.is_key and np.isnan(converted).any():
            raise ValueError("NaN cannot be a key, since it has no place in the order")
        return converted

    def _changed(self, array: NDArray[Any], converted: NDArray[Any]) -> Any:
        """Beyond the rounding of floats. An integer is a key only if the float is that number."""
        if self.dtype.kind not in "fc":
            return (converted.astype(array.dtype) != array) & (array == array)  # as NaT is not
        if array.dtype.kind in "fc":
            return np.isinf(converted) & np.isfinite(array)
        changed = np.isinf(converted)
        if self.is_key:
            changed |= converted.astype(array.dtype) != array
            if array.dtype != object:  # a cast back from one past the end may saturate
                changed |= converted >= np.float64(np.iinfo(array.dtype).max + 1)
        return changed

    def _records(self, given: Any) -> NDArray[Any]:
        """Field by field, since NumPy would wrap them, or copy one number into all."""
        names = self.dtype.names or ()
        if not isinstance(given, np.ndarray | np.generic):
            if not _holds_records(given):
                raise self._wrong_type("not tuples")
            given = np.array(given, [(name, object) for name in names])
        if given.size and given.dtype.names != names:
            raise self._wrong_type(given.dtype)
        if given.dtype == self.dtype:
            return np.asarray(given)
        records = np.zeros(given.shape, self.dtype)
        for name in names if given.size else ():
            field = np.asarray(given[name])
            column = Column(self.noun, self.dtype[name].base)
            field = column.convert(field.tolist() if field.dtype == object else field)
            if field.shape != records[name].shape:  # it would be broadcast across the records
                shapes = f"{self.dtype[name].shape}, not {field.shape[given.ndim :]}"
                raise ValueError(f"the field {name!r} of a {self.noun} has the shape {shapes}")
            records[name] = field
        return records

    def _unfit(self, number: object) -> ValueError:
        if self.greatest is not None:
            return ValueError(f"there is no {self.noun} {number}")
        return ValueError(f"the {self.noun} {number} does not fit {self.dtype}")

    def _wrong_type(self, given: object) -> TypeError:
        wanted = self.dtype if self.greatest is None else "ws.Op"
        return TypeError(f"{self.noun}s are {wanted}, and these are {given}")


def check_length(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_KEYS:
        raise ValueError(f"a batch has at most {MOST_KEYS:,} keys, not {math.prod(shape):,}")


def _is_integer(number: object) -> bool:
    return isinstance(number, int | np.integer) and not isinstance(number, bool | np.timedelta64)


def _has_parts(given: object) -> bool:
    """Whether it lists arrays or unlike times, which NumPy would round, wrap or unmask to join."""
    if not isinstance(given, list | tuple):
        return False
    leaves = given
    for _ in range(_MOST_AXES):
        if not (types := set(map(type, leaves))) <= {list, tuple}:
            break
        leaves = list(itertools.chain.from_iterable(leaves))
    if types & {np.datetime64, np.timedelta64}:
        return len({getattr(each, "dtype", object) for each in leaves}) > 1
    return any(hasattr(each, "__array__") and not issubclass(each, np.generic) for each in types)


def _holds_records(given: object) -> bool:
    if isinstance(given, list):
        return all(map(_holds_records, given))
    return isinstance(given, tuple | np.void)
