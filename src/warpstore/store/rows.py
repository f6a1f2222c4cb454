"""Launching rows.cu."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from warpstore.devices.buffer import Buffer
from warpstore.skiplist.work import address
from warpstore.store.format import ENTRY, Geometry
from warpstore.store.grouping import Groups
from warpstore.store.index import Located
from warpstore.store.work import Work

_CASTAGNOLI = 0x82F63B78
_WORDS = {16: "u128", 4: "u32", 1: "u8"}


class Rows:
    def __init__(self, work: Work, geometry: Geometry) -> None:
        self._geometry, self._nbytes = geometry, geometry.row_bytes
        self.table = work.upload(_checksum_table())
        work.finish()

    def empty(self, work: Work, shape: tuple[int, ...]) -> Buffer:
        return work.empty(shape + self._geometry.shape, self._geometry.dtype)

    def last_of_each(self, work: Work, groups: Groups, rows: Buffer) -> Buffer:
        packed = self.empty(work, groups.keys.shape)
        size = next(each for each in _WORDS if not (address(rows) | self._nbytes) % each)
        self._by_the_word(work, f"pack<{_WORDS[size]}>", size, groups, rows, packed)
        return packed

    def add(self, work: Work, groups: Groups, rows: Buffer, sums: Buffer, addend: str) -> None:
        dtype = self._geometry.dtype
        size = dtype.itemsize // (2 if dtype.kind == "c" else 1)
        self._by_the_word(work, f"add<{addend}>", size, groups, rows, sums)

    def entries(self, work: Work, keys: Buffer, rows: Buffer) -> Buffer:
        count, entries = len(keys), work.empty(len(keys), ENTRY)
        work.run("rows.make_entries", count, keys, rows, count, self._nbytes, self.table, entries)
        return entries

    def places(self, work: Work, entries: Buffer, runs: Sequence[range]) -> Buffer:
        """Of rows that are dealt to these slots."""
        firsts = itertools.accumulate(map(len, runs), initial=0)
        pairs = [(first, run.start) for first, run in zip(firsts, runs, strict=False)]
        count, places = len(entries), work.empty(len(entries), np.uint64)
        table = work.upload(np.array(pairs, np.uint32))
        work.run("rows.make_places", count, entries, count, table, len(runs), places)
        return places

    def find_damage(self, work: Work, keys: Buffer, rows: Buffer, located: Located) -> int | None:
        """The position of a row that does not match its checksum."""
        count, damaged = math.prod(keys.shape), work.zeros(1, np.uint32)
        given = keys, rows, count, self._nbytes, self.table, located.found, located.sums
        work.run("rows.verify", count, *given, damaged)
        return position - 1 if (position := int(work.read(damaged)[0])) else None

    def _by_the_word(
        self, work: Work, name: str, size: int, groups: Groups, rows: Buffer, target: Buffer
    ) -> None:
        words, given = target.nbytes // size, (rows, groups.lasts, groups.order)
        work.run(f"rows.{name}", words, *given, words, self._nbytes // size, target)


def _checksum_table() -> np.ndarray:
    """For ws::detail::Checksum."""
    remainders, table = np.arange(256, dtype=np.uint32), []
    for _ in range(4):
        for _ in range(8):
            remainders = remainders >> 1 ^ (remainders & 1) * np.uint32(_CASTAGNOLI)
        table.append(remainders)
    return np.concatenate(table)
