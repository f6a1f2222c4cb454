"""Launching the kernels in rows.cu, which turn a batch's rows into what the files hold."""

import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.backends.protocol import Memory
from warpstore.primitives.unique import Groups
from warpstore.runtime.buffer import Buffer, address
from warpstore.runtime.memory import as_numpy
from warpstore.runtime.queue import Queue
from warpstore.store.format import ENTRY, PAGE, Geometry
from warpstore.store.index import IndexArgument
from warpstore.store.inputs import SMALL_BYTES
from warpstore.store.manifest import Entries, Slots

PINNED_BYTES = 4 << 20  # for a small batch's rows, entries and old slots

_ENTRIES_AT = SMALL_BYTES + 2 * PAGE  # in that memory: after the rows, with their padding
_CASTAGNOLI = 0x82F63B78
_WORDS = {16: "u128", 4: "u32", 1: "u8"}
_SMALL_RUN = struct.Struct("<4Q6I")
_ENCODE_THREADS = 64  # of a block. Small ones spread the checksums over the multiprocessors


class SmallBatch(NamedTuple):
    """The arrays that the kernel `encode` takes, in its order."""

    keys: Buffer
    lasts: Buffer | None  # as in Groups. With None there is a row for each key
    order: Buffer | None
    rows: Buffer
    kept_keys: Buffer | None  # for a copy of the keys
    places: Buffer


class RowKernels:
    def __init__(self, queue: Queue, geometry: Geometry) -> None:
        self._geometry, self._nbytes = geometry, geometry.row_bytes
        self.crc_table = queue.upload(_crc_table())
        queue.synchronize()

    def empty(self, queue: Queue, shape: tuple[int, ...]) -> Buffer:
        """Return a Buffer for the rows of keys that have this shape."""
        return queue.empty(shape + self._geometry.shape, self._geometry.dtype)

    def pack(self, queue: Queue, groups: Groups, rows: Buffer) -> Buffer:
        """Return the last row of each group."""
        packed, size = self.empty(queue, groups.keys.shape), self._word_bytes(rows)
        self._run_by_word(queue, f"pack<{_WORDS[size]}>", size, groups, rows, packed)
        return packed

    def add(self, queue: Queue, groups: Groups, rows: Buffer, sums: Buffer, addend: str) -> None:
        """Add each group's rows to its row of `sums`."""
        dtype = self._geometry.dtype
        size = dtype.itemsize // (2 if dtype.kind == "c" else 1)
        self._run_by_word(queue, f"add<{addend}>", size, groups, rows, sums)

    def entries(self, queue: Queue, keys: Buffer, rows: Buffer) -> Buffer:
        """Return each key with the checksum of its row."""
        count, entries = len(keys), queue.empty(len(keys), ENTRY)
        given = keys, rows, count, self._nbytes, self.crc_table
        queue.run("store/rows.make_entries", count, *given, entries)
        return entries

    def places(self, queue: Queue, entries: Buffer, runs: Sequence[range]) -> Buffer:
        """Return the places of rows that fill these runs of slots in order."""
        firsts = itertools.accumulate(map(len, runs), initial=0)
        pairs = [(first, run.start) for first, run in zip(firsts, runs, strict=False)]
        count, places = len(entries), queue.empty(len(entries), np.uint64)
        starts = queue.upload(np.array(pairs, np.uint32))
        queue.run("store/rows.make_places", count, entries, count, starts, len(runs), places)
        return places

    def encode(
        self,
        queue: Queue,
        index: IndexArgument,
        batch: SmallBatch,
        first: int,
        run: range,
        memory: Memory,
    ) -> tuple[NDArray[np.uint8], Entries, Slots]:
        """Encode the keys from the `first` on, which go to one run of slots, and wait for that.

        Return the pages with their rows, their entries, and the slots that the index has for them.
        All three are views of `memory`, which is PINNED_BYTES of pinned memory.
        """
        size, count, base = self._word_bytes(batch.rows), len(run), memory.address
        slots_at = _ENTRIES_AT + count * ENTRY.itemsize
        key_blocks = -(-count // _ENCODE_THREADS)
        blocks = key_blocks - (-count * self._nbytes // (size * _ENCODE_THREADS))
        plan = _SMALL_RUN.pack(
            *(base + run.start * self._nbytes % PAGE, base + _ENTRIES_AT, base + slots_at),
            *(address(self.crc_table), first, count, run.start, self._nbytes, size),
            key_blocks * _ENCODE_THREADS,
        )
        launch = queue.prepare("store/rows.encode", blocks, _ENCODE_THREADS, internal=True)
        event = launch((index, *batch, plan), self)
        host = as_numpy(memory, np.uint8)
        entries = host[_ENTRIES_AT:slots_at].view(ENTRY)
        old_slots = host[slots_at : slots_at + 4 * count].view(np.uint32)
        queue.runtime.wait([event])
        return host, entries, old_slots

    def _word_bytes(self, rows: Buffer) -> int:
        alignment = address(rows) | self._nbytes
        return 1 if alignment % 4 else 4 if alignment % 16 else 16

    def _run_by_word(
        self, queue: Queue, name: str, size: int, groups: Groups, rows: Buffer, target: Buffer
    ) -> None:
        words, given = target.nbytes // size, (rows, groups.lasts, groups.order)
        queue.run(f"store/rows.{name}", words, *given, words, self._nbytes // size, target)


def _crc_table() -> np.ndarray:
    """Return the slicing-by-4 table of ws::detail::Checksum."""
    remainders, table = np.arange(256, dtype=np.uint32), []
    for _ in range(4):
        for _ in range(8):
            remainders = remainders >> 1 ^ (remainders & 1) * np.uint32(_CASTAGNOLI)
        table.append(remainders)
    return np.concatenate(table)
