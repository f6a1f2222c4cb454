"""NumPy's view of a backend's memory."""

import ctypes
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from warpstore.backends.protocol import Memory

FIRST_ADDRESS = 1  # NumPy would take a buffer at zero for none, and allocate
# Any address is an offset in this, so viewing one takes no new ctypes object.
ADDRESS_SPACE = memoryview((ctypes.c_ubyte * sys.maxsize).from_address(FIRST_ADDRESS))
_READ_ONLY = ADDRESS_SPACE.toreadonly()


class _Holder(np.ndarray[Any, Any]):
    __slots__ = ("memory",)
    memory: Memory


def exposed(
    memory: Memory, shape: tuple[int, ...], dtype: np.dtype[Any], writable: bool
) -> np.ndarray[Any, Any]:
    """Return an array that keeps `memory` alive. It is of a subclass, and must not be empty."""
    space = ADDRESS_SPACE if writable else _READ_ONLY
    array = _Holder(shape, dtype, space, memory.address - FIRST_ADDRESS)
    array.memory = memory
    return array


def as_numpy(memory: Memory, dtype: DTypeLike, *, writable: bool = True) -> np.ndarray[Any, Any]:
    """Return a flat array that keeps `memory` alive. Only host memory may be read through it."""
    if memory.nbytes == 0:
        return np.empty(0, dtype)
    return exposed(memory, (memory.nbytes,), np.dtype("u1"), writable).view(dtype, np.ndarray)
