"""What the adapters ask of the driver."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from warpstore.backends.cuda.driver import Context, call
from warpstore.runtime.device import Device, device
from warpstore.runtime.queue import runtime_of


def device_for(ordinal: int, stream: int) -> Device:
    """ValueError if a checked launch could not take the place of one on this stream."""
    status, capturing = cu.cuStreamIsCapturing(stream)
    if capturing or status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
        raise ValueError("it is being captured into a CUDA graph")
    gpu = device(f"cuda:{ordinal}")
    if int(call(cu.cuCtxGetCurrent)) not in (0, int(_context(gpu).handle)):
        raise ValueError("it is not in the GPU's primary context")
    return gpu


def address_on(gpu: Device, address: int) -> int:
    """DeviceError for memory that the GPU cannot reach."""
    attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
    with _context(gpu):
        return address and int(call(cu.cuPointerGetAttribute, attribute, address))


def in_module(gpu: Device, module: int, name: str) -> range | None:
    """The addresses of a variable."""
    return _variable(gpu, cu.cuModuleGetGlobal, module, name)


def in_library(gpu: Device, library: int, name: str) -> range | None:
    managed = _variable(gpu, cu.cuLibraryGetManaged, library, name)
    return managed or _variable(gpu, cu.cuLibraryGetGlobal, library, name)


def name_of(function: object = None) -> str:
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
