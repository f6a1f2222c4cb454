"""The parameters that Triton's launchers make from a launch's arguments, on either device."""

import contextlib
import ctypes
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.runtime import _allocation, driver

from warpstore.backends.tensor_map import TENSOR_MAP_BYTES
from warpstore.checker.adapters import tensors
from warpstore.checker.adapters.kernels import pack_word
from warpstore.checker.adapters.triton_kernels import Argument
from warpstore.runtime.observer import Span

_SCRATCH = "the memory from Triton's allocator"
# From Triton 3.8 it has a third parameter, which it ignores.
_IGNORED = [None] * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)


class Scratch(NamedTuple):
    """Memory whose address follows a kernel's own parameters. It is null if none is needed."""

    pointer: Argument
    nbytes: int
    alignment: int

    @property
    def span(self) -> Span:
        address, tensor = int.from_bytes(self.pointer.pack(), "little"), self.pointer.tensor
        nbytes = self.nbytes if tensor is None else len(tensors.extent(tensor))
        return Span(address, nbytes, _SCRATCH)


def parameters_of(
    metadata: Any, arguments: Sequence[Argument], translate: Callable[[int], int] = int
) -> list[tuple[Argument, bytes]]:
    """Return each parameter's argument and bytes. `translate` gives the device's own addresses.

    A descriptor becomes a tensor map or else a pointer, and then its shape and strides.
    """
    layouts, parameters = iter(metadata.tensordesc_meta or ()), []
    for argument in arguments:
        if argument.is_descriptor:
            parts = make_tensordesc_arg(argument.value, next(layouts, None), *_IGNORED)
            parameters += [(argument, _pack_part(each, translate)) for each in parts]
        else:
            parameters.append((argument, argument.pack(translate)))
    return parameters


def allocate_scratch(metadata: Any, grid: Sequence[int], stream: int) -> list[Scratch]:
    """Allocate a kernel's scratch memory, and then that of a profiler or a sanitizer."""

    def allocated(allocate: Callable[..., object], size: int, alignment: int) -> Scratch:
        nbytes = math.prod(grid) * metadata.num_ctas * size
        buffer = allocate(nbytes, alignment, stream) if nbytes else None
        return Scratch(Argument(_SCRATCH, "*i8", buffer), nbytes, alignment)

    own, profile = _allocation._allocator.get(), _allocation._profile_allocator.get()  # noqa: SLF001
    if isinstance(profile, _allocation.NullAllocator):
        profile = getattr(driver.active, "allocate_default_profile_scratch", profile)
    return [
        allocated(own, metadata.global_scratch_size, metadata.global_scratch_align),
        allocated(profile, metadata.profile_scratch_size, metadata.profile_scratch_align),
    ]


@contextlib.contextmanager
def allocating_once() -> Iterator[None]:
    """Give Triton's launcher the memory that `allocate_scratch` got, if it launches after all."""
    allocator = _allocation._allocator  # noqa: SLF001
    token = allocator.set(functools.cache(allocator.get()))
    try:
        yield
    finally:
        allocator.reset(token)


def _pack_part(part: Any, translate: Callable[[int], int]) -> bytes:
    if isinstance(part, bytes):  # a tensor map of the CPU device
        return part
    if type(part).__name__ == "PyCUtensorMap":
        # The object ends with the map, and has no accessor. Encoding it again would lose the
        # changes that Triton makes to work around faults of the driver.
        end = id(part) + type(part).__basicsize__
        return ctypes.string_at(end - TENSOR_MAP_BYTES, TENSOR_MAP_BYTES)
    return pack_word(translate(part.data_ptr()) if hasattr(part, "data_ptr") else int(part))
