"""Intercepts Numba's launches. Only the last step is replaced, so Numba still copies and raises."""

import contextlib
import functools
import threading
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

from warpstore.checker.adapters import gpu, numba_arguments, numba_ptx
from warpstore.checker.adapters.kernels import ForeignKernel, cached_kernel
from warpstore.checker.adapters.launches import divert
from warpstore.checker.adapters.patcher import Patch
from warpstore.compiler import numba_cuda
from warpstore.runtime.device import Device
from warpstore.runtime.observer import Reach, Request

_calling = threading.local()


def patches() -> list[Patch]:
    from numba import config

    if config.ENABLE_CUDASIM:
        raise ValueError("its simulator makes no PTX; unset NUMBA_ENABLE_CUDASIM")
    emulation: list[Patch] = []
    with contextlib.suppress(ModuleNotFoundError):  # Numba's own, older target
        numba_cuda.load()
    if numba_cuda.is_supported():
        from warpstore.checker.adapters import numba_driver

        emulation = numba_driver.patches()
    from numba.cuda import dispatcher

    return [
        Patch(dispatcher.CUDADispatcher, "call", _wrap_dispatcher),
        Patch(dispatcher._Kernel, "launch", _wrap_launch),  # noqa: SLF001
        *emulation,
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
        is_numbas = str(getattr(function, "__module__", "")).startswith("numba.")

        def last_step(*given: Any) -> None:
            natively = functools.partial(method.__globals__["launch"], *given)
            divert(name, lambda: _describe(name, kernel, dispatcher, *given), natively)

        replaced: dict[str, object] = {"launch": last_step}
        if _is_emulated():
            from warpstore.checker.adapters import numba_modules

            module = numba_modules.load(name, kernel, None if is_numbas else dispatcher)
            run = functools.partial(module.launch, kernel, dispatcher, not is_numbas)
            replaced = {"launch": run, "LaunchConfig": SimpleNamespace}
        elif is_numbas:
            return original()
        elif "launch" not in method.__code__.co_names:
            return divert(name, _unknown_version, original)
        # A copy of the method, with some of its globals replaced.
        scope = method.__globals__ | replaced
        patched = FunctionType(
            method.__code__, scope, None, method.__defaults__, method.__closure__
        )
        patched(kernel, *args, **options)

    return launch


def _is_emulated() -> bool:
    if not numba_cuda.is_supported():
        return False
    from warpstore.checker.adapters import numba_driver

    return numba_driver.is_chosen()


def _unknown_version() -> Request:
    raise ValueError("this Numba launches in an unknown way; numba-cuda 0.30 is supported")


def _describe(
    name: str, compiled: Any, dispatcher: Any, stream: Any, config: Any, _: object, *values: Any
) -> Request:
    from numba import cuda

    handle = int(stream.handle)
    device = gpu.device_for(cuda.get_current_device().id, handle)
    kernel = cached_kernel(compiled, device, lambda: _build(device, name, compiled, dispatcher))
    packed, shape = numba_arguments.packed(values), (config.grid, config.block)
    launch = kernel.configure(*shape, packed, config.shmem_size or 0, handle, compiled.cooperative)
    views = numba_arguments.views(compiled, dispatcher, values)
    return Request(kernel, launch, list(views.values()), reach=Reach(views))


def _build(device: Device, name: str, compiled: Any, dispatcher: Any) -> ForeignKernel:
    ptx, entry = numba_ptx.with_lines(compiled, dispatcher)
    library = int(compiled.library.get_cufunc().module.handle)
    find = functools.partial(gpu.library_variable, device, library)
    return ForeignKernel(device, name, ptx, entry, find=find)
