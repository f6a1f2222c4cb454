"""Launching rows.cu."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from warpstore.primitives.unique import Groups
from warpstore.runtime.buffer import Buffer, address
from warpstore.runtime.queue import Queue
from warpstore.store.format import ENTRY, Geometry
from warpstore.store.index import Located

_CASTAGNOLI = 0x82F63B78
_WORDS = {16: "u128", 4: "u32", 1: "u8"}


class Rows:
    def __init__(self, queue: Queue, geometry: Geometry) -> None:
        self._geometry, self._nbytes = geometry, geometry.row_bytes
        self.table = queue.upload(_checksum_table())
        queue.synchronize()

    def empty(self, queue: Queue, shape: tuple[int, ...]) -> Buffer:
        return queue.empty(shape + self._geometry.shape, self._geometry.dtype)

    def last_of_each(self, queue: Queue, groups: Groups, rows: Buffer) -> Buffer:
        packed = self.empty(queue, groups.keys.shape)
        size = next(each for each in _WORDS if not (address(rows) | self._nbytes) % each)
        self._by_the_word(queue, f"pack<{_WORDS[size]}>", size, groups, rows, packed)
        return packed

    def add(self, queue: Queue, groups: Groups, rows: Buffer, sums: Buffer, addend: str) -> None:
        dtype = self._geometry.dtype
        size = dtype.itemsize // (2 if dtype.kind == "c" else 1)
        self._by_the_word(queue, f"add<{addend}>", size, groups, rows, sums)

    def entries(self, queue: Queue, keys: Buffer, rows: Buffer) -> Buffer:
        count, entries = len(keys), queue.empty(len(keys), ENTRY)
        queue.run(
            "store/rows.make_entries", count, keys, rows, count, self._nbytes, self.table, entries
        )
        return entries

    def places(self, queue: Queue, entries: Buffer, runs: Sequence[range]) -> Buffer:
        """Of rows that are dealt to these slots."""
        firsts = itertools.accumulate(map(len, runs), initial=0)
        pairs = [(first, run.start) for first, run in zip(firsts, runs, strict=False)]
        count, places = len(entries), queue.empty(len(entries), np.uint64)
        table = queue.upload(np.array(pairs, np.uint32))
        queue.run("store/rows.make_places", count, entries, count, table, len(runs), places)
        return places

    def find_damage(self, queue: Queue, keys: Buffer, rows: Buffer, located: Located) -> int | None:
        """The position of a row that does not match its checksum."""
        count, damaged = math.prod(keys.shape), queue.zeros(1, np.uint32)
        given = keys, rows, count, self._nbytes, self.table, located.found, located.sums
        queue.run("store/rows.verify", count, *given, damaged)
        return position - 1 if (position := int(queue.read(damaged)[0])) else None

    def _by_the_word(
        self, queue: Queue, name: str, size: int, groups: Groups, rows: Buffer, target: Buffer
    ) -> None:
        words, given = target.nbytes // size, (rows, groups.lasts, groups.order)
        queue.run(f"store/rows.{name}", words, *given, words, self._nbytes // size, target)


def _checksum_table() -> np.ndarray:
    """For ws::detail::Checksum."""
    remainders, table = np.arange(256, dtype=np.uint32), []
    for _ in range(4):
        for _ in range(8):
            remainders = remainders >> 1 ^ (remainders & 1) * np.uint32(_CASTAGNOLI)
        table.append(remainders)
    return np.concatenate(table)
