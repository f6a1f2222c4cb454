"""The one rule for casting host data: refuse what would lose more than a float's last digits.

The wrong kind of data is a TypeError, and a value out of the dtype's range is a ValueError.
jit/casts.py applies the same rule in Python kernels.
"""

import math
import numbers
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpstore.extension_types import is_extension
from warpstore.runtime import host_data
from warpstore.runtime.number_types import NumberType, native_dtype, number_type

_EXACT_IN_FLOAT32 = np.float32(1 << 24)  # every integer up to this


class OutOfRangeError(ValueError, OverflowError):
    """A value does not fit a dtype. It is also an OverflowError, which NumPy raises for that."""


class Caster:
    """Casts scalars, lists, arrays and host tensors to one dtype. Errors call each a `noun`.

    Keys are held to more: they are numbers but not bool or NaN, an integer key is never given as a
    float, and an integer is a float key only if the float is exactly that number.
    """

    def __init__(self, noun: str, dtype: np.dtype[Any], *, is_key: bool = False) -> None:
        self.noun, self.dtype, self.is_key = noun, dtype, is_key
        self.number = number_type(dtype)

    def cast(self, given: Any) -> NDArray[Any]:
        """Return `given` as an array of the dtype. It is not copied if it is one already."""
        given = host_data.unwrap(given, f"{self.noun}s")
        if isinstance(given, np.ndarray):
            return self._array(given)
        if self.dtype.names and _holds_records(given):
            return self._array(np.array(given, [(name, object) for name in self.dtype.names]))
        if host_data.lists_arrays(given):
            return np.array(list(map(self.cast, given)), self.dtype)
        # To find one dtype for a list, NumPy may round its integers or wrap its times.
        array = np.asarray(given, object if self.dtype.kind in "mM" else None)
        if array.ndim and array.dtype.kind in "fc" and self._needs_exact_integers(array):
            array = np.asarray(given, object)
        return self._array(array)

    def check(self, given: Any, most_bytes: int) -> NDArray[Any]:
        """Raise what `cast` would, and return an array of which any part can then be cast.

        An array of more than `most_bytes` is read in chunks and comes back uncast, so it may be a
        mapping of any size. If its dtype always fits, it is not read at all.
        """
        given = host_data.unwrap(given, f"{self.noun}s")
        if not isinstance(given, np.ndarray) or given.dtype == self.dtype:
            return self.cast(given)
        distinct = host_data.without_repeats(given) if 0 in given.strides else given
        if distinct.size * self.dtype.itemsize <= most_bytes:
            cast = self._array(distinct)
            return cast if distinct is given else np.broadcast_to(cast, given.shape)
        if _always_fits(given.dtype, self.dtype):
            self._array(np.zeros(1, given.dtype))  # which judges the names and shapes of fields
        else:
            for chunk in host_data.chunks(distinct):
                self._array(chunk)
        return given

    def _needs_exact_integers(self, floats: NDArray[Any]) -> bool:
        """Return whether it matters which of a list's numbers were integers."""
        is_integer = self.number is not None and self.number.is_integer
        if self.is_key and is_integer:
            return True
        return (self.is_key or is_integer) and bool((np.abs(floats) >= _EXACT_IN_FLOAT32).any())

    def _array(self, array: NDArray[Any]) -> NDArray[Any]:
        if array.dtype == self.dtype and not self.is_key:
            return array
        if not array.size:
            return np.empty(array.shape, self.dtype)
        if array.dtype.kind == "O":
            return self._objects(array)
        if self.dtype.names:
            return self._records(array)
        if self.number:
            if (source := number_type(array.dtype)) is None:
                raise self._wrong_type(array.dtype)
            return self._numbers(array, source, self.number)
        if self.dtype.kind in "mM":
            return self._times(array)
        if self.dtype.kind in "SU" and array.dtype.kind in "SUT":
            return self._reversibly(array)
        return self._bytes(array)

    def _objects(self, array: NDArray[Any]) -> NDArray[Any]:
        """Cast the elements of each type together, so that none is changed to suit another."""
        elements, places = array.ravel().tolist(), defaultdict(list)
        if self.dtype.names:
            if not _holds_records(elements):
                raise self._wrong_type("not tuples")
            return self.cast(elements).reshape(array.shape)
        for place, each in enumerate(elements):
            if not isinstance(each, int | float | complex | np.generic):
                elements[place] = each = _plain_number(each)
            places[each.dtype if isinstance(each, np.generic) else type(each)].append(place)
        cast = np.empty(array.size, self.dtype)
        for group in places.values():
            cast[group] = self._alike([elements[place] for place in group])
        return cast.reshape(array.shape)

    def _alike(self, elements: list[Any]) -> NDArray[Any]:
        array = np.array(elements)
        if self.number and host_data.is_integer(elements[0]) and array.dtype.kind in "fO":
            unbounded = NumberType("i", -math.inf, math.inf, 1 << 30)
            return self._numbers(np.array(elements, object), unbounded, self.number)
        if array.dtype.kind == "O" and self.dtype.kind in "mM":  # of the datetime module
            if host_data.is_integer(elements[0]):
                raise self._unfit(max(elements, key=abs))
            array = array.astype(f"{self.dtype.kind}8")
        if array.dtype.kind == "O" or array.ndim != 1:
            raise self._wrong_type(type(elements[0]).__name__)
        return self._array(array)

    def _numbers(self, array: NDArray[Any], source: NumberType, target: NumberType) -> NDArray[Any]:
        if self.is_key and source.kind not in ("iu" if target.is_integer else "iuf"):
            raise self._wrong_type(array.dtype)
        given_as = array.dtype
        array = array.astype(native_dtype(given_as), copy=False)
        if source.kind == "c" and target.kind != "c":
            if array.imag.any():
                raise self._wrong_type(f"{given_as}, such as {_first(array, array.imag != 0)}")
            array = array.real
        if target.holds(source, exact_integers=self.is_key):
            cast = array.astype(self.dtype, copy=False)
        elif target.is_integer:
            for extreme in (array.min(), array.max()):
                is_finite = source.is_integer or np.isfinite(extreme)
                if not (is_finite and target.least <= int(extreme) <= target.greatest):
                    raise self._unfit(extreme)
            cast = array.astype(native_dtype(self.dtype), copy=False)
            if not source.is_integer and (cut := cast != array).any():
                raise self._wrong_type(f"{given_as}, such as {_first(array, cut)}")
            cast = cast.astype(self.dtype, copy=False)
        else:
            cast = self._floats(array, target)
            if self.is_key and source.is_integer and (rounded := _rounded(array, cast)).any():
                raise self._unfit(_first(array, rounded))
        if self.is_key and not source.is_integer and np.isnan(cast).any():
            raise ValueError("NaN cannot be a key, since it has no place in the order")
        return cast

    def _floats(self, array: NDArray[Any], target: NumberType) -> NDArray[Any]:
        if array.dtype.kind == "O":
            try:
                array = array.astype(np.float64)
            except OverflowError:
                raise self._unfit("that is greatest in size") from None
        if not is_extension(self.dtype):
            try:
                with np.errstate(all="ignore", over="raise"):  # which saves a pass
                    return array.astype(self.dtype, copy=False)
            except FloatingPointError:
                pass
        with np.errstate(all="ignore"):
            cast = array.astype(self.dtype)
            if array.dtype.kind != "c" and _lies_within(array, target):
                return cast
            wide = cast.astype(native_dtype(self.dtype))
            lost = _lost(array.real, wide.real, target) | _lost(array.imag, wide.imag, target)
        if lost.any():
            raise self._unfit(_first(array, lost))
        return cast

    def _times(self, array: NDArray[Any]) -> NDArray[Any]:
        if number_type(array.dtype):  # counts of the dtype's unit
            return Caster(self.noun, np.dtype(np.int64)).cast(array).view(self.dtype)
        if array.dtype.kind in "SU" and self.dtype.kind == "M":
            text, array = array, array.astype("M8")
            if (
                wrapped := (array.astype("M8[Y]") != text.astype("M8[Y]")) & ~np.isnat(array)
            ).any():
                raise self._unfit(_first(text, wrapped))
        if array.dtype.kind != self.dtype.kind:
            raise self._wrong_type(array.dtype)
        return self._reversibly(array)

    def _reversibly(self, array: NDArray[Any]) -> NDArray[Any]:
        try:
            cast = array.astype(self.dtype)
            changed = (cast.astype(array.dtype) != array) & (array == array)  # as NaT is not
        except OverflowError:  # from NumPy 2.5. Earlier ones wrap
            raise self._unfit("that is greatest in size") from None
        if changed.any():
            raise self._unfit(_first(array, changed))
        return cast

    def _bytes(self, array: NDArray[Any]) -> NDArray[Any]:
        """Cast to plain void, which takes bytes and the types of ml_dtypes."""
        size = self.dtype.itemsize
        if self.dtype.kind == "V":
            if array.dtype.kind == "S":
                return Caster(self.noun, np.dtype(f"S{size}")).cast(array).view(self.dtype)
            if is_extension(array.dtype) and array.itemsize == size:
                return array.view(self.dtype)
        raise self._wrong_type(array.dtype)

    def _records(self, array: NDArray[Any]) -> NDArray[Any]:
        """Cast field by field, by position as NumPy does. One lone number goes into every field."""
        names, given_names = self.dtype.names or (), array.dtype.names
        if given_names is None and array.ndim:
            raise self._wrong_type(f"{array.dtype}, not tuples")
        if given_names is not None and not _fields_line_up(given_names, names):
            raise self._wrong_type(array.dtype)
        records = np.zeros(array.shape, self.dtype)
        for position, name in enumerate(names):
            field = array[given_names[position]] if given_names else array
            caster = Caster(self.noun, self.dtype[name].base)
            field = caster.cast(field.tolist() if field.dtype == object else field)
            if given_names and field.shape != records[name].shape:  # it would go across records
                shapes = f"{self.dtype[name].shape}, not {field.shape[array.ndim :]}"
                raise ValueError(f"the field {name!r} of a {self.noun} has the shape {shapes}")
            records[name] = field
        return records

    def _unfit(self, value: object) -> ValueError:
        message = f"the {self.noun} {value} does not fit {self.dtype}"
        if self.number and self.number.is_integer:
            message += f": it is out of bounds ({self.number.least} to {self.number.greatest})"
        return OutOfRangeError(message)

    def _wrong_type(self, given: object) -> TypeError:
        message = f"{self.noun}s are {self.dtype}, and these are {given}"
        if _is_void(self.dtype) or (isinstance(given, np.dtype) and _is_void(given)):
            message += "; void is plain bytes, so give their real type, as in dtype='bfloat16'"
        return TypeError(message)


def _always_fits(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """Return whether the outcome of a cast is the same for every value."""
    if source.names and target.names and len(source.names) == len(target.names):
        pairs = zip(source.names, target.names, strict=True)
        return all(_always_fits(source[its].base, target[ours].base) for its, ours in pairs)
    if (given := number_type(source)) and (wanted := number_type(target)):
        return wanted.holds(given)
    if source.kind == target.kind and source.kind in "SU":
        return source.itemsize <= target.itemsize
    is_reinterpreted = _is_void(target) and is_extension(source)
    return is_reinterpreted or bool(np.can_cast(source, target, "equiv"))


def _lies_within(array: NDArray[Any], target: NumberType) -> bool:
    return bool(target.least <= float(array.min()) and float(array.max()) <= target.greatest)


def _lost(given: NDArray[Any], cast: NDArray[Any], target: NumberType) -> Any:
    """Find the overflows. A small float gives infinity or NaN for one, or its greatest number."""
    half_step = 2.0 ** (math.frexp(target.greatest)[1] - target.digits - 1)
    beyond = np.abs(given.astype(np.longdouble)) > target.greatest + half_step
    changed = (np.isnan(cast) != np.isnan(given)) | (np.isinf(cast) != np.isinf(given))
    return changed | (beyond & np.isfinite(given))


def _rounded(integers: NDArray[Any], floats: NDArray[Any]) -> Any:
    if integers.dtype.kind == "O":
        return floats.astype(object) != integers
    with np.errstate(invalid="ignore"):  # a cast back from one past the end may saturate
        past_the_end = floats >= np.float64(np.iinfo(integers.dtype).max + 1)
        return (floats.astype(integers.dtype) != integers) | past_the_end


def _plain_number(element: Any) -> Any:
    """Turn a Fraction or a Decimal into an int if it is whole, and else into a float."""
    if not isinstance(element, numbers.Number):
        return element
    number: Any = element
    is_whole = number == number and abs(number) != math.inf and number == int(number)
    return int(number) if is_whole else float(number)


def _first(array: NDArray[Any], where: Any) -> object:
    return array.flat[np.argmax(where)]


def _is_void(dtype: np.dtype[Any]) -> bool:
    return dtype.type is np.void and dtype.names is None


def _holds_records(given: object) -> bool:
    if isinstance(given, list):
        return all(map(_holds_records, given))
    return isinstance(given, tuple | np.void)


def _fields_line_up(given: tuple[str, ...], wanted: tuple[str, ...]) -> bool:
    """Check the names of fields. They may differ, but one that both have must keep its place."""
    if len(given) != len(wanted):
        return False
    return all(its == ours or its not in wanted for its, ours in zip(given, wanted, strict=True))
