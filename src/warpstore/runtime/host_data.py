"""Users' host data as NumPy arrays, without the silent changes that np.asarray makes."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpstore.runtime import dlpack
from warpstore.runtime.buffer import is_on_device
from warpstore.runtime.shapes import MOST_AXES

_CHUNK_BYTES = 4 << 20


def unwrap(given: Any, noun: str) -> Any:
    """Return an array-like as a plain array, with no copy if it can be, and the rest unchanged.

    Masked elements are refused, since NumPy would use whatever lies under the mask.
    """
    if type(given) is np.ndarray or isinstance(given, int | float | list | tuple):
        return given
    if 1 in np.ma.getmask(given).tobytes():  # is_masked fails on records
        raise ValueError(f"some {noun} are masked; pass compressed() or filled()")
    if dlpack.is_tensor(given) and not is_on_device(given):
        return dlpack.view_on_host(given)
    return np.asarray(given) if hasattr(given, "__array__") else given


def lists_arrays(given: object) -> bool:
    """Return whether nested lists hold arrays, which NumPy would round or unmask to join."""
    if not isinstance(given, list | tuple):
        return False
    leaves = given
    for _ in range(MOST_AXES):  # a list may hold itself
        if not (types := set(map(type, leaves))) or not types <= {list, tuple}:
            break
        leaves = list(itertools.chain.from_iterable(leaves))
    return any(hasattr(each, "__array__") and not issubclass(each, np.generic) for each in types)


def is_integer(number: object) -> bool:
    return isinstance(number, int | np.integer) and not isinstance(number, bool | np.timedelta64)


def as_array(given: Any) -> NDArray[Any]:
    """Convert as np.asarray does, but refuse masked elements and keep integers exact."""
    given = unwrap(given, "elements")
    if isinstance(given, np.ndarray):
        return given
    if lists_arrays(given):
        given = list(map(as_array, given))
    array = np.asarray(given)
    if array.dtype.kind not in "fO" or not array.size:
        return array
    exact = np.asarray(given, object)
    if not all(isinstance(each, int | np.integer) for each in exact.flat):
        return array
    numbers = list(map(int, exact.flat))
    least, greatest = min(numbers), max(numbers)
    for dtype in (np.int64, np.uint64):
        if np.iinfo(dtype).min <= least and greatest <= np.iinfo(dtype).max:
            return np.array(numbers, dtype).reshape(exact.shape)
    raise ValueError(f"no integer dtype holds both {least} and {greatest}")


def without_repeats(array: NDArray[Any]) -> NDArray[Any]:
    """Return a view in which each broadcast axis has the length 1."""
    return array[*(slice(None) if stride else slice(1) for stride in array.strides), ...]


def chunks(array: NDArray[Any]) -> Iterator[Any]:
    """Yield all the elements in flat arrays of a few MiB, in the order of their memory."""
    size = max(_CHUNK_BYTES // max(array.itemsize, 8), 1)
    yield from np.nditer(array, ["external_loop", "buffered", "refs_ok"], buffersize=size)
