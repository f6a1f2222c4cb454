"""A stream of a device: the only way to allocate, copy, launch, record and wait.

Each operation tells the observer what it reads and writes. While the stream is being captured into
a CUDA graph, operations go into the graph, and those that cannot raise before they touch it.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warpstore.backends.protocol import DEFAULT_STREAM, Event, Memory, Stream
from warpstore.errors import CapacityError, DeviceError
from warpstore.runtime import dlpack, doorbell, host_data, observer, tensors
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.caller import Caller
from warpstore.runtime.capture import Capture, CapturedEvent
from warpstore.runtime.in_flight import Work
from warpstore.runtime.launch import Extent, PreparedLaunch
from warpstore.runtime.loaded_kernel import LoadedKernel, package_kernel
from warpstore.runtime.observer import Action, Span
from warpstore.runtime.shapes import parse_dtype
from warpstore.runtime.streams import stream_handle

if TYPE_CHECKING:
    from warpstore.runtime.device import Device
    from warpstore.runtime.runtime import Runtime

BLOCK_THREADS = 256  # of the kernels that `Queue.run` launches

_PACKAGE = Path(__file__).parents[1]
_LARGEST_BUFFER = 2**48
# Before so large an allocation, it pays to free what finished launches still hold.
_REAP_BYTES = 16 << 20
_MOST_CACHED = 256

Shape = int | tuple[int, ...]


def runtime_of(device: Device) -> Runtime:
    return device._runtime


def queue_for(device: Device, stream: object = None) -> Queue:
    """Return the queue that a `stream=` argument means.

    None is PyTorch's current stream if PyTorch is using the GPU, and else the default stream.
    """
    if device._runtime.is_forked:  # where PyTorch and the driver would fail less clearly
        device._runtime.refuse_if_forked()
    if stream is not None:
        handle = stream_handle(stream)
        handle = handle if device._gpu_ordinal >= 0 else DEFAULT_STREAM
    elif current := device._current_stream or _find_current_stream(device):
        handle = current(device._gpu_ordinal)
    else:
        handle = DEFAULT_STREAM
    if not (queue := device._queues.get(handle)):
        if len(device._queues) >= _MOST_CACHED:
            device._queues.clear()
        queue = device._queues[handle] = Queue(device, handle)
    return queue


def destination(queue: Queue, out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
    """Return an `out=` argument as a Buffer, or raise if the rows do not fit it."""
    if (rows := queue.share(out)) is None:
        raise TypeError(f"out must be a Buffer or a tensor on {queue.device.name}")
    if rows._dtype != dtype:
        raise TypeError(f"out holds {rows.dtype}, and the rows are {dtype}")
    if rows._shape != shape:
        raise ValueError(f"out has the shape {rows.shape}, and the rows have {shape}")
    return rows


def blocks_for(threads: int) -> int:
    return -(-threads // BLOCK_THREADS)


class Queue:
    """Any thread may use it. As a context manager, it waits for its stream at the block's end."""

    def __init__(self, device: Device, stream: Stream, *, is_private: bool = False) -> None:
        """No user knows a private stream, so it is never captured."""
        self.device, self.stream = device, stream
        self.runtime, self.seed, self.gpu_ordinal = (
            device._runtime,
            device._seed,
            device._gpu_ordinal,
        )
        self._backend = self.runtime.backend
        self.poll_capture = _never if is_private else self._backend.capture_query(stream)
        self._prepared: dict[object, PreparedLaunch] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.synchronize()

    # Graphs

    @property
    def is_capturing(self) -> bool:
        return self.poll_capture()

    def capture(self) -> Capture | None:
        """Return the graph that the stream is being captured into, if any."""
        return self.runtime.captures.of(self.stream) if self.poll_capture() else None

    def refuse_capture(self, what: str, advice: str = "make it outside the capture") -> None:
        """Raise if the stream is being captured. The capture stays valid."""
        self.runtime.refuse_if_forked()
        if self.is_capturing:
            raise DeviceError(f"{what} cannot be captured in a CUDA graph; {advice}")

    # Allocating

    def allocate(self, nbytes: int, *, zeroed: bool = False) -> Memory:
        """Allocate device memory for work on this stream. A graph keeps what it allocates."""
        if nbytes > _REAP_BYTES:
            self.runtime.reap()
        if self.poll_capture():
            side, capture = self.runtime.side_queue, self.runtime.captures.of(self.stream)
            capture.holding.append(memory := side.allocate(nbytes))
            side.wait()
            if zeroed:
                self.clear(memory.address, nbytes)  # at each replay
            return memory
        memory = self._backend.allocate(nbytes, self.stream, zeroed=zeroed)
        if observer.installed:
            self.observe(Action.ALLOCATE, writes=[Span(memory.address, nbytes, "")])
        return memory

    def allocate_host(self, nbytes: int) -> Memory:
        """Allocate zeroed, page-aligned memory that the host and kernels see at one address."""
        memory = self._backend.allocate_host(nbytes)
        self.observe(Action.ALLOCATE, writes=[Span(memory.address, nbytes, "")])
        return memory

    def pin(self, address: int, nbytes: int, owner: object, *, writable: bool = True) -> Memory:
        """Let kernels see host memory, which starts a page, at the address that it has."""
        return self._backend.pin(address, nbytes, owner, writable=writable)

    def adopt(self, address: int, nbytes: int, owner: object, *, writable: bool) -> Memory:
        """Wrap memory on this device that `owner` keeps alive."""
        return self._backend.adopt(address, nbytes, owner, writable=writable)

    def empty(self, shape: Shape, dtype: DTypeLike, *, zeroed: bool = False) -> Buffer:
        """Return a new Buffer. Before another stream or the user gets it, `publish` it."""
        shape, dtype = shape if isinstance(shape, tuple) else (shape,), np.dtype(dtype)
        if shape and min(shape) < 0:
            raise ValueError(f"a shape cannot have a negative length: {shape}")
        if (nbytes := math.prod(shape) * dtype.itemsize) > _LARGEST_BUFFER:
            raise CapacityError(f"no device has room for {shape} elements of {dtype}")
        return Buffer(self.device, self.allocate(nbytes, zeroed=zeroed), shape, dtype)

    def result(self, shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int) -> Buffer:
        """Return `empty(shape, dtype)`, for a caller that has just got a `steady_caller`."""
        if nbytes > _REAP_BYTES:
            self.runtime.reap()
        return Buffer(
            self.device, self._backend.allocate(nbytes, self.stream, zeroed=False), shape, dtype
        )

    def zeros(self, shape: Shape, dtype: DTypeLike) -> Buffer:
        return self.empty(shape, dtype, zeroed=True)

    def publish(self, buffer: Buffer, event: Event | None = None) -> Buffer:
        """Make every stream wait for the work that has filled a Buffer, which `event` follows."""
        event = event or self.hold_until_done(buffer._memory)
        buffer._filled = self.stream, event
        buffer._last_use[self.stream] = event
        return buffer

    # Copying

    def copy_in(self, address: int, data: NDArray[Any] | bytes) -> None:
        """Copy contiguous host data to the device. It may be changed on return."""
        self.refuse_capture("a copy from the host", "put the data on the GPU beforehand")
        array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
        if array.nbytes:
            self._observe_copy(source := array.ctypes.data, address, array.nbytes)
            self._backend.upload(address, source, array.nbytes, self.stream)

    def copy_out(self, array: NDArray[Any], address: int) -> None:
        """Fill a contiguous host array from the device. It waits for the stream."""
        self.refuse_capture("a call that reads from the GPU")
        if array.nbytes:
            self._observe_copy(address, target := array.ctypes.data, array.nbytes)
            self._backend.download(target, address, array.nbytes, self.stream)
            if observer.installed:
                self.wait()

    def clear(self, address: int, nbytes: int) -> None:
        if nbytes:
            self.observe(Action.CLEAR, writes=[Span(address, nbytes, "")])
            self._backend.clear(address, nbytes, self.stream)

    def upload(self, array: NDArray[Any]) -> Buffer:
        """Copy a host array to a new Buffer."""
        self.refuse_capture("a copy from the host", "put the data on the GPU beforehand")
        array = np.asarray(array, parse_dtype(array.dtype.newbyteorder("=")), order="C")
        buffer = self.empty(array.shape, array.dtype)
        self.copy_in(buffer._memory.address, array)
        return self.publish(buffer)

    def constant(self, array: NDArray[Any]) -> Buffer:
        """Upload an array that nobody will change. A graph keeps it for all its replays."""
        if not (capture := self.capture()):
            return self.upload(array)
        with self.runtime.side_queue as side:
            buffer = side.upload(array)
        capture.holding.append(buffer._memory)
        return buffer

    def constant_bytes(self, data: bytes) -> Memory:
        return self.constant(np.frombuffer(data, np.uint8))._memory

    def asarray(self, data: Any) -> Buffer:
        """Return data as a Buffer for work on this stream. What is on this device is shared."""
        if type(data) is Buffer:
            return data if data._runtime is self.runtime else self.upload(data.numpy())
        if (buffer := self.share(data)) is not None:
            return buffer
        if dlpack.is_tensor(data) and dlpack.device_of(data)[0] != dlpack.CPU:
            name = self._backend.name
            raise TypeError(f"the {type(data).__name__} is not on {name} or on the host")
        return self.upload(host_data.as_array(data))

    def share(self, data: Any) -> Buffer | None:
        """Return a Buffer or a tensor that is on this device as a Buffer, and else None."""
        if type(data) is Buffer:
            return data if data._runtime is self.runtime else None
        if (buffer := self.share_tensor(data)) is not None:
            return buffer
        if not dlpack.is_tensor(data) or dlpack.device_of(data) != self._backend.dlpack_device:
            return None
        lent = dlpack.borrow(data, self.stream)
        dtype, writable = lent.known_dtype(), lent.writable
        if not lent.contiguous:
            raise ValueError(
                "the array is strided, and a Buffer is contiguous; pass a contiguous copy"
            )
        memory = self.adopt(lent.address, lent.nbytes, lent, writable=writable)
        return Buffer(self.device, memory, lent.shape, dtype, writable=writable, is_borrowed=True)

    def share_tensor(self, data: Any) -> Buffer | None:
        """Return a plain PyTorch tensor on this GPU as a Buffer, quickly, and else None."""
        if (dtype := tensors.plain_dtype(data, self.gpu_ordinal, self.stream)) is None:
            return None
        memory = self._backend.adopt(data.data_ptr(), data.nbytes, data, writable=True)
        return Buffer(self.device, memory, tuple(data.shape), dtype, is_borrowed=True)

    def read(self, buffer: Buffer, first: int = 0, count: int | None = None) -> NDArray[Any]:
        """Wait for the stream, and return a copy of some of a flat Buffer's elements."""
        array = np.empty(len(buffer) - first if count is None else count, buffer.dtype)
        self.synchronize()
        self.copy_out(array, buffer._memory.address + first * array.itemsize)
        return array

    def write(self, buffer: Buffer, array: NDArray[Any]) -> None:
        """Copy an array to the start of a Buffer, and wait for that."""
        self.copy_in(buffer._memory.address, array)
        self.wait()

    # Launching

    def kernel(self, name: str) -> LoadedKernel:
        """Return a kernel of the package by its file and name, as in "arrays/gather.gather"."""
        return package_kernel(self.runtime, *_locate(name))

    def steady_caller(self) -> Caller | None:
        """Return the calling thread if nothing stands in the way of repeating a launch."""
        runtime = self.runtime
        errors = runtime.errors
        if self._backend.is_emulated or runtime.is_forked:
            return None
        caller = errors.local.caller
        doorbell.answer()
        if errors.signals[0] or caller.pending or errors.flush_failures or runtime.resources.due:
            return None
        return None if observer.installed or self.poll_capture() else caller

    def prepare(
        self,
        name: str,
        grid: Extent,
        block: Extent,
        *,
        internal: bool = False,
        continues: bool = False,
    ) -> PreparedLaunch:
        """Return a launch of one of the package's kernels, which can be repeated."""
        if not (prepared := self._prepared.get(key := (name, grid, block, internal, continues))):
            if len(self._prepared) >= _MOST_CACHED:
                self._prepared.clear()
            prepared = PreparedLaunch(
                self, self.kernel(name), grid, block, internal=internal, continues=continues
            )
            self._prepared[key] = prepared
        return prepared

    def run(self, name: str, threads: int, *args: object, holding: object = None) -> None:
        """Launch one of the package's bookkeeping kernels with at least so many threads."""
        if threads:
            self.prepare(name, blocks_for(threads), BLOCK_THREADS, internal=True)(args, holding)

    # Events

    def record(self) -> Event:
        """Return an event that follows the work so far."""
        capture = self.capture()
        event = capture.record(self.stream) if capture else self._backend.record(self.stream)
        if observer.installed:
            self.observe(Action.RECORD, event=event)
        return event

    def record_outside_graphs(self) -> Event:
        """Return what `record` does, for a caller that knows that nothing is being captured."""
        event = self._backend.record(self.stream)
        self.observe(Action.RECORD, event=event)
        return event

    def record_all_streams(self) -> Event | None:
        """Return an event that follows all the device's work, or None during any capture."""
        return self._backend.record_all_streams()

    def hold_until_done(self, holding: object) -> Event:
        """Keep an object alive until the work so far is done, and return the event for that."""
        event = self.record()
        if not isinstance(event, CapturedEvent):
            caller = self.runtime.errors.local.caller
            work = Work(event, self.stream, (), holding, caller)
            self.runtime.in_flight.add((self.stream, caller), work)
        return event

    def wait_for(self, event: Event) -> None:
        """Make later work on this stream wait for an event."""
        if observer.installed:
            self.observe(Action.STREAM_WAIT, event=event)
        if not isinstance(event, CapturedEvent) and self.is_capturing:
            self.runtime.wait([event])  # a graph cannot depend on work outside it
        else:
            event.hold(self.stream)

    def wait(self) -> None:
        """Block until the work so far is done."""
        self.refuse_capture("a call that waits for the GPU")
        self.runtime.wait([self.record()])

    def synchronize(self) -> None:
        """Block until the work so far is done, and free the memory that only it still held."""
        self.wait()
        self.runtime.reap()

    def observe(
        self,
        action: Action,
        reads: Sequence[Span] = (),
        writes: Sequence[Span] = (),
        event: Event | None = None,
        *,
        is_internal: bool = False,
    ) -> None:
        for each in observer.installed[-1:]:
            fields = action, self._backend.name, self.stream, reads, writes, event, is_internal
            each.observe(tuple.__new__(observer.Operation, fields))  # quicker than its own

    def _observe_copy(self, source: int, target: int, nbytes: int) -> None:
        if observer.installed:
            self.observe(Action.COPY, [Span(source, nbytes, "")], [Span(target, nbytes, "")])


def _find_current_stream(device: Device) -> Callable[[int], Stream] | None:
    if device._gpu_ordinal >= 0 and getattr(sys.modules.get("torch.cuda"), "_initialized", False):
        # As Triton asks for it. The public call builds a Stream object each time.
        device._current_stream = sys.modules["torch"]._C._cuda_getCurrentRawStream
    return device._current_stream


def _never() -> bool:
    return False


@functools.cache
def _locate(name: str) -> tuple[Path, str]:
    file, kernel = name.split(".")
    return _PACKAGE / f"{file}.cu", kernel
