"""The kernels and scratch memory of the list's own upkeep, on one stream."""

from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warpstore.backends.protocol import Stream
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.device import Device
from warpstore.runtime.kernel import Kernel

BLOCK_THREADS = 256


def blocks_for(threads: int) -> int:
    return -(-threads // BLOCK_THREADS)


def address(buffer: Buffer | None) -> int:
    return 0 if buffer is None else buffer._memory.address


class Queue:
    """Its launches are not the user's, so the checker neither counts them nor slows them down."""

    sources = Path(__file__).parents[1]

    def __init__(self, device: Device, stream: Stream) -> None:
        self.device = device
        self.stream = stream
        self._backend = device._runtime.backend

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Its kernels hold no lease, so they must end before another can have the list."""
        self.finish()

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Buffer:
        return self.device._allocate(_as_shape(shape), np.dtype(dtype), self.stream)

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Buffer:
        return self.device._allocate(_as_shape(shape), np.dtype(dtype), self.stream, zeroed=True)

    def upload(self, array: NDArray[Any]) -> Buffer:
        return self.device._upload(array, self.stream)

    def kernel(self, name: str) -> Kernel:
        """`name` is "file.kernel"."""
        file, kernel = name.split(".")
        return self.device._own_kernel(self.sources / f"{file}.cu", kernel)

    def run(self, name: str, threads: int, *args: object, holding: object = None) -> None:
        """`holding` has the memory whose addresses are inside the arguments."""
        if threads:
            kernel = self.kernel(name)
            bound = Arguments(self.device._runtime, self.stream)
            bound.bind(name, kernel._compiled.parameters, args)
            held = bound.keep_alive, holding
            with self.device._runtime.lock:
                blocks = blocks_for(threads)
                kernel._launch_unchecked(blocks, BLOCK_THREADS, bound.packed, self.stream, held)

    def read(self, buffer: Buffer, first: int = 0, count: int | None = None) -> NDArray[Any]:
        """Waits for the stream."""
        array = np.empty(len(buffer) - first if count is None else count, buffer.dtype)
        self.finish()
        source = address(buffer) + first * array.itemsize
        self._backend.download(array.ctypes.data, source, array.nbytes, self.stream)
        return array

    def write(self, buffer: Buffer, array: NDArray[Any]) -> None:
        self._backend.upload(address(buffer), array.ctypes.data, array.nbytes, self.stream)
        self.finish()

    def finish(self) -> None:
        """Wait for the stream, and free the scratch memory that only its launches still held."""
        self.device._runtime.drain(self.stream)
        self.device._runtime.reap()


def _as_shape(shape: int | tuple[int, ...]) -> tuple[int, ...]:
    return shape if isinstance(shape, tuple) else (shape,)
