"""Handles a program's calls that copy and fill memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from warpstore.checker.programs.allocations import Allocations, Kind
from warpstore.checker.programs.calls import Handler, Int32, Status, handles, require
from warpstore.checker.programs.channel import Channel
from warpstore.checker.programs.modules import Modules
from warpstore.runtime.queue import Queue

_CHUNK_BYTES = 4 << 20
# For each cudaMemcpyKind, whether the target and the source are declared to be on the device.
_DECLARED_ON_DEVICE: dict[int, tuple[bool | None, bool | None]] = {
    0: (False, False),
    1: (True, False),
    2: (False, True),
    3: (True, True),
    4: (None, None),
}
_DEVICE_TO_DEVICE = Int32(3)


class _Location(NamedTuple):
    address: int
    in_program: bool  # otherwise it is accessed through the queue


class Copies(Handler):
    def __init__(
        self, channel: Channel, queue: Queue, allocations: Allocations, modules: Modules
    ) -> None:
        super().__init__(channel)
        self._queue, self._allocations, self._modules = queue, allocations, modules

    @handles("cudaMemcpy", "cudaMemcpyAsync")
    def copy(self, target: int, source: int, nbytes: int, kind: Int32) -> None:
        self.copy_rows(target, nbytes, source, nbytes, nbytes, 1, kind)

    @handles("cudaMemcpyPeer", "cudaMemcpyPeerAsync")
    def copy_peer(self, target: int, to: Int32, source: int, origin: Int32, nbytes: int) -> None:
        require(to == origin == 0, Status.INVALID_DEVICE)
        self.copy(target, source, nbytes, _DEVICE_TO_DEVICE)

    @handles("cudaMemcpy2D", "cudaMemcpy2DAsync")
    def copy_rows(
        self,
        target: int,
        target_pitch: int,
        source: int,
        source_pitch: int,
        width: int,
        height: int,
        kind: Int32,
    ) -> None:
        require(kind in _DECLARED_ON_DEVICE, Status.INVALID_DIRECTION)
        require(width <= min(target_pitch, source_pitch), Status.INVALID_PITCH)
        if not width * height:
            return
        if width == target_pitch == source_pitch:
            width, height = width * height, 1
        target_on_device, source_on_device = _DECLARED_ON_DEVICE[kind]
        to = self._locate(target, target_pitch * (height - 1) + width, target_on_device)
        origin = self._locate(source, source_pitch * (height - 1) + width, source_on_device)
        for row, offset, nbytes in _pieces(width, height):
            data = self._read(origin, row * source_pitch + offset, nbytes)
            self._write(to, row * target_pitch + offset, data)

    @handles("cudaMemcpyToSymbol", "cudaMemcpyToSymbolAsync")
    def to_symbol(self, symbol: int, source: int, nbytes: int, offset: int, kind: Int32) -> None:
        self.copy(self._within(symbol, offset, nbytes), source, nbytes, kind)

    @handles("cudaMemcpyFromSymbol", "cudaMemcpyFromSymbolAsync")
    def from_symbol(self, target: int, symbol: int, nbytes: int, offset: int, kind: Int32) -> None:
        self.copy(target, self._within(symbol, offset, nbytes), nbytes, kind)

    @handles("cudaMemset", "cudaMemsetAsync", "cuMemsetD8", "cuMemsetD8Async")
    def fill(self, target: int, value: Int32, nbytes: int) -> None:
        self.fill_rows(target, nbytes, value, nbytes, 1)

    @handles("cudaMemset2D", "cudaMemset2DAsync")
    def fill_rows(self, target: int, pitch: int, value: Int32, width: int, height: int) -> None:
        require(width <= pitch)
        self._fill(target, pitch, bytearray([value % 256]), width, height)

    @handles("cuMemsetD16", "cuMemsetD16Async")
    def fill_16_bits(self, target: int, value: int, count: int) -> None:
        self._fill_elements(target, value, count, 2)

    @handles("cuMemsetD32", "cuMemsetD32Async")
    def fill_32_bits(self, target: int, value: int, count: int) -> None:
        self._fill_elements(target, value, count, 4)

    def _fill_elements(self, target: int, value: int, count: int, size: int) -> None:
        require(target % size == 0)
        element = bytearray(value.to_bytes(8, "little")[:size])
        self._fill(target, count * size, element, count * size, 1)

    def _fill(self, target: int, pitch: int, element: bytearray, width: int, height: int) -> None:
        if not width * height:
            return
        to = self._locate(target, pitch * (height - 1) + width, True)
        for row, offset, nbytes in _pieces(width, height):
            self._write(to, row * pitch + offset, element * (nbytes // len(element)))

    def _within(self, symbol: int, offset: int, nbytes: int) -> int:
        span = self._modules.variable(symbol)
        require(offset + nbytes <= span.nbytes)
        return span.address + offset

    def _locate(self, address: int, nbytes: int, on_device: bool | None) -> _Location:
        """Classify an address by its value, as CUDA does. If both could own it, use `on_device`."""
        found = self._allocations.find(address)
        may_be_host = found is None or (found.kind is Kind.DEVICE and on_device is False)
        if may_be_host and not on_device and self._channel.is_mapped(address):
            require(address + nbytes < 2**64 and self._channel.is_mapped(address + nbytes - 1))
            return _Location(address, in_program=True)
        require(found and address + nbytes <= found.span.address + found.span.nbytes)
        # Shared mappings go through the program, so that it sees a write when the call returns.
        return _Location(address, in_program=found is not None and found.kind is not Kind.DEVICE)

    def _read(self, location: _Location, offset: int, nbytes: int) -> bytearray:
        if location.in_program:
            return self._channel.read(location.address + offset, nbytes)
        data = bytearray(nbytes)
        self._queue.copy_out(np.frombuffer(data, np.uint8), location.address + offset)
        return data

    def _write(self, location: _Location, offset: int, data: bytearray) -> None:
        if location.in_program:
            self._channel.write(location.address + offset, data)
        else:
            address = location.address + offset
            self._queue.copy_in(address, np.frombuffer(data, np.uint8))


def _pieces(width: int, height: int) -> Iterator[tuple[int, int, int]]:
    """Yield the row, the offset in that row, and the size of each chunk."""
    for row in range(height):
        for offset in range(0, width, _CHUNK_BYTES):
            yield row, offset, min(width - offset, _CHUNK_BYTES)
