"""Workarounds that let numba-cuda run with NumPy 2.5 and without a GPU."""

import contextlib
import functools
import importlib
import sys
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
    """Import and return `numba.cuda`, ready to compile."""
    require("numba_cuda", "jit", "a Python kernel")
    cuda = importlib.import_module("numba.cuda")
    # On import, numba.cuda.np.arrayobj overloads row_stack, which NumPy 2.5 removed.
    missing = "row_stack" not in vars(np)
    if missing:
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        importlib.import_module("numba.cuda.np.arrayobj")
    finally:
        if missing:
            del vars(np)["row_stack"]
    return cuda


def is_supported() -> bool:
    """Say whether the `numba.cuda` that was imported is of the series whose internals are known."""
    return getattr(sys.modules.get("numba_cuda"), "__version__", "").startswith("0.30.")


@contextlib.contextmanager
def without_source_parsing() -> Iterator[None]:
    """Stop Numba from parsing the source, which may be gone, edited or invalid on its own."""
    from numba.cuda import lowering
    from numba.cuda.core.compiler_lock import global_compiler_lock

    with (
        global_compiler_lock,
        swapped(lowering, "get_func_def_lineno", lambda each: each.__code__.co_firstlineno),
    ):
        yield


@contextlib.contextmanager
def compiling_for(architecture: int) -> Iterator[None]:
    """Make Numba compile device functions for `architecture`, without querying the driver."""
    from numba.cuda import dispatcher
    from numba.cuda.core.compiler_lock import global_compiler_lock

    fake_device = SimpleNamespace(compute_capability=divmod(architecture, 10))
    with global_compiler_lock, swapped(dispatcher, "get_current_device", lambda: fake_device):
        yield
