"""GPU kernels that index files larger than GPU memory, and run on a CPU too."""

from warpstore import graph as graph
from warpstore import interop as interop
from warpstore.arrays.array import Array
from warpstore.arrays.cache import Cache
from warpstore.checker.session import check
from warpstore.devices.buffer import Buffer
from warpstore.devices.device import Device, device
from warpstore.devices.kernel import Kernel
from warpstore.devices.views import include_dir
from warpstore.errors import (
    CapacityError,
    CompileError,
    CorruptionError,
    DeviceError,
    Error,
    FormatError,
    KernelError,
    RaceError,
    StorageError,
)
from warpstore.interop import foreign as _foreign  # noqa: F401
from warpstore.interop.jit.kernel import jit
from warpstore.log.log import Log
from warpstore.skiplist.skiplist import Op, SkipList
from warpstore.store.store import Store

__all__ = [
    "Array",
    "Buffer",
    "Cache",
    "CapacityError",
    "CompileError",
    "CorruptionError",
    "Device",
    "DeviceError",
    "Error",
    "FormatError",
    "Kernel",
    "KernelError",
    "Log",
    "Op",
    "RaceError",
    "SkipList",
    "StorageError",
    "Store",
    "check",
    "device",
    "include_dir",
    "jit",
]
