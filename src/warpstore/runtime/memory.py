"""NumPy's view of a backend's memory."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from warpstore.backends.protocol import Memory


class Exposed:
    """What NumPy needs to view memory, and keep it alive."""

    def __init__(
        self, memory: Memory, shape: tuple[int, ...], typestr: str, writable: bool
    ) -> None:
        self._memory = memory
        self.__array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": typestr,
            "data": (memory.address, not writable),
        }


def as_numpy(memory: Memory, dtype: DTypeLike, *, writable: bool = True) -> np.ndarray[Any, Any]:
    """Return a flat array that keeps `memory` alive. Only host memory may be read through it."""
    if memory.nbytes == 0:
        return np.empty(0, dtype)
    return np.asarray(Exposed(memory, (memory.nbytes,), "|u1", writable)).view(dtype)
