"""Handles a program's calls that allocate and free memory."""

import bisect
import enum
import functools
import itertools
from collections.abc import Collection
from typing import NamedTuple

from warpstore.backends.protocol import Memory
from warpstore.checker.programs.arena import Arena
from warpstore.checker.programs.calls import Handler, RefusedError, Status, handles, require
from warpstore.checker.programs.channel import Channel
from warpstore.errors import CapacityError, DeviceError
from warpstore.runtime import observer
from warpstore.runtime.observer import Span
from warpstore.runtime.queue import Queue
from warpstore.sizes import format_size

_PITCH_ALIGNMENT = 512
_LARGEST_BYTES = 1 << 48


class Kind(enum.IntEnum):
    """Values of cudaMemoryType."""

    UNKNOWN = 0
    PINNED = 1
    DEVICE = 2
    MANAGED = 3


class Allocation(NamedTuple):
    span: Span
    kind: Kind
    memory: Memory | None  # None for a variable, which its module owns


class Allocations(Handler):
    def __init__(self, channel: Channel, queue: Queue) -> None:
        super().__init__(channel)
        self._queue = queue
        self._live: dict[int, Allocation] = {}
        self._starts: list[int] = []
        self._spans: dict[int, Span] = {}
        self._numbers = itertools.count(1)
        self._registered: dict[int, int] = {}

    @functools.cached_property
    def arena(self) -> Arena:
        return Arena(self._channel, self._queue)

    @property
    def spans(self) -> Collection[Span]:
        """The live allocations, without the modules' variables."""
        return self._spans.values()

    @property
    def variables(self) -> list[Span]:
        """The variables and constants of the modules that are loaded."""
        return [each.span for each in self._live.values() if not each.memory]

    @property
    def shares_memory(self) -> bool:
        """Whether the program can share memory with a running kernel."""
        return "arena" in self.__dict__

    def find(self, address: int) -> Allocation | None:
        if index := bisect.bisect_right(self._starts, address):
            found = self._live[self._starts[index - 1]]
            if address < found.span.address + found.span.nbytes:
                return found
        return None

    def add(self, allocation: Allocation) -> None:
        self._live[allocation.span.address] = allocation
        bisect.insort(self._starts, allocation.span.address)
        if allocation.memory:
            self._spans[allocation.span.address] = allocation.span

    def clear(self) -> None:
        self._live, self._starts, self._spans = {}, [], {}
        self._registered.clear()

    @handles("cudaMalloc")
    def malloc(self, result: int, nbytes: int) -> None:
        self._allocate(result, nbytes, Kind.DEVICE, "cudaMalloc")

    @handles("cudaMallocAsync", "cudaMallocFromPoolAsync")
    def malloc_async(self, result: int, nbytes: int) -> None:
        self._allocate(result, nbytes, Kind.DEVICE, "cudaMallocAsync")

    @handles("cudaMallocPitch")
    def malloc_pitch(self, result: int, pitch_result: int, width: int, height: int) -> None:
        pitch = width + -width % _PITCH_ALIGNMENT
        self._write_result(pitch_result, "Q", pitch % 2**64)
        self._allocate(result, pitch * height, Kind.DEVICE, "cudaMallocPitch")

    @handles("cudaMallocManaged")
    def malloc_managed(self, result: int, nbytes: int) -> None:
        self._allocate(result, nbytes, Kind.MANAGED, "cudaMallocManaged")

    @handles("cudaMallocHost", "cudaHostAlloc")
    def malloc_host(self, result: int, nbytes: int) -> None:
        self._allocate(result, nbytes, Kind.PINNED, "pinned")

    @handles("cudaFree", "cudaFreeAsync")
    def free(self, address: int) -> None:
        self._free(address, Kind.DEVICE, Kind.MANAGED)

    @handles("cudaFreeHost")
    def free_host(self, address: int) -> None:
        self._free(address, Kind.PINNED)

    @handles("cudaHostRegister")
    def register(self, address: int, nbytes: int) -> None:
        """Record the range. Copies here need no pinning."""
        require(address and nbytes)
        require(not self._is_registered(address), Status.ALREADY_REGISTERED)
        self._registered[address] = nbytes

    @handles("cudaHostUnregister")
    def unregister(self, address: int) -> None:
        require(self._registered.pop(address, None), Status.NOT_REGISTERED)

    @handles("cudaHostGetDevicePointer")
    def device_pointer(self, result: int, address: int) -> None:
        if self._is_registered(address):
            raise DeviceError(
                "the program calls cudaHostGetDevicePointer on memory from cudaHostRegister, "
                "which kernels cannot reach under warpstore; allocate it with cudaHostAlloc"
            )
        found = self.find(address)
        require(found and found.kind is not Kind.DEVICE)
        self._write_result(result, "Q", address)

    @handles("describePointer")
    def describe(self, result: int, address: int) -> None:
        found = self.find(address)
        self._write_result(result, "i", found.kind if found else Kind.UNKNOWN)

    def _is_registered(self, address: int) -> bool:
        return any(0 <= address - start < nbytes for start, nbytes in self._registered.items())

    def _allocate(self, result: int, nbytes: int, kind: Kind, origin: str) -> None:
        require(result)
        require(nbytes <= _LARGEST_BYTES, Status.OUT_OF_MEMORY)
        if not nbytes:
            return self._write_result(result, "Q", 0)
        try:
            if kind is Kind.DEVICE:
                # Its end must not be the next one's start, or a pointer could mean either.
                padded = nbytes + (self._queue.device.name != "cpu")
                memory = self._queue.allocate(padded, zeroed=True)
                observer.note_undefined(self._queue.device.name, memory, nbytes)
            else:
                memory = self.arena.allocate(nbytes)
        except CapacityError:
            raise RefusedError(Status.OUT_OF_MEMORY) from None
        name = f"allocation {next(self._numbers)} ({origin}, {format_size(nbytes)})"
        self.add(Allocation(Span(memory.address, nbytes, name), kind, memory))
        self._write_result(result, "Q", memory.address)

    def _free(self, address: int, *kinds: Kind) -> None:
        if address:
            found = self._live.get(address)
            require(found and found.memory and found.kind in kinds)
            del self._live[address], self._starts[bisect.bisect_left(self._starts, address)]
            del self._spans[address]
