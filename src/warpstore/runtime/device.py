"""A GPU, or the CPU standing in for one."""

import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from numpy.typing import DTypeLike

from warpstore.backends.protocol import DLPACK_CUDA, Stream
from warpstore.compiler.cuda_cpp import Compiled, compile_source
from warpstore.compiler.parameters import Parameter
from warpstore.ptx.signature import declared_parameters
from warpstore.runtime import observer
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.kernel import Kernel
from warpstore.runtime.loaded_kernel import LoadedKernel
from warpstore.runtime.queue import Queue, queue_for
from warpstore.runtime.registry import runtime_for
from warpstore.runtime.runtime import Runtime
from warpstore.runtime.shapes import parse_dtype, parse_shape
from warpstore.runtime.tracing import compilable

_NAME = re.compile(r"cpu|cuda(?::(\d{1,4}))?", re.A)


@compilable
class Device:
    """Where buffers live and kernels run. Get one from `warpstore.device`."""

    def __init__(self, runtime: Runtime, seed: int = 0) -> None:
        self._runtime, self._seed = runtime, seed
        kind, ordinal = runtime.backend.dlpack_device
        self._gpu_ordinal = ordinal if kind == DLPACK_CUDA else -1
        self._current_stream: Callable[[int], Stream] | None = None  # once PyTorch uses the GPU
        self._queues: dict[Stream, Queue] = {}
        self._own_kernels: dict[tuple[Path, str], Kernel] = {}

    @property
    def name(self) -> str:
        """The name that `warpstore.device` takes: "cpu" or "cuda:N"."""
        return self._runtime.backend.name

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike) -> Buffer:
        """Allocate a Buffer, and leave its contents undefined.

        Args:
            shape: An integer, or a sequence of them.
            dtype: A NumPy, ml_dtypes or PyTorch dtype, or its name.

        Returns:
            The new Buffer.

        Raises:
            CapacityError: The device has no room for it.
        """
        buffer = self._new(shape, dtype, zeroed=False)
        observer.note_undefined(self.name, buffer._memory, buffer.nbytes)
        return buffer

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike) -> Buffer:
        """Allocate a Buffer of zeros.

        Args:
            shape: An integer, or a sequence of them.
            dtype: A NumPy, ml_dtypes or PyTorch dtype, or its name.

        Returns:
            The new Buffer.

        Raises:
            CapacityError: The device has no room for it.
        """
        return self._new(shape, dtype, zeroed=True)

    def asarray(self, data: object) -> Buffer:
        """Put data on this device.

        Args:
            data: A Buffer or a contiguous DLPack tensor on this device, which is shared, or
                anything on the host that NumPy takes, which is copied.

        Returns:
            A Buffer with its shape and dtype.

        Raises:
            TypeError: It is on another GPU, or kernels cannot use its dtype.
            ValueError: It is a strided tensor, or has masked elements.
            CapacityError: The device has no room for the copy.
        """
        self._runtime.raise_errors()
        queue = queue_for(self)
        if isinstance(data, Buffer) or (shared := queue.share(data)) is None:
            return queue.asarray(data)
        return queue.publish(shared)

    def compile(
        self,
        source: str,
        name: str,
        *,
        include_dirs: Iterable[str | os.PathLike[str]] = (),
        defines: Mapping[str, object] | None = None,
        options: Iterable[str] = (),
    ) -> Kernel:
        """Compile one kernel of a CUDA C++17 source, or find it in the cache on disk.

        Args:
            source: The text. It may include <warpstore.cuh>, the CUDA headers and CUB.
            name: The kernel's name, with any namespaces and template arguments.
            include_dirs: More folders to search for headers.
            defines: Macros and their values.
            options: More options for NVRTC.

        Returns:
            The kernel, loaded on this device.

        Raises:
            CompileError: It did not compile. The message has the compiler's log.
        """
        self._runtime.raise_errors()
        if not isinstance(defines, Mapping | None):
            raise TypeError("defines is a dict, as in defines={'TILE': 32}")
        architecture = self._runtime.backend.architecture
        compiled = compile_source(source, name, architecture, include_dirs, defines or {}, options)
        return Kernel(self, LoadedKernel(self._runtime, name, compiled))

    def load_ptx(self, text: str, name: str) -> Kernel:
        """Load one kernel from PTX of any compiler.

        Args:
            text: The PTX module.
            name: The name of its `.entry`.

        Returns:
            The kernel. Its launches check only each argument's size, and whether it is a float.

        Raises:
            CompileError: The PTX is malformed, or has no such kernel.
        """
        self._runtime.raise_errors()
        if not isinstance(text, str):
            raise TypeError(f"PTX is a str, not {type(text).__name__}")
        text = text.removeprefix("\ufeff").rstrip("\0")
        parameters = [Parameter.from_ptx(each) for each in declared_parameters(text, name)]
        return Kernel(self, LoadedKernel(self._runtime, name, Compiled(text, name, parameters)))

    def synchronize(self) -> None:
        """Wait for all work on the device, other libraries' too.

        Raises:
            Error, IndexError: The first failure in a launch of this thread, of a thread that has
                ended, or of a CUDA graph.
        """
        self._runtime.synchronize()

    def __eq__(self, other: object) -> bool:
        """Compare devices. Those that differ only in their seed are one, and share buffers."""
        return isinstance(other, Device) and other._runtime is self._runtime

    def __hash__(self) -> int:
        return hash(self._runtime)

    def __repr__(self) -> str:
        return f"Device({self.name!r})"

    def __str__(self) -> str:
        return f"{self.name} ({self._runtime.backend.description})"

    def _new(self, shape: int | Sequence[int], dtype: DTypeLike, *, zeroed: bool) -> Buffer:
        self._runtime.raise_errors()
        queue = queue_for(self)
        return queue.publish(queue.empty(parse_shape(shape), parse_dtype(dtype), zeroed=zeroed))


def device(name: str | None = None, *, seed: int | None = None) -> Device:
    """Open a device, or return the one that is open.

    Args:
        name: "cpu", "cuda" or "cuda:N". None is WARPSTORE_DEVICE if that is set, else the first
            GPU, else the CPU.
        seed: Picks the CPU device's interleaving of threads. It means nothing to a GPU.

    Returns:
        The device.

    Raises:
        ValueError: There is no such name, or the seed is not a 64-bit number.
        DeviceError: The GPU is missing, or its driver cannot be used.
    """
    origin = ", which WARPSTORE_DEVICE names" if name is None else ""
    if name is None:
        name = default_name()
    if not isinstance(name, str):
        raise TypeError(f"a device's name is a str, not {name!r}")
    named = _NAME.fullmatch(name.strip().lower())
    if not named:
        raise ValueError(f"there is no device {name!r}{origin}; the names are cpu, cuda and cuda:N")
    ordinal = None if named[0] == "cpu" else int(named[1] or 0)
    if seed is None:
        return runtime_for(ordinal, Device).device
    if not 0 <= (seed := operator.index(seed)) < 2**64:
        raise ValueError(f"a seed is between 0 and 2**64 - 1, not {seed}")
    return Device(runtime_for(ordinal, Device), seed)


def as_device(given: Device | str | None) -> Device:
    """Return the device that a `device=` argument means."""
    return given if isinstance(given, Device) else device(given)


def default_name() -> str:
    """Return the name of the device that `device()` gives, without opening it."""
    if chosen := os.environ.get("WARPSTORE_DEVICE"):
        return chosen
    from warpstore.backends.cuda.driver import usable

    return "cuda" if usable() else "cpu"
