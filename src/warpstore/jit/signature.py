"""What a Python kernel is compiled for: the kind, dtype and number of axes of each argument."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from warpstore.arrays.array import Array, handle_of
from warpstore.compiler.parameters import Element, Kind, Parameter, ParamKind
from warpstore.log.log import Log
from warpstore.runtime import dlpack
from warpstore.runtime.buffer import Buffer, is_writable
from warpstore.runtime.device import Device, device
from warpstore.runtime.queue import Queue
from warpstore.runtime.views import Viewable, device_of
from warpstore.skiplist import skiplist
from warpstore.skiplist.skiplist import SkipList
from warpstore.store import store
from warpstore.store.store import Store

_SCALARS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}
_TAKEN = "a Buffer, a tensor, a number, or an Array, Log, SkipList or Store"


class Argument(NamedTuple):
    shape: ParamKind
    dtype: np.dtype[Any] = np.dtype(np.uint8)  # of a list, its keys'
    writable: bool = True
    ndim: int = 0  # of memory or an Array, whose lengths come with each launch
    row: tuple[int, ...] = ()  # of a Store
    value: np.dtype[Any] | None = None  # of a SkipList
    has_value: bool = False  # since NumPy takes None for equal to float64

    def parameter(self, nbytes: int) -> Parameter:
        if self.shape is ParamKind.VALUE:
            return Parameter(nbytes, self.shape, Element(Kind.OPAQUE, nbytes))
        value = None if self.value is None else Element.of(self.value)
        return Parameter(nbytes, self.shape, Element.of(self.dtype), self.writable, value)


# An argument's type, and the lengths of its axes.
Described = tuple[Argument, tuple[int, ...]]

_argument = functools.cache(Argument)
_arrays: dict[int, Described] = {}  # by id, for as long as each lives
_ARRAY, _POINTER, _VALUE = ParamKind.ARRAY, ParamKind.POINTER, ParamKind.VALUE


def describe(value: Any, queue: Queue) -> tuple[Described, object]:
    """Return what a kernel is compiled for, and the value as a C++ kernel takes it."""
    if (kind := type(value)) is Array:
        if not (known := _arrays.get(id(value))):
            shape, writable = value.shape, handle_of(value).writable
            known = _arrays[id(value)] = _argument(_ARRAY, value.dtype, writable, len(shape)), shape
            weakref.finalize(value, _arrays.pop, id(value), None).atexit = False
        return known, value
    if (buffer := value if kind is Buffer else queue.share_tensor(value)) is not None:
        shape = buffer.shape
        return (_argument(_POINTER, buffer.dtype, is_writable(buffer), len(shape)), shape), buffer
    if isinstance(value, Log):
        return (Argument(ParamKind.LOG), ()), value
    if isinstance(value, SkipList):
        dtypes = skiplist.state_of(value).dtypes
        has_value = dtypes.value is not None
        argument = Argument(
            ParamKind.SKIP_LIST, dtypes.key, value=dtypes.value, has_value=has_value
        )
        return (argument, ()), value
    if isinstance(value, Store):
        writable = store.state_of(value).is_writer
        return (Argument(ParamKind.STORE, value.dtype, writable, row=value.shape), ()), value
    if hasattr(value, "__dlpack__"):
        lent = dlpack.borrow(value, queue.stream)
        return (
            Argument(_POINTER, lent.known_dtype(), lent.writable, len(lent.shape)),
            lent.shape,
        ), value
    scalar = _as_scalar(value)
    return (_argument(_VALUE, scalar.dtype), ()), scalar.tobytes()


def home_of(values: Sequence[Any]) -> Device:
    """Return the device of the first argument that is on one. Host tensors do not count."""
    for value in values:
        if isinstance(value, Viewable):
            return device_of(value)
        if isinstance(value, Buffer):
            return value.device
        if dlpack.is_tensor(value) and (place := dlpack.device_of(value))[0] == dlpack.CUDA:
            return device(f"cuda:{place[1]}")
    return device()


def _as_scalar(value: object) -> np.generic:
    if isinstance(value, np.generic):
        if value.dtype.fields is None and not isinstance(value, np.flexible):
            return value
    elif kind := next((kind for base, kind in _SCALARS.items() if isinstance(value, base)), None):
        if kind is np.int64 and isinstance(value, int) and not -(2**63) <= value < 2**63:
            if not 0 <= value < 2**64:
                raise ValueError(f"{value} does not fit 64 bits")
            kind = np.uint64
        scalar: np.generic = kind(value)
        return scalar
    raise TypeError(f"it takes {_TAKEN}, not a value of type {type(value).__name__}")
