"""Contiguous arrays in a device's memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from warpstore.backends.protocol import DEFAULT_STREAM, Event, Memory, Stream
from warpstore.runtime import dlpack
from warpstore.runtime.memory import exposed
from warpstore.runtime.tracing import compilable

if TYPE_CHECKING:
    from warpstore.runtime.device import Device
    from warpstore.runtime.error_record import ErrorRecord

_UNSYNCHRONIZED = -1  # the stream by which a DLPack consumer asks for no ordering


@compilable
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
        is_borrowed: bool = False,
    ) -> None:
        self._device, self._runtime = device, device._runtime
        self._memory, self._shape, self._dtype = memory, shape, dtype
        self._writable, self._is_borrowed = writable, is_borrowed  # from another library
        self._filled: tuple[Stream, Event] | None = None
        self._last_use: dict[Stream, Event] = {}
        self._records: Sequence[ErrorRecord] = ()  # of the launch that last wrote it

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self._dtype

    @property
    def device(self) -> Device:
        """The device whose memory it is in."""
        return self._device

    @property
    def nbytes(self) -> int:
        """The size of all the elements, in bytes."""
        return math.prod(self._shape) * self._dtype.itemsize

    def numpy(self) -> np.ndarray[Any, Any]:
        """Wait for the launches that were given this Buffer, and copy it to the host.

        Returns:
            A new NumPy array with its shape and dtype.

        Raises:
            Error, IndexError: A launch of this thread failed, or the one that filled the Buffer.
        """
        queue = self._runtime.queue()
        queue.refuse_capture("numpy()")
        self._runtime.wait([*self._last_use.values(), queue.record()])
        self._runtime.raise_errors(self._records)
        copy = np.empty(self._shape, self._dtype)
        queue.copy_out(copy, self._memory.address)
        return copy

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a Buffer with no axes has no length")
        return self._shape[0]

    def __bool__(self) -> bool:
        """Wait for the one element, and return its truth value, as NumPy does."""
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
        return self._runtime.backend.dlpack_device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Export it with DLPack. It is shared, unless the consumer asks for a copy on the host."""
        code, plain = dlpack.export_type(self._dtype)  # refuses before anything else is done
        device = self._runtime.backend.dlpack_device
        if copy or dl_device is not None:
            target = device if dl_device is None else tuple(dl_device)
            if target == (dlpack.CPU, 0) and (copy or (target != device and copy is None)):
                return dlpack.lend(self.numpy(), (dlpack.CPU, 0), max_version)
            if copy or target != device:
                raise BufferError(f"a Buffer is shared only where it is, on {self._device.name}")
        self._export(DEFAULT_STREAM if stream is None else stream)
        if 0 in self._shape:  # its address may be null
            return dlpack.lend(np.empty(self._shape, self._dtype), device, max_version)
        array = exposed(self._memory, self._shape, plain, self._writable)
        return dlpack.capsule_for(array, device, code, max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.__dlpack_device__()[0] != dlpack.CUDA:
            raise AttributeError("only a Buffer on a GPU has __cuda_array_interface__")
        # Some consumers ignore the stream named here and use their current one.
        stream = self._runtime.queue().stream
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

    def _export(self, stream: Stream) -> None:
        runtime = self._runtime
        runtime.begin_call()
        for record in self._records:
            if record.only_caller is None:  # it may have another thread's error
                runtime.raise_errors(self._records)
        self._memory.exported = True
        if stream == dlpack.LEGACY_STREAM:
            stream = DEFAULT_STREAM
        last_use = self._last_use
        if (len(last_use) != 1 or stream not in last_use) and stream != _UNSYNCHRONIZED:
            for source, event in list(last_use.items()):
                if source != stream:
                    runtime.queue(stream).wait_for(event)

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


def address(buffer: Buffer | None) -> int:
    return 0 if buffer is None else buffer._memory.address


def memory_of(buffer: Buffer) -> Memory:
    return buffer._memory


def is_writable(buffer: Buffer) -> bool:
    return buffer._writable


def subarray(buffer: Buffer, first: int, shape: tuple[int, ...]) -> Buffer:
    """Return a Buffer over the same memory, from element `first` on."""
    memory, dtype, writable = buffer._memory, buffer._dtype, buffer._writable
    if first:
        start, nbytes = memory.address + first * dtype.itemsize, math.prod(shape) * dtype.itemsize
        memory = buffer._runtime.side_queue.adopt(start, nbytes, memory, writable=writable)
    part = Buffer(
        buffer._device, memory, shape, dtype, writable=writable, is_borrowed=buffer._is_borrowed
    )
    part._filled, part._last_use, part._records = buffer._filled, buffer._last_use, buffer._records
    return part


def is_on_device(data: Any) -> bool:
    if isinstance(data, Buffer):
        return True
    return hasattr(data, "__dlpack__") and dlpack.device_of(data)[0] != dlpack.CPU
