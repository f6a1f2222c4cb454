"""Intercepts Triton's launches, all of which end in a call of a `CudaLauncher`."""

import ctypes
import functools
import operator
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from warpstore.checker.adapters import gpu
from warpstore.checker.adapters.kernels import ForeignKernel, cached_kernel, escape_path, pack_word
from warpstore.checker.adapters.launches import divert
from warpstore.checker.adapters.patcher import Patch
from warpstore.checker.adapters.redundant_loads import without_idle_loads
from warpstore.checker.adapters.shuffles import with_warp_syncs
from warpstore.ptx import parser, printer, tree
from warpstore.runtime.device import Device
from warpstore.runtime.observer import Request, Span

_WARP_SIZE = 32
_SCRATCH_POINTERS = 2  # they follow a kernel's own parameters
_FLOATS: dict[str, Callable[[float], bytes]] = {
    "fp16": struct.Struct("<e").pack,
    "bf16": lambda value: bytes(ctypes.c_float(value))[2:],
    "fp32": lambda value: bytes(ctypes.c_float(value)),
    "fp64": struct.Struct("<d").pack,
}

# A launcher does not know its kernel.
_kernels = weakref.WeakKeyDictionary[object, weakref.ref[Any]]()
_benchmark = threading.local()


def patches() -> list[Patch]:
    from triton.backends.nvidia.driver import CudaLauncher
    from triton.compiler import CompiledKernel
    from triton.runtime import Autotuner

    return [
        Patch(CompiledKernel, "run", _wrap_run_property),
        Patch(CudaLauncher, "__call__", _wrap_launch),
        Patch(Autotuner, "_bench", _wrap_benchmark),
    ]


def _wrap_run_property(run: property) -> property:
    def launcher_of(kernel: object) -> object:
        launcher = run.__get__(kernel)
        _kernels[launcher] = weakref.ref(kernel)
        return launcher

    return property(launcher_of)


def _wrap_benchmark(bench: Callable[..., object]) -> Callable[..., object]:
    """Check only each autotuning candidate's warm-up launch, so that the same one wins."""

    def benchmark(*args: object, **options: object) -> object:
        _benchmark.launched = set()
        try:
            return bench(*args, **options)
        finally:
            _benchmark.launched = None

    return benchmark


def _wrap_launch(call: Callable[..., None]) -> Callable[..., None]:
    def launch(launcher: object, *given: Any, **named: Any) -> None:
        natively = functools.partial(call, launcher, *given, **named)
        if (launched := getattr(_benchmark, "launched", None)) is not None:
            if launcher in launched:
                return natively()
            launched.add(launcher)
        if 0 in given[:3]:  # an empty grid
            return natively()
        kernel = _kernels[launcher]() if launcher in _kernels else None
        name = kernel.name if kernel else gpu.kernel_name(*given[4:5])
        divert(name, lambda: _describe(kernel, given[:3], given[3], given[9:]), natively)

    return launch


def _describe(compiled: Any, grid: Sequence[int], stream: int, args: Sequence[object]) -> Request:
    from triton.runtime import driver

    if compiled is None:
        raise ValueError("its launcher was taken from it before the check began")
    metadata = compiled.metadata
    if metadata.num_ctas != 1:
        raise ValueError("clusters are not modelled")
    if metadata.tensordesc_meta or metadata.global_scratch_size or metadata.profile_scratch_size:
        raise ValueError("tensor descriptors and scratch memory are not modelled")
    device = gpu.device_for(driver.active.get_current_device(), stream)
    # Gluon lets its user address shared memory, and so does IR that came from a file.
    function = getattr(compiled.src, "fn", None)
    private_shared = function is not None and not function.is_gluon()
    kernel = cached_kernel(compiled, device, lambda: _build(device, compiled, function))
    values, spans = list[bytes](), list[Span]()
    for (name, kind), argument in zip(compiled.src.signature.items(), args, strict=True):
        for part, part_kind, value in _leaves(str(name), kind, argument):
            values.append(_pack(device, part_kind, value))
            spans += _storage(part, value)
    values += [pack_word(0)] * _SCRATCH_POINTERS
    block, cooperative = [_WARP_SIZE * metadata.num_warps], metadata.launch_cooperative_grid
    launch = kernel.configure(grid, block, values, metadata.shared, stream, cooperative)
    return Request(kernel, launch, spans, private_shared=private_shared)


def _build(device: Device, compiled: Any, function: Any) -> ForeignKernel:
    def adapted(item: tree.Item) -> tree.Item:
        if isinstance(item, tree.Function) and item.body:
            return with_warp_syncs(without_idle_loads(item))
        # Triton's cache is keyed by a kernel's text, so it may name another file with that text.
        if isinstance(item, tree.File) and item.index == 1 and function is not None:
            return replace(item, path=escape_path(function.fn.__code__.co_filename))
        return item

    module = tree.Module(tuple(map(adapted, parser.parse(compiled.asm["ptx"]).items)))
    return ForeignKernel(device, compiled.name, printer.render(module), compiled.name)


def _leaves(name: str, kind: Any, argument: Any) -> Iterator[tuple[str, str, Any]]:
    if isinstance(kind, tuple):
        for index, each in enumerate(zip(kind, argument, strict=True)):
            yield from _leaves(f"{name}[{index}]", *each)
    elif kind != "constexpr":
        yield name, kind, argument


def _pack(device: Device, kind: str, value: Any) -> bytes:
    if kind in _FLOATS:
        return _FLOATS[kind](value)
    if not kind.startswith("*"):
        return pack_word(operator.index(value))
    if value is None or isinstance(value, int):
        return pack_word(value or 0)
    return pack_word(gpu.device_pointer(device, value.data_ptr()))


def _storage(name: str, value: Any) -> list[Span]:
    """Return a tensor's whole storage, since a kernel can use its strides as it likes."""
    if not hasattr(value, "untyped_storage"):
        return []
    storage = value.untyped_storage()
    starts_it = storage.data_ptr() == value.data_ptr()
    return [Span(storage.data_ptr(), storage.nbytes(), name if starts_it else f"{name}'s storage")]
