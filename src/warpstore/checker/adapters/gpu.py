"""The CUDA driver queries that the adapters need."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from warpstore.backends.cuda.driver import Context, call
from warpstore.runtime.device import Device, device
from warpstore.runtime.queue import runtime_of


def device_for(ordinal: int, stream: int) -> Device:
    """Return the GPU. Raise ValueError if a launch on this stream cannot be checked."""
    status, capturing = cu.cuStreamIsCapturing(stream)
    if capturing or status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
        raise ValueError("it is being captured into a CUDA graph")
    gpu = device(f"cuda:{ordinal}")
    if int(call(cu.cuCtxGetCurrent)) not in (0, int(_context(gpu).handle)):
        raise ValueError("it is not in the GPU's primary context")
    return gpu


def device_pointer(gpu: Device, address: int) -> int:
    """Return the GPU's pointer to an address. Raise DeviceError if the GPU cannot reach it."""
    attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
    with _context(gpu):
        return address and int(call(cu.cuPointerGetAttribute, attribute, address))


def module_variable(gpu: Device, module: int, name: str) -> range | None:
    """Return the address range of a module's variable, or None if there is none."""
    return _variable(gpu, cu.cuModuleGetGlobal, module, name)


def library_variable(gpu: Device, library: int, name: str) -> range | None:
    managed = _variable(gpu, cu.cuLibraryGetManaged, library, name)
    return managed or _variable(gpu, cu.cuLibraryGetGlobal, library, name)


def kernel_name(function: object = None) -> str:
    name = cu.cuFuncGetName(function)[1] if isinstance(function, int) else None
    return name.decode() if name else "a kernel"


def _variable(gpu: Device, find: Callable[..., Any], handle: int, name: str) -> range | None:
    with _context(gpu):
        status, address, nbytes = find(handle, name.encode())
    return None if status else range(int(address), int(address) + nbytes)


def _context(gpu: Device) -> Context:
    backend: Any = runtime_of(gpu).backend
    context: Context = backend.context
    return context
