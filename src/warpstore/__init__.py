"""GPU kernels that index files larger than GPU memory, and run on a CPU too."""

import os as _os
import typing as _typing

from warpstore import lazy as _lazy
from warpstore.checker import adapters as _adapters  # noqa: F401  (it joins every check)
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

if _typing.TYPE_CHECKING:
    from warpstore import graph as graph
    from warpstore import interop as interop
    from warpstore.arrays.array import Array
    from warpstore.arrays.cache import Cache
    from warpstore.checker.session import check
    from warpstore.jit.kernel import jit
    from warpstore.log.log import Log
    from warpstore.runtime.buffer import Buffer
    from warpstore.runtime.device import Device, device
    from warpstore.runtime.kernel import Kernel
    from warpstore.runtime.views import include_dir
    from warpstore.skiplist.skiplist import Op, SkipList
    from warpstore.store.store import Store
else:
    # A first import of the package `jit` would put it in place of the function.
    __import__("warpstore.jit")
    del jit
    # A program loads only the parts that it uses.
    __getattr__, __dir__ = _lazy.names(
        __name__,
        {
            "Array": "arrays.array",
            "Buffer": "runtime.buffer",
            "Cache": "arrays.cache",
            "Device": "runtime.device",
            "Kernel": "runtime.kernel",
            "Log": "log.log",
            "Op": "skiplist.skiplist",
            "SkipList": "skiplist.skiplist",
            "Store": "store.store",
            "check": "checker.session",
            "device": "runtime.device",
            "include_dir": "runtime.views",
            "jit": "jit.kernel",
        },
        subpackages=("graph", "interop"),
    )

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

# This process was started under a race check, and may launch only another library's kernels.
if "WARPSTORE_CHECK" in _os.environ:
    from warpstore.checker.processes import discovery as _discovery

    _discovery.join_ancestors()
