"""Calls into the CUDA driver, with its failures as warpstore's exceptions."""

import ctypes
import functools
import threading
import warnings
from typing import Any

from cuda.bindings import driver as cu

from warpstore.backends.cuda.raw import raw_driver
from warpstore.errors import CapacityError, CompileError, DeviceError, KernelError

OLDEST_DRIVER = 13000  # as the driver counts: 1000 * major + 10 * minor
OLDEST_ARCHITECTURE = 75  # the first that CUDA 13 compiles for
RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
OneInt = ctypes.c_int * 1  # passed by address

_KERNEL_FAILURES = (
    "ILLEGAL_ADDRESS",
    "ILLEGAL_INSTRUCTION",
    "MISALIGNED_ADDRESS",
    "INVALID_ADDRESS_SPACE",
    "INVALID_PC",
    "HARDWARE_STACK_ERROR",
    "ASSERT",
    "LAUNCH_FAILED",
    "LAUNCH_TIMEOUT",
)
_EXCEPTIONS: dict[str, type[Exception]] = {
    "OUT_OF_MEMORY": CapacityError,
    "INVALID_PTX": CompileError,
    "UNSUPPORTED_PTX_VERSION": CompileError,
    "LAUNCH_OUT_OF_RESOURCES": ValueError,
    "COOPERATIVE_LAUNCH_TOO_LARGE": ValueError,
    "INVALID_CLUSTER_SIZE": ValueError,
}


def call(function: Any, *arguments: object) -> Any:
    """Call the driver, raise if that fails, and return its one result if it has any."""
    status, *results = function(*arguments)
    if status:
        raise failure(status, function.__name__)
    return results[0] if results else None


def failure(status: Any, during: str) -> Exception:
    status = cu.CUresult(status)
    name = status.name.removeprefix("CUDA_ERROR_")
    text = (cu.cuGetErrorString(status)[1] or b"unknown error").decode()
    if name in _KERNEL_FAILURES:
        return KernelError(
            f"a kernel failed: {text}. CUDA cannot go on in this process; "
            "run with WARPSTORE_DEVICE=cpu to get the source line"
        )
    return _EXCEPTIONS.get(name, DeviceError)(f"{text} ({status.name} from {during})")


def count_gpus() -> int:
    """Return zero if there is no driver or GPU, and raise DeviceError if they are unusable."""
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError:
        return 0
    if status in (cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.CUresult.CUDA_ERROR_STUB_LIBRARY):
        return 0
    if status:
        raise DeviceError(f"the driver did not start ({status.name})")
    version = call(cu.cuDriverGetVersion)
    if version < OLDEST_DRIVER:
        raise DeviceError(f"the driver is for CUDA {version // 1000}; warpstore needs 13 (R580)")
    return int(call(cu.cuDeviceGetCount))


def driver_version() -> tuple[int, int]:
    """Return the newest CUDA release that the driver supports."""
    major, rest = divmod(call(cu.cuDriverGetVersion), 1000)
    return major, rest // 10


def gpu_name(ordinal: int) -> str:
    padded = call(cu.cuDeviceGetName, 256, call(cu.cuDeviceGet, ordinal))
    return str(padded.partition(b"\0")[0].decode())


def gpu_attribute(ordinal: int, name: str) -> int:
    which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(cu.cuDeviceGetAttribute, which, call(cu.cuDeviceGet, ordinal)))


def gpu_architecture(ordinal: int) -> int:
    major = gpu_attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR")
    return 10 * major + gpu_attribute(ordinal, "COMPUTE_CAPABILITY_MINOR")


@functools.cache
def usable() -> bool:
    try:
        return count_gpus() > 0
    except DeviceError as error:
        warnings.warn(f"using the CPU device, since {error}; see `warpstore doctor`", stacklevel=4)
        return False


class _SavedModes(threading.local):
    def __init__(self) -> None:
        self.stack: list[Any] = []


class Context:
    """A GPU's primary context, current inside `with` only, so that other libraries keep theirs.

    The block also runs in relaxed capture mode. In the default mode, a query, a wait or an
    allocation would invalidate any thread's capture of a CUDA graph.
    """

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle = int(call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, ordinal)))
        self.pointer = ctypes.c_void_p(self.handle)
        self.raw = raw_driver()
        self._saved = _SavedModes()

    def __enter__(self) -> None:
        if status := self.raw.push_context(self.pointer):
            raise failure(status, "cuCtxPushCurrent")
        self.raw.exchange_capture_mode(mode := OneInt(RELAXED_CAPTURE))
        self._saved.stack.append(mode)

    def __exit__(self, *exception: object) -> None:
        self.raw.exchange_capture_mode(self._saved.stack.pop())
        self.raw.pop_context(None)
