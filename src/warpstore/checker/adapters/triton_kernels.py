"""A compiled Triton kernel and its arguments, in the form that a warpstore device launches."""

import ctypes
import itertools
import operator
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from warpstore.checker.adapters import tensors
from warpstore.checker.adapters.kernels import ForeignKernel, cached_kernel, pack_word
from warpstore.checker.adapters.redundant_loads import without_idle_loads
from warpstore.checker.adapters.shuffles import with_warp_syncs
from warpstore.checker.adapters.triton_paths import with_current_paths
from warpstore.ptx import parser, printer, tree
from warpstore.runtime.device import Device
from warpstore.runtime.observer import Reach, Request, Span

WARP_SIZE = 32

_FLOATS: dict[str, Callable[[float], bytes]] = {
    "fp16": struct.Struct("<e").pack,
    "bf16": lambda value: bytes(ctypes.c_float(value))[2:],
    "fp32": lambda value: bytes(ctypes.c_float(value)),
    "fp64": struct.Struct("<d").pack,
}
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm\n.*?// end inline asm\n", re.DOTALL)
_LOCATION = re.compile(r"^\s*\.loc\s.*\n", re.MULTILINE)


class Argument(NamedTuple):
    """A run-time argument of a kernel, or a leaf of one that is a tuple."""

    name: str
    kind: str  # Triton's name for its type, such as "*fp16"
    value: Any

    @property
    def is_pointer(self) -> bool:
        return self.kind.startswith("*")

    @property
    def is_descriptor(self) -> bool:
        return self.kind.startswith("tensordesc")

    @property
    def tensor(self) -> Any:
        """The PyTorch tensor behind a pointer or a descriptor, or None."""
        value = self.value
        while hasattr(value, "base") and (hasattr(value, "data_ptr") or hasattr(value, "strides")):
            value = value.base  # of a descriptor, or of what `triton.reinterpret` returns
        return value if hasattr(value, "untyped_storage") else None

    def pack(self, translate: Callable[[int], int] = int) -> bytes:
        """Return a scalar's or a pointer's bytes. `translate` gives the device's own address."""
        if self.kind in _FLOATS:
            return _FLOATS[self.kind](self.value)
        if not self.is_pointer:
            return pack_word(operator.index(self.value))
        if self.value is None or isinstance(self.value, int):
            return pack_word(self.value or 0)
        if not hasattr(self.value, "data_ptr"):
            raise TypeError(f"{self.name} is a pointer, and was given {type(self.value).__name__}")
        return pack_word(translate(self.value.data_ptr()))


def arguments_of(compiled: Any, given: Sequence[object]) -> list[Argument]:
    """Flatten the tuples among a launch's arguments, and drop the constants."""
    signature = compiled.src.signature
    if len(given) != len(signature):
        raise TypeError(f"{compiled.name} takes {len(signature)} arguments, not {len(given)}")
    pairs = zip(signature.items(), given, strict=True)
    return [leaf for (name, kind), value in pairs for leaf in _leaves(str(name), kind, value)]


def request_for(
    device: Device,
    compiled: Any,
    grid: Sequence[int],
    stream: int,
    arguments: Sequence[Argument],
    values: Sequence[bytes],
    scratch: Sequence[Span],
) -> Request:
    """Describe a launch. Its parameters are `values`, and then the addresses of `scratch`."""
    metadata, function = compiled.metadata, getattr(compiled.src, "fn", None)
    kernel = cached_kernel(compiled, device, lambda: _build(device, compiled, function))
    blocks, threads = (grid[0] * metadata.num_ctas, *grid[1:]), [WARP_SIZE * metadata.num_warps]
    cooperative = metadata.launch_cooperative_grid
    values = [*values, *(pack_word(each.address) for each in scratch)]
    launch = kernel.configure(blocks, threads, values, metadata.shared, stream, cooperative)
    if metadata.num_ctas != 1:
        launch = launch._replace(cluster=(metadata.num_ctas, 1, 1))
    spans = [storage_of(each.name, each.tensor) for each in arguments if each.tensor is not None]
    spans += [each for each in scratch if each.nbytes]
    # Gluon lets its user address shared memory, and so does IR that came from a file.
    private_shared = function is not None and not function.is_gluon()
    reach = Reach(_views(arguments, values))
    return Request(kernel, launch, spans, private_shared=private_shared, reach=reach)


def storage_of(name: str, tensor: Any) -> Span:
    """Return a tensor's whole storage, since on a GPU a kernel can use its strides as it likes."""
    storage = tensor.untyped_storage()
    starts_it = storage.data_ptr() == tensor.data_ptr()
    return Span(storage.data_ptr(), storage.nbytes(), name if starts_it else f"{name}'s storage")


def _views(arguments: Sequence[Argument], values: Sequence[bytes]) -> dict[int, Span]:
    """Return each tensor's own bytes, by its position. A descriptor shifts those that follow it."""
    views = {}
    for position, each in enumerate(itertools.takewhile(lambda e: not e.is_descriptor, arguments)):
        if each.tensor is not None and values[position] == each.pack():
            addresses = tensors.extent(each.tensor)
            views[position] = Span(addresses.start, len(addresses), each.name)
    return views


def _build(device: Device, compiled: Any, function: Any) -> ForeignKernel:
    def adapted(item: tree.Item) -> tree.Item:
        if isinstance(item, tree.Function) and item.body:
            return with_warp_syncs(without_idle_loads(item))
        return item

    if "ptx" not in compiled.asm:
        raise ValueError("Triton has not kept its PTX; unset TRITON_STORE_BINARY_ONLY")
    # From Triton 3.8, LLVM counts each line of inline assembly as a further line of the source.
    ptx = _INLINE_ASSEMBLY.sub(lambda block: _LOCATION.sub("", block[0]), compiled.asm["ptx"])
    module = tree.Module(tuple(map(adapted, parser.parse(ptx).items)))
    if function is not None:
        module = with_current_paths(module, compiled.src)
    return ForeignKernel(device, compiled.name, printer.render(module), compiled.name)


def _leaves(name: str, kind: Any, value: Any) -> Iterator[Argument]:
    if isinstance(kind, tuple):
        for index, each in enumerate(zip(kind, value, strict=True)):
            yield from _leaves(f"{name}[{index}]", *each)
    elif kind != "constexpr":
        yield Argument(name, kind, value)
