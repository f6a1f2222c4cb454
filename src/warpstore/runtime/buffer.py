"""Contiguous arrays in a device's memory."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from warpstore.backends.protocol import DEFAULT_STREAM, Event, Memory, Stream
from warpstore.runtime import dlpack
from warpstore.runtime.memory import as_numpy

if TYPE_CHECKING:
    from warpstore.runtime.device import Device

_UNSYNCHRONIZED = -1  # the stream by which a DLPack consumer asks for no ordering


class Buffer:
    """A contiguous array on a device. Get one from a Device or from a batch call."""

    def __init__(
        self,
        device: Device,
        memory: Memory,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        *,
        writable: bool = True,
    ) -> None:
        self._device = device
        self._memory = memory
        self._shape = shape
        self._dtype = dtype
        self._writable = writable
        self._filled: tuple[Stream, Event] | None = None
        self._last_use: dict[Stream, Event] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def device(self) -> Device:
        return self._device

    @property
    def nbytes(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy on the host, made once the launches that were given this buffer are done."""
        runtime = self._device._runtime
        runtime.refuse_if_forked()
        stream = self._device._stream(None)
        runtime.wait([*self._last_use.values(), runtime.backend.record(stream)])
        runtime.raise_errors()
        copy = np.empty(self._shape, self._dtype)
        if copy.nbytes:
            runtime.backend.download(copy.ctypes.data, self._memory.address, copy.nbytes, stream)
        return copy

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a Buffer with no axes has no length")
        return self._shape[0]

    def __bool__(self) -> bool:
        """As in NumPy, only one element has a truth value. This waits for it, like `numpy`."""
        if (size := math.prod(self._shape)) != 1:
            raise ValueError(
                f"the truth value of a Buffer of {size} elements is ambiguous; "
                "use buffer.numpy().any(), buffer.numpy().all() or len(buffer)"
            )
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self._scalar())

    def __float__(self) -> float:
        return float(self._scalar())

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def __index__(self) -> int:
        # NumPy and PyTorch try this on every index, so it refuses before it copies.
        if self._shape or self._dtype.kind not in "iu":
            raise TypeError(f"only a Buffer of one integer with no axes is an index, not {self!r}")
        return operator.index(self.numpy())

    def __repr__(self) -> str:
        return f"Buffer(shape={self._shape}, dtype={self._dtype}, device={self._device.name!r})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("NumPy gets a Buffer's data only as a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device._runtime.backend.dlpack_device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        dlpack.type_code(self._dtype)  # refuses before anything is copied or marked as exported
        device = self.__dlpack_device__()
        target = device if dl_device is None else tuple(dl_device)
        if target == (dlpack.CPU, 0) and (copy or (target != device and copy is None)):
            return dlpack.lend(self.numpy(), (dlpack.CPU, 0), max_version)
        if copy or target != device:
            raise BufferError(f"a Buffer is shared only where it is, on {self._device.name}")
        self._export(DEFAULT_STREAM if stream is None else stream)
        whole = as_numpy(self._memory, self._dtype, writable=self._writable)
        array = whole[: math.prod(self._shape)].reshape(self._shape)
        return dlpack.lend(array, device, max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.__dlpack_device__()[0] != dlpack.CUDA:
            raise AttributeError("only a Buffer on a GPU has __cuda_array_interface__")
        # Some consumers ignore the stream named here and use their current one.
        stream = self._device._stream(None)
        self._export(stream)
        return {
            "version": 3,
            "shape": self._shape,
            "typestr": self._dtype.str,
            "descr": self._dtype.descr,
            "data": (self._memory.address if self.nbytes else 0, not self._writable),
            "strides": None,
            "stream": stream or dlpack.LEGACY_STREAM,
        }

    def _scalar(self) -> np.ndarray[Any, Any]:
        """Copy the one element. NumPy then decides whether it may have axes, as versions differ."""
        if math.prod(self._shape) != 1:
            raise TypeError(f"only a Buffer of one element converts to a number, not {self!r}")
        return self.numpy()

    def _part(self, first: int, shape: tuple[int, ...]) -> Buffer:
        """The same memory, from element `first` on."""
        backend, itemsize = self._device._runtime.backend, self._dtype.itemsize
        memory = self._memory
        if first:
            address, nbytes = memory.address + first * itemsize, math.prod(shape) * itemsize
            memory = backend.adopt(address, nbytes, memory, writable=self._writable)
        part = Buffer(self._device, memory, shape, self._dtype, writable=self._writable)
        part._filled, part._last_use = self._filled, self._last_use
        return part

    def _export(self, stream: Stream) -> None:
        self._device._runtime.raise_errors()
        self._memory.exported = True
        if stream != _UNSYNCHRONIZED:
            for event in list(self._last_use.values()):
                event.hold(stream)

    def _fill(self, stream: Stream) -> None:
        """The work queued on `stream` gives the first contents, which every stream waits for."""
        event = self._device._runtime.track(stream, self._memory)
        self._filled = stream, event
        self._last_use[stream] = event

    def _enter(self, stream: Stream) -> None:
        if self._filled is not None and self._filled[0] != stream:
            self._filled[1].hold(stream)

    def _refuse(self, *operands: object) -> NoReturn:
        raise TypeError(
            "a Buffer does no arithmetic, comparison, indexing or iteration; "
            "use torch.from_dlpack(buffer), cupy.from_dlpack(buffer) or buffer.numpy()"
        )

    __array_ufunc__ = None
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse
    __matmul__ = __rmatmul__ = __and__ = __or__ = __xor__ = __neg__ = __abs__ = _refuse
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __getitem__ = __setitem__ = _refuse
    __invert__ = __contains__ = _refuse
    __hash__ = object.__hash__


def is_on_device(data: Any) -> bool:
    if isinstance(data, Buffer):
        return True
    return hasattr(data, "__dlpack__") and dlpack.device_of(data)[0] != dlpack.CPU
