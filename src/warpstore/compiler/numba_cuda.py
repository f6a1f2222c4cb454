"""numba-cuda, made to work with today's NumPy and with no GPU."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np

from warpstore.extras import require
from warpstore.monkeypatch import swapped

# Numba calls the device runtime for these, and that library has no PTX.
GRID_SYNC = Path(__file__).with_name("grid_sync.cu")
GRID_CALLS = {"cudaCGGetIntrinsicHandle": "__ws_this_grid", "cudaCGSynchronize": "__ws_sync"}


@functools.cache
def load() -> ModuleType:
    """`numba.cuda`, ready to compile."""
    require("numba_cuda", "jit", "a Python kernel")
    cuda = importlib.import_module("numba.cuda")
    # As it is imported, this module overloads a function that NumPy 2.5 no longer has.
    lacking = "row_stack" not in vars(np)
    if lacking:
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        importlib.import_module("numba.cuda.np.arrayobj")
    finally:
        if lacking:
            del vars(np)["row_stack"]
    return cuda


@contextlib.contextmanager
def compiling_for(architecture: int) -> Iterator[None]:
    """Numba would ask the driver what to compile a device function for."""
    from numba.cuda import dispatcher
    from numba.cuda.core.compiler_lock import global_compiler_lock

    stand_in = SimpleNamespace(compute_capability=divmod(architecture, 10))
    with global_compiler_lock, swapped(dispatcher, "get_current_device", lambda: stand_in):
        yield
