"""A GPU, or the CPU standing in for one."""

import math
import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from warpstore.backends.protocol import Stream
from warpstore.compiler.cuda_cpp import Compiled, compile_source
from warpstore.compiler.parameters import Parameter
from warpstore.errors import CapacityError
from warpstore.ptx.signature import declared_parameters
from warpstore.runtime import dlpack, host_data
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.kernel import Kernel
from warpstore.runtime.registry import runtime_for
from warpstore.runtime.runtime import Runtime
from warpstore.runtime.shapes import parse_dtype, parse_shape
from warpstore.runtime.streams import resolve_stream

_NAME = re.compile(r"cpu|cuda(?::(\d{1,4}))?", re.A)
_LARGEST_BUFFER = 2**48


class Device:
    """Where buffers live and kernels run. Get one from `warpstore.device`."""

    def __init__(self, runtime: Runtime, seed: int) -> None:
        self._runtime = runtime
        self._seed = seed
        self._own_kernels: dict[tuple[Path, str], Kernel] = {}

    @property
    def name(self) -> str:
        """The name that `warpstore.device` takes: "cpu" or "cuda:N"."""
        return self._runtime.backend.name

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike) -> Buffer:
        return self._new(shape, dtype, zeroed=False)

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike) -> Buffer:
        return self._new(shape, dtype, zeroed=True)

    def asarray(self, data: object) -> Buffer:
        """`data` as a Buffer. A tensor on this device is shared; NumPy arrays are copied."""
        self._runtime.raise_errors()
        return self._asarray(data, self._stream(None))

    def compile(
        self,
        source: str,
        name: str,
        *,
        include_dirs: Iterable[str | os.PathLike[str]] = (),
        defines: Mapping[str, object] | None = None,
        options: Iterable[str] = (),
    ) -> Kernel:
        """The kernel `name` of a CUDA C++ source. The name may have template arguments."""
        self._runtime.raise_errors()
        if not isinstance(defines, Mapping | None):
            raise TypeError("defines is a dict, as in defines={'TILE': 32}")
        architecture = self._runtime.backend.architecture
        compiled = compile_source(source, name, architecture, include_dirs, defines or {}, options)
        return Kernel(self, name, compiled)

    def load_ptx(self, text: str, name: str) -> Kernel:
        self._runtime.raise_errors()
        if not isinstance(text, str):
            raise TypeError(f"PTX is a str, not {type(text).__name__}")
        text = text.removeprefix("\ufeff").rstrip("\0")
        parameters = [Parameter.from_ptx(each) for each in declared_parameters(text, name)]
        return Kernel(self, name, Compiled(text, name, parameters))

    def synchronize(self) -> None:
        """Wait for all work on the device, and raise the first error that a kernel met."""
        self._runtime.synchronize()

    def __eq__(self, other: object) -> bool:
        """Devices that differ only in their seed are one device, and share buffers."""
        return isinstance(other, Device) and other._runtime is self._runtime

    def __hash__(self) -> int:
        return hash(self._runtime)

    def __repr__(self) -> str:
        return f"Device({self.name!r})"

    def __str__(self) -> str:
        return f"{self.name} ({self._runtime.backend.description})"

    def _stream(self, stream: object) -> Stream:
        return resolve_stream(stream, self._runtime.backend)

    def _own_kernel(self, source: Path, name: str) -> Kernel:
        """One of the package's kernels, compiled on first use. It raises no kernel's error."""
        if (source, name) not in self._own_kernels:
            architecture = self._runtime.backend.architecture
            compiled = compile_source(
                source.read_text(), name, architecture, [source.parent], {}, ()
            )
            self._own_kernels[source, name] = Kernel(self, name, compiled)
        return self._own_kernels[source, name]

    def _new(self, shape: int | Sequence[int], dtype: DTypeLike, *, zeroed: bool) -> Buffer:
        self._runtime.raise_errors()
        stream = self._stream(None)
        buffer = self._allocate(parse_shape(shape), parse_dtype(dtype), stream, zeroed=zeroed)
        buffer._fill(stream)
        return buffer

    def _allocate(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], stream: Stream, *, zeroed: bool = False
    ) -> Buffer:
        if any(length < 0 for length in shape):
            raise ValueError(f"a shape cannot have a negative length: {shape}")
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > _LARGEST_BUFFER:
            raise CapacityError(f"no device has room for {shape} elements of {dtype}")
        memory = self._runtime.backend.allocate(nbytes, stream, zeroed=zeroed)
        return Buffer(self, memory, shape, dtype)

    def _asarray(self, data: Any, stream: Stream) -> Buffer:
        if isinstance(data, Buffer):
            return data if data.device == self else self._upload(data.numpy(), stream)
        if dlpack.is_tensor(data):
            home = dlpack.device_of(data)
            if home == self._runtime.backend.dlpack_device:
                return self._share(dlpack.borrow(data, stream), stream)
            if home[0] != dlpack.CPU:
                raise TypeError(f"the {type(data).__name__} is not on {self.name} or on the host")
        return self._upload(host_data.as_array(data), stream)

    def _share(self, borrowed: dlpack.Borrowed, stream: Stream) -> Buffer:
        dtype = borrowed.known_dtype()
        if not borrowed.contiguous:
            raise ValueError(
                "the array is strided, and a Buffer is contiguous; pass a contiguous copy"
            )
        writable = borrowed.writable
        memory = self._runtime.backend.adopt(
            borrowed.address, borrowed.nbytes, borrowed, writable=writable
        )
        buffer = Buffer(self, memory, borrowed.shape, dtype, writable=writable)
        buffer._fill(stream)
        return buffer

    def _upload(self, array: np.ndarray[Any, Any], stream: Stream) -> Buffer:
        dtype = parse_dtype(array.dtype.newbyteorder("="))
        array = np.asarray(array, dtype, order="C")
        buffer = self._allocate(array.shape, array.dtype, stream)
        if array.nbytes:
            address = buffer._memory.address
            self._runtime.backend.upload(address, array.ctypes.data, array.nbytes, stream)
        buffer._fill(stream)
        return buffer


_unseeded: dict[int | None, Device] = {}


def device(name: str | None = None, *, seed: int | None = None) -> Device:
    """The device "cpu", "cuda" or "cuda:N".

    With no name: WARPSTORE_DEVICE if it is set, else the first GPU, else the CPU. `seed` picks the
    CPU device's interleaving of threads, and means nothing to a GPU.
    """
    origin = ", which WARPSTORE_DEVICE names" if name is None else ""
    if name is None:
        name = os.environ.get("WARPSTORE_DEVICE") or ("cuda" if _has_gpu() else "cpu")
    if not isinstance(name, str):
        raise TypeError(f"a device's name is a str, not {name!r}")
    named = _NAME.fullmatch(name.strip().lower())
    if not named:
        raise ValueError(f"there is no device {name!r}{origin}; the names are cpu, cuda and cuda:N")
    ordinal = None if named[0] == "cpu" else int(named[1] or 0)
    if seed is None:
        return _unseeded.setdefault(ordinal, Device(runtime_for(ordinal), 0))
    if not 0 <= (seed := operator.index(seed)) < 2**64:
        raise ValueError(f"a seed is between 0 and 2**64 - 1, not {seed}")
    return Device(runtime_for(ordinal), seed)


def as_device(given: Device | str | None) -> Device:
    """What a `device=` argument means."""
    return given if isinstance(given, Device) else device(given)


def _has_gpu() -> bool:
    from warpstore.backends.cuda.driver import usable

    return usable()
