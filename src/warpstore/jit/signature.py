"""What a Python kernel is compiled for: the kind, dtype and number of axes of each argument."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from warpstore.arrays.array import Array, handle_of
from warpstore.backends.protocol import Stream
from warpstore.compiler.parameters import Element, Kind, Parameter, ParamKind
from warpstore.log.log import Log
from warpstore.runtime import dlpack
from warpstore.runtime.buffer import Buffer, is_writable
from warpstore.runtime.device import Device, device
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

    def parameter(self, nbytes: int) -> Parameter:
        if self.shape is ParamKind.VALUE:
            return Parameter(nbytes, self.shape, Element(Kind.OPAQUE, nbytes))
        value = None if self.value is None else Element.of(self.value)
        return Parameter(nbytes, self.shape, Element.of(self.dtype), self.writable, value)


class Given(NamedTuple):
    argument: Argument
    value: object  # as a C++ kernel takes it
    lengths: tuple[int, ...] = ()


def describe(value: Any, stream: Stream) -> Given:
    if isinstance(value, Buffer):
        return _with_axes(ParamKind.POINTER, value, value.dtype, value.shape, is_writable(value))
    if isinstance(value, Array):
        return _with_axes(
            ParamKind.ARRAY, value, value.dtype, value.shape, handle_of(value).writable
        )
    if isinstance(value, Log):
        return Given(Argument(ParamKind.LOG), value)
    if isinstance(value, SkipList):
        kinds = skiplist.state_of(value).kinds
        return Given(Argument(ParamKind.SKIP_LIST, kinds.key, value=kinds.value), value)
    if isinstance(value, Store):
        writable = store.state_of(value).is_writer
        return Given(Argument(ParamKind.STORE, value.dtype, writable, row=value.shape), value)
    if hasattr(value, "__dlpack__"):
        lent = dlpack.borrow(value, stream)
        return _with_axes(ParamKind.POINTER, value, lent.known_dtype(), lent.shape, lent.writable)
    scalar = _as_scalar(value)
    return Given(Argument(ParamKind.VALUE, scalar.dtype), scalar)


def home_of(values: Sequence[Any]) -> Device:
    """The device of the first argument that is on one. Host tensors do not choose the CPU."""
    for value in values:
        if isinstance(value, Buffer):
            return value.device
        if isinstance(value, Viewable):
            return device_of(value)
        if dlpack.is_tensor(value) and (place := dlpack.device_of(value))[0] == dlpack.CUDA:
            return device(f"cuda:{place[1]}")
    return device()


def _with_axes(
    shape: ParamKind, value: object, dtype: np.dtype[Any], lengths: tuple[int, ...], writable: bool
) -> Given:
    return Given(Argument(shape, dtype, writable, len(lengths)), value, lengths)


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
