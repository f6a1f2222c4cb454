"""The public handle of a compiled kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from warpstore.runtime.launch import PreparedLaunch
from warpstore.runtime.loaded_kernel import LoadedKernel, package_kernel
from warpstore.runtime.queue import Queue, queue_for, runtime_of
from warpstore.runtime.tracing import compilable

if TYPE_CHECKING:
    from warpstore.runtime.device import Device

_MOST_PREPARED = 64


class LaunchCache:
    """A kernel's prepared launches, by their queues and shapes."""

    def __init__(self, kernel: LoadedKernel) -> None:
        self.kernel = kernel
        self._prepared: dict[object, PreparedLaunch] = {}

    def get(
        self, queue: Queue, grid: Any, block: Any, shared: int, cooperative: bool
    ) -> PreparedLaunch:
        # 1.0 would find the entry of 1, and must be refused.
        is_plain = type(grid) is type(block) is type(shared) is int or (
            type(shared) is int and _is_plain(grid) and _is_plain(block)
        )
        key = (queue, grid, block, shared, bool(cooperative)) if is_plain else None
        if not (prepared := self._prepared.get(key)):
            options: dict[str, Any] = {"shared": shared, "cooperative": cooperative}
            prepared = PreparedLaunch(queue, self.kernel, grid, block, **options)
            if len(self._prepared) >= _MOST_PREPARED:
                self._prepared.clear()
            if key:
                self._prepared[key] = prepared
        return prepared


@compilable
class Kernel:
    """A kernel that is ready to run. Get one from Device.compile, Device.load_ptx or jit."""

    def __init__(self, device: Device, kernel: LoadedKernel) -> None:
        self._device, self._name, self._launches = device, kernel.name, LaunchCache(kernel)

    def launch(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *args: object,
        shared: int = 0,
        stream: object = None,
        cooperative: bool = False,
    ) -> None:
        """Queue the kernel on a stream. On a GPU it returns at once, and a graph can capture it.

        Args:
            grid: The number of blocks: an integer, or up to three.
            block: The threads of a block: an integer, or up to three.
            *args: One for each of the kernel's parameters: a Buffer or tensor for a pointer, a
                number, a struct's bytes, or an Array, Log, SkipList or Store.
            shared: The dynamic shared memory of a block, in bytes.
            stream: A PyTorch, CuPy or cuda.core stream, or its handle. None is PyTorch's current
                stream if PyTorch is using the GPU, and else the default stream.
            cooperative: Whether all blocks must be resident together, as for a grid barrier.

        Raises:
            TypeError: An argument does not suit its parameter.
            ValueError: The launch asks for more than the device has, or a value does not fit.
            Error: An earlier launch of this thread failed.
        """
        self._launches.get(queue_for(self._device, stream), grid, block, shared, cooperative)(args)

    def __getitem__(self, configuration: tuple[Any, ...]) -> Callable[..., None]:
        """Configure a launch as in Numba: `kernel[grid, block, stream, shared](*args)`.

        The stream and the bytes of shared memory are optional.
        """
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise TypeError("a launch is kernel[grid, block](...), with a stream and shared bytes")
        if len(configuration) == 2:
            return functools.partial(self.launch, *configuration)
        options = dict(zip(("stream", "shared"), configuration[2:], strict=False))
        return functools.partial(self.launch, *configuration[:2], **options)

    def __call__(self, *args: object) -> NoReturn:
        raise TypeError(f"a kernel needs a grid and a block: {self._name}[grid, block](...)")

    def __repr__(self) -> str:
        return f"Kernel({self._name!r}, device={self._device.name!r})"


def loaded(kernel: Kernel) -> LoadedKernel:
    return kernel._launches.kernel


def own_kernel(device: Device, source: Path, name: str) -> Kernel:
    """Return a kernel from a file that does not change, compiled once in each process."""
    if not (kernel := device._own_kernels.get((source, name))):
        kernel = Kernel(device, package_kernel(runtime_of(device), source, name))
        device._own_kernels[source, name] = kernel
    return kernel


def _is_plain(extent: object) -> bool:
    return type(extent) is int or (type(extent) is tuple and set(map(type, extent)) == {int})
