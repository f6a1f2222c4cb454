"""Dense numbering of 64-bit vertex ids from 0, in order of first appearance."""

import secrets

import numpy as np
from numpy.typing import NDArray

from warpstore.errors import CapacityError
from warpstore.graph.csr import MAX_VERTICES
from warpstore.native.decorators import jit

_FREE = np.uint32(2**32 - 1)


class Numbering:
    """An open-addressing table of vertex numbers, at most half full, keyed by `ids[number]`."""

    def __init__(self) -> None:
        self._count = 0
        self._ids = np.empty(0, np.uint64)
        self._slots = np.empty(0, np.uint32)
        # Random, so that no pattern of ids always collides. The numbers do not depend on it.
        self._multiplier = np.uint64(secrets.randbits(64) | 1)

    @property
    def ids(self) -> NDArray[np.uint64]:
        """The id of each number."""
        return self._ids[: self._count]

    def number(self, ids: NDArray[np.uint64]) -> NDArray[np.uint32]:
        """Return the number of each id, assigning new numbers to new ids."""
        if self._count + ids.size > len(self._ids):
            self._grow(self._count + ids.size)
        numbers = self._insert(ids.reshape(-1))
        if self._count > MAX_VERTICES:
            raise CapacityError(f"a graph has at most {MAX_VERTICES:,} vertices")
        return numbers.reshape(ids.shape)

    def _grow(self, needed: int) -> None:
        known = self.ids
        capacity = 1 << needed.bit_length()
        self._count = 0
        self._ids = np.empty(capacity, np.uint64)
        self._slots = np.full(2 * capacity, _FREE)
        self._insert(known)

    def _insert(self, ids: NDArray[np.uint64]) -> NDArray[np.uint32]:
        numbers = np.empty(len(ids), np.uint32)
        self._count = _insert(ids, self._multiplier, self._slots, self._ids, self._count, numbers)
        return numbers


@jit
def _insert(
    ids: NDArray[np.uint64],
    multiplier: np.uint64,
    slots: NDArray[np.uint32],
    known: NDArray[np.uint64],
    count: int,
    numbers: NDArray[np.uint32],
) -> int:
    mask = len(slots) - 1
    for i in range(len(ids)):
        mixed = ids[i] * multiplier
        mixed = (mixed ^ (mixed >> np.uint64(32))) * multiplier
        slot = int(np.int64(mixed >> np.uint64(30))) & mask
        while slots[slot] != _FREE and known[slots[slot]] != ids[i]:
            slot = (slot + 1) & mask
        if slots[slot] == _FREE:
            slots[slot] = count
            known[count] = ids[i]
            count += 1
        numbers[i] = slots[slot]
    return count
