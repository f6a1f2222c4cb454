"""Intercepts Numba's launches. Only the last step is replaced, so Numba still copies and raises."""

import contextlib
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

from warpstore.checker.adapters import gpu, numba_ptx
from warpstore.checker.adapters.kernels import ForeignKernel, cached_kernel, pack_word
from warpstore.checker.adapters.launches import divert
from warpstore.checker.adapters.patcher import Patch
from warpstore.compiler import numba_cuda
from warpstore.runtime.device import Device
from warpstore.runtime.observer import Request, Span

_calling = threading.local()


def patches() -> list[Patch]:
    with contextlib.suppress(ModuleNotFoundError):  # Numba's own, older target
        numba_cuda.load()
    from numba.cuda import dispatcher

    return [
        Patch(dispatcher.CUDADispatcher, "call", _wrap_dispatcher),
        Patch(dispatcher._Kernel, "launch", _wrap_launch),  # noqa: SLF001
    ]


def _wrap_dispatcher(call: Callable[..., object]) -> Callable[..., object]:
    """Remember the dispatcher, since a kernel from Numba's disk cache lacks its function."""

    def wrapper(dispatcher: object, *args: object, **options: object) -> object:
        _calling.dispatcher = dispatcher
        try:
            return call(dispatcher, *args, **options)
        finally:
            _calling.dispatcher = None

    return wrapper


def _wrap_launch(method: FunctionType) -> Callable[..., None]:
    def launch(kernel: Any, *args: object, **options: object) -> None:
        dispatcher = getattr(_calling, "dispatcher", None)
        function = getattr(dispatcher or kernel, "py_func", None)
        name = getattr(function, "__name__", "a kernel")
        original: Callable[[], None] = functools.partial(method, kernel, *args, **options)
        if str(getattr(function, "__module__", "")).startswith("numba."):
            return original()
        if "launch" not in method.__code__.co_names:
            return divert(name, _unknown_version, original)

        def last_step(*given: Any) -> None:
            natively = functools.partial(method.__globals__["launch"], *given)
            divert(name, lambda: _describe(name, kernel, dispatcher, *given), natively)

        # A copy of the method, whose global `launch` is replaced.
        scope = method.__globals__ | {"launch": last_step}
        patched = FunctionType(
            method.__code__, scope, None, method.__defaults__, method.__closure__
        )
        patched(kernel, *args, **options)

    return launch


def _unknown_version() -> Request:
    raise ValueError("this Numba launches in an unknown way; numba-cuda 0.30 is supported")


def _describe(
    name: str, compiled: Any, dispatcher: Any, stream: Any, config: Any, _: object, *values: Any
) -> Request:
    from numba import cuda

    handle = int(stream.handle)
    device = gpu.device_for(cuda.get_current_device().id, handle)
    kernel = cached_kernel(compiled, device, lambda: _build(device, name, compiled, dispatcher))
    packed = [pack_word(each) if isinstance(each, int) else _scalar(each) for each in values]
    shape = config.grid, config.block
    launch = kernel.configure(*shape, packed, config.shmem_size or 0, handle, compiled.cooperative)
    # An extension can put anything in an argument's place. With no spans, all is checked.
    named = dispatcher and not compiled.extensions
    return Request(kernel, launch, _spans(dispatcher.py_func, compiled, values) if named else [])


def _build(device: Device, name: str, compiled: Any, dispatcher: Any) -> ForeignKernel:
    ptx, entry = numba_ptx.with_lines(compiled, dispatcher)
    library = int(compiled.library.get_cufunc().module.handle)
    find = functools.partial(gpu.library_variable, device, library)
    return ForeignKernel(device, name, ptx, entry, find=find)


def _scalar(value: Any) -> bytes:
    """Return the bytes of a NumPy or ctypes scalar."""
    return bytes(memoryview(value))


def _spans(function: Callable[..., object], compiled: Any, values: Sequence[Any]) -> list[Span]:
    names, remaining = inspect.signature(function).parameters, iter(values)
    pairs = zip(names, compiled.argument_types, strict=False)
    return [span for name, kind in pairs for span in _spans_of(name, kind, remaining)]


def _spans_of(name: str, kind: Any, values: Iterator[Any]) -> Iterator[Span]:
    """Consume one argument's flattened values, and yield the spans of its memory."""
    from numba.cuda import types

    if isinstance(kind, types.BaseTuple):
        for index, each in enumerate(kind):
            yield from _spans_of(f"{name}[{index}]", each, values)
    elif isinstance(kind, types.Array):
        _, _, size, itemsize, data, *axes = itertools.islice(values, 5 + 2 * kind.ndim)
        shape, strides = axes[: kind.ndim], axes[kind.ndim :]
        extents = [(length - 1) * step for length, step in zip(shape, strides, strict=True)]
        first = data + sum(each for each in extents if each < 0)
        yield Span(first, sum(map(abs, extents)) + itemsize if size else 0, name)
    elif isinstance(kind, types.Record):
        yield Span(next(values), kind.size, name)
    else:
        for _ in range(2 if isinstance(kind, types.Complex) else 1):
            next(values)
