"""Launches a compiled Triton kernel on the CPU device, with PyTorch's CPU tensors as its memory."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from warpstore.backends.cpu.backend import CpuBackend
from warpstore.checker import routing
from warpstore.checker.adapters import tensors
from warpstore.checker.adapters.launches import emulate
from warpstore.checker.adapters.overruns import naming_the_argument
from warpstore.checker.adapters.triton_kernels import (
    Argument,
    arguments_of,
    request_for,
    storage_of,
)
from warpstore.checker.adapters.triton_parameters import Scratch, allocate_scratch, parameters_of
from warpstore.errors import DeviceError
from warpstore.runtime.device import device
from warpstore.runtime.launch import checked_shape
from warpstore.runtime.observer import Span
from warpstore.runtime.queue import runtime_of

_Owned = tuple[Span, object]  # memory, and the object that keeps it alive

# In Triton's IR: a pointer that is made from an integer, or loaded from memory.
_INDIRECT = re.compile(r"tt\.int_to_ptr|!tt\.ptr<!tt\.ptr")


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
        grid = checked_shape((x, y, z), 1, 0)[0]
        with contextlib.ExitStack() as stack:
            scratch = map(_aligned, allocate_scratch(compiled.metadata, grid, 0))
            _run(compiled, grid, arguments, [stack.enter_context(each) for each in scratch])
    if exit_hook:
        exit_hook(launch_metadata)


def _run(
    compiled: Any, grid: Sequence[int], arguments: Sequence[Argument], scratch: list[_Owned]
) -> None:
    direct = [(each.name, _on_cpu(each)) for each in arguments if each.tensor is not None]
    indirect = tensors.pointed_to(_sources_of_addresses(compiled, arguments))
    memory = [(_span(name, tensors.extent(each)), each) for name, each in direct + indirect]
    bounds = {span.name: span for span, _ in memory}

    parameters = parameters_of(compiled.metadata, arguments)
    pointers = {
        position: bounds[argument.name]
        for position, (argument, _) in enumerate(parameters)
        if argument.is_pointer and argument.name in bounds
    }
    values, scratch_spans = [value for _, value in parameters], [span for span, _ in scratch]

    request = request_for(device("cpu"), compiled, grid, 0, arguments, values, scratch_spans)
    spans = [*request.spans, *(storage_of(*each) for each in indirect)]
    if routing.recipients(compiled.name):
        # As on a GPU, a checked kernel can leave a view for its storage. Its guards report that.
        viewed = (each for each in arguments if each.is_pointer and each.tensor is not None)
        memory += [(storage_of(each.name, each.tensor), each.tensor) for each in viewed]
    with _reachable(memory + scratch), naming_the_argument(request.kernel.compiled, pointers):
        emulate(request._replace(spans=spans))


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


@contextlib.contextmanager
def _aligned(scratch: Scratch) -> Iterator[_Owned]:
    if scratch.pointer.tensor is None:
        yield scratch.span, scratch.pointer.value
    else:
        tensor = _on_cpu(scratch.pointer)
        with tensors.aligned_as_on_a_gpu(tensor, scratch.alignment) as (addresses, owner):
            yield _span(scratch.pointer.name, addresses), owner
