"""Launches a compiled Triton kernel on the CPU device, with PyTorch's CPU tensors as its memory."""

import contextlib
import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.runtime import _allocation

from warpstore.backends.cpu.backend import CpuBackend
from warpstore.checker.adapters import tensors
from warpstore.checker.adapters.kernels import pack_word
from warpstore.checker.adapters.launches import emulate
from warpstore.checker.adapters.overruns import naming_the_argument
from warpstore.checker.adapters.triton_kernels import (
    Argument,
    arguments_of,
    request_for,
    storage_of,
    unmodelled,
)
from warpstore.errors import DeviceError
from warpstore.runtime.device import device
from warpstore.runtime.launch import checked_shape
from warpstore.runtime.observer import Span
from warpstore.runtime.queue import runtime_of

_Owned = tuple[Span, object]  # memory, and the object that keeps it alive

_SCRATCH = "the memory from Triton's allocator"
# In Triton's IR: a pointer that is made from an integer, or loaded from memory.
_INDIRECT = re.compile(r"tt\.int_to_ptr|!tt\.ptr<!tt\.ptr")
# From Triton 3.8 it has a third parameter, which it ignores.
_IGNORED = [None] * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)


def launch_on_cpu(
    compiled: Any,
    x: int,
    y: int,
    z: int,
    stream: int,
    function: object,
    packed_metadata: object,
    launch_metadata: object,
    enter_hook: Callable[[object], object] | None,
    exit_hook: Callable[[object], object] | None,
    *given: object,
) -> None:
    """Run a kernel to its end. After the kernel, the parameters are those of Triton's launchers."""
    if "gsan" in compiled.metadata.instrumentation_mode:
        raise DeviceError("Triton's GSan needs a GPU; take gsan out of TRITON_INSTRUMENTATION_MODE")
    arguments = arguments_of(compiled, given)
    if enter_hook:
        enter_hook(launch_metadata)
    if x and y and z:
        grid, metadata = checked_shape((x, y, z), 1, 0)[0], compiled.metadata
        with contextlib.ExitStack() as stack:
            scratch = _scratch(metadata, math.prod(grid) * metadata.num_ctas)
            _run(compiled, grid, arguments, [stack.enter_context(each) for each in scratch])
    if exit_hook:
        exit_hook(launch_metadata)


def _run(
    compiled: Any, grid: Sequence[int], arguments: Sequence[Argument], scratch: list[_Owned]
) -> None:
    metadata = compiled.metadata
    direct = [(each.name, _on_cpu(each)) for each in arguments if each.tensor is not None]
    indirect = tensors.pointed_to(_sources_of_addresses(compiled, arguments))
    memory = [(_span(name, tensors.extent(each)), each) for name, each in direct + indirect]
    bounds = {span.name: span for span, _ in memory}

    values, pointers = list[bytes](), dict[int, Span]()
    layouts = iter(metadata.tensordesc_meta or ())
    for argument in arguments:
        if argument.is_descriptor:
            values += _descriptor(argument.value, next(layouts, None))
            continue
        if argument.name in bounds:
            pointers[len(values)] = bounds[argument.name]
        values.append(argument.pack())
    values += [pack_word(span.address) for span, _ in scratch]

    request = request_for(device("cpu"), compiled, grid, 0, arguments, values)
    spans = [*request.spans, *(storage_of(*each) for each in indirect)]
    with _reachable(memory + scratch), naming_the_argument(request.kernel.compiled, pointers):
        emulate(request._replace(spans=spans), unmodelled(metadata))


@contextlib.contextmanager
def _reachable(memory: Sequence[_Owned]) -> Iterator[None]:
    """Let kernels access these spans until the block ends."""
    backend = cast(CpuBackend, runtime_of(device("cpu")).backend)
    adopted = [
        backend.adopt(address, nbytes, owner, writable=True, host_visible=False, name=name)
        for (address, nbytes, name), owner in memory
        if nbytes
    ]
    try:
        yield
    finally:
        adopted.clear()  # a traceback may keep this frame alive


def _span(name: str, addresses: range) -> Span:
    return Span(addresses.start, len(addresses), name)


def _on_cpu(argument: Argument) -> Any:
    if not (tensor := argument.tensor).is_cpu:
        raise ValueError(
            f"{argument.name} is on {tensor.device}, and Triton's kernels run on the cpu device "
            "while that is warpstore's default; pass a CPU tensor, or set WARPSTORE_DEVICE=cuda"
        )
    return tensor


def _sources_of_addresses(compiled: Any, arguments: Sequence[Argument]) -> dict[str, Any]:
    """Return the arguments that may lead to tensors which are not arguments themselves."""
    is_indirect = _INDIRECT.search(compiled.asm.get("ttgir", ""))
    sources = {each.name: each.tensor for each in arguments if each.tensor is not None}
    addresses = {
        each.name: int.from_bytes(each.pack(), "little")
        for each in arguments
        if each.name not in sources
        if each.is_pointer or (is_indirect and each.kind in ("i64", "u64"))
    }
    return sources | addresses if is_indirect else addresses


def _descriptor(descriptor: object, layout: object) -> Iterator[bytes]:
    """Yield a descriptor's parameters: a tensor map or else a pointer, then shapes and strides."""
    for part in make_tensordesc_arg(descriptor, layout, *_IGNORED):
        if isinstance(part, bytes):
            yield part
        else:
            yield pack_word(part.data_ptr() if hasattr(part, "data_ptr") else int(part))


def _scratch(metadata: Any, blocks: int) -> Iterator[contextlib.AbstractContextManager[_Owned]]:
    """Yield the kernel's scratch memory, and then that of a profiler or a sanitizer."""
    own, profile = _allocation._allocator.get(), _allocation._profile_allocator.get()  # noqa: SLF001
    if isinstance(profile, _allocation.NullAllocator):
        profile = _allocate_zeros
    yield _allocated(own, blocks * metadata.global_scratch_size, metadata.global_scratch_align)
    yield _allocated(
        profile, blocks * metadata.profile_scratch_size, metadata.profile_scratch_align
    )


@contextlib.contextmanager
def _allocated(allocate: Callable[..., Any], nbytes: int, alignment: int) -> Iterator[_Owned]:
    buffer = allocate(nbytes, alignment, 0) if nbytes else None
    argument = Argument(_SCRATCH, "*i8", buffer)
    if argument.tensor is None:
        yield Span(int.from_bytes(argument.pack(), "little"), nbytes, _SCRATCH), buffer
    else:
        with tensors.aligned_as_on_a_gpu(_on_cpu(argument), alignment) as (addresses, owner):
            yield _span(_SCRATCH, addresses), owner


def _allocate_zeros(nbytes: int, alignment: int, stream: int) -> object:
    import torch

    return torch.zeros(nbytes, dtype=torch.int8, device="cpu")
