"""Intercepts CuPy's launches of a `RawKernel`, which `RawModule.get_function` also returns."""

# ruff: noqa: SLF001  (sys._getframe is the cheap way to see who is calling)

import functools
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from warpstore.checker import routing
from warpstore.checker.adapters import cupy_ptx, gpu
from warpstore.checker.adapters.kernels import ForeignKernel, cached_kernel, pack_word
from warpstore.checker.adapters.launches import divert
from warpstore.checker.adapters.numba_arguments import extent
from warpstore.checker.adapters.patcher import Patch
from warpstore.ptx.names import readable
from warpstore.runtime.device import Device
from warpstore.runtime.observer import Reach, Request, Span
from warpstore.runtime.queue import runtime_of


def patches() -> list[Patch]:
    import cupy

    return [
        Patch(cupy.RawKernel, "__call__", _wrap_launch),
        Patch(cupy.ElementwiseKernel, "__call__", _wrap_elementwise),
    ]


def _wrap_elementwise(call: Callable[..., object]) -> Callable[..., object]:
    """Report kernels with a raw argument as gaps. Without one, threads share no element."""

    def launch(kernel: Any, /, *args: Any, **options: Any) -> object:
        # CuPy's compiled code calls kernels of its own, and leaves no frame.
        is_builtin = kernel.name.startswith("cupy") or _is_cupy_module(sys._getframe(1).f_globals)
        if not is_builtin and any(each.raw for each in (*kernel.in_params, *kernel.out_params)):
            routing.report_unchecked(
                kernel.name, ValueError("it is an ElementwiseKernel with a raw argument")
            )
        return call(kernel, *args, **options)

    return launch


def _is_cupy_module(namespace: Mapping[str, object]) -> bool:
    return str(namespace.get("__name__")).startswith(("cupy.", "cupyx."))


def _wrap_launch(call: Callable[..., None]) -> Callable[..., None]:
    def launch(kernel: Any, /, *args: Any, **options: Any) -> None:
        natively = functools.partial(call, kernel, *args, **options)
        if _is_cupy_module(sys._getframe(1).f_globals):
            return natively()
        function = kernel.kernel  # first, so that CuPy raises its own compile errors
        name = readable(kernel.name)
        divert(name, lambda: _describe(name, kernel, function, *args, **options), natively)

    return launch


def _describe(
    name: str,
    raw: Any,
    function: Any,
    /,
    grid: tuple[int, ...],
    block: tuple[int, ...],
    args: Sequence[object],
    shared_mem: int = 0,
    stream: Any = None,
) -> Request:
    import cupy

    if not isinstance(grid, tuple) or not isinstance(block, tuple):
        raise TypeError("its grid and block are not tuples")
    handle = (stream or cupy.cuda.get_current_stream()).ptr
    device = gpu.device_for(cupy.cuda.runtime.getDevice(), handle)
    # CuPy keeps a module for as long as it is loaded itself, and takes no weak references.
    module = function.module
    kernel = cached_kernel(cupy, (module, raw.name), lambda: _build(device, name, raw, module.ptr))
    values = [_pack(each) for each in args][: len(kernel.compiled.parameters)]
    shape = ([max(each, 1) for each in extent] for extent in (grid, block))
    cooperative = raw.enable_cooperative_groups
    launch = kernel.configure(next(shape), next(shape), values, shared_mem, handle, cooperative)
    arrays = enumerate(args[: len(values)])
    views = {n: view for n, each in arrays if (view := _base_array(f"argument {n + 1}", each))}
    spans = (views.get(n) or _allocation(f"argument {n + 1}", each) for n, each in enumerate(args))
    return Request(kernel, launch, [each for each in spans if each], reach=Reach(views))


def _build(device: Device, name: str, raw: Any, module: int) -> ForeignKernel:
    ptx, source = cupy_ptx.with_lines(raw, runtime_of(device).backend.architecture)
    find = functools.partial(gpu.module_variable, device, module)
    return ForeignKernel(device, name, ptx, raw.name, find=find, source=source)


def _pack(value: Any) -> bytes:
    import cupy
    from cupy.cuda import MemoryPointer, texture

    if value is None:
        return pack_word(0)
    if isinstance(value, cupy.ndarray):  # a `CArray`, which begins with its pointer
        fields = value.data.ptr, value.size, *value.shape, *value.strides
        return struct.pack(f"<Q{len(fields) - 1}q", *fields)
    if isinstance(value, MemoryPointer | texture.TextureObject | texture.SurfaceObject):
        return pack_word(value.ptr)
    if isinstance(value, int | float | complex | np.generic | np.ndarray):
        array = np.asarray(value)
        if array.size == 1 and not array.dtype.hasobject:
            return array.tobytes()
    raise TypeError(f"it was given a value of type {type(value).__name__}")


def _base_array(name: str, value: Any) -> Span | None:
    """Return the array that owns an argument's memory. The pool rounds its allocation up."""
    import cupy

    if not isinstance(value, cupy.ndarray):
        return None
    base = value.base if isinstance(value.base, cupy.ndarray) else value
    addresses = extent(base.data.ptr, base.shape, base.strides, base.itemsize)
    if base.data.ptr != base.data.mem.ptr or value.data.ptr not in addresses:
        return None
    return Span(addresses.start, len(addresses), name if base is value else f"{name}'s base")


def _allocation(name: str, value: Any) -> Span | None:
    """Return an argument's whole allocation, since a kernel gets only the start of a view."""
    import cupy

    if isinstance(value, np.ndarray):  # a container's view begins with the address that names it
        return Span(int.from_bytes(value.tobytes()[:8], "little"), 0, name)
    pointer = value.data if isinstance(value, cupy.ndarray) else value
    if not isinstance(pointer, cupy.cuda.MemoryPointer):
        return None
    first, nbytes = pointer.mem.ptr, pointer.mem.size
    return Span(first, nbytes, name if first == pointer.ptr else f"{name}'s allocation")
