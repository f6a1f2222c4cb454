"""The context of one run of a job: its device, random numbers, folder and counters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

import warpstore as ws
from warpstore.runtime.kernel import own_kernel

if TYPE_CHECKING:
    from stress.soak.shared_containers import Shared

T = TypeVar("T")
Words = NDArray[np.uint32]
Keys = NDArray[np.uint64]

BLOCK_THREADS = 64

_SOURCE = Path(__file__).with_name("kernels.cu")


@dataclass(frozen=True)
class JobContext:
    device: ws.Device
    size: int  # about how many rows, keys or threads a call takes
    worker: int
    random: np.random.Generator
    folder: Path  # empty, and private to this run
    shared: Shared
    done: Counter[str]

    def choose(self, options: Sequence[T]) -> T:
        return options[int(self.random.integers(len(options)))]

    def count(self) -> int:
        return int(self.random.integers(1, self.size, endpoint=True))

    def words(self, *shape: int) -> Words:
        return self.random.integers(0, 2**32, shape, np.uint32)

    def anywhere(self, array: NDArray[Any]) -> Any:
        """Return the array on the host or on the device, at random."""
        return self.device.asarray(array) if self.choose([False, True]) else array

    def launch(self, name: str, count: int, *arguments: object) -> None:
        """Launch a kernel of kernels.cu with at least `count` threads."""
        given = [self.device.asarray(a) if isinstance(a, np.ndarray) else a for a in arguments]
        kernel = own_kernel(self.device, _SOURCE, name)
        kernel.launch(-(-count // BLOCK_THREADS), BLOCK_THREADS, count, *given)
        self.done["launches of C++ kernels"] += 1


def last_of_each(keys: NDArray[Any]) -> NDArray[np.intp]:
    """Return the index of each distinct key's last occurrence, which wins in a batch write."""
    return len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]
