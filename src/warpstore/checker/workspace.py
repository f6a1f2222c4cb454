"""The memory of one checked launch: shadow memory, the event log and the host mirror."""

import itertools
import weakref

import numpy as np
from numpy.typing import NDArray

from warpstore.backends.protocol import Backend, Memory
from warpstore.checker import layout, spare_memory
from warpstore.checker.analysis.plan import Plan
from warpstore.checker.budget import Budget
from warpstore.checker.layout import Note, Packing, Space
from warpstore.checker.shared_layout import SharedLayout, cold_bytes
from warpstore.runtime.memory import as_numpy
from warpstore.runtime.queue import Queue

_nonces = itertools.count(1)
_spare_mirrors = weakref.WeakKeyDictionary[Backend, list[tuple[Memory, np.void]]]()


class Workspace:
    """A kernel also writes its findings to the mirror, in host memory, which survives a trap."""

    def __init__(self, queue: Queue, budget: Budget) -> None:
        self._queue = queue
        self._budget, self._capacity = budget, budget.records
        cells = (budget.first_page + budget.pages) * layout.PAGE_CELLS
        self._heads_offset = layout.HEADER_BYTES + -(-8 * budget.table_words // 256) * 256
        self._log_offset = cells * layout.EXTRAS_BYTES
        zeroed = self._heads_offset + cells * layout.HEAD_BYTES
        unzeroed = self._log_offset + self._capacity * layout.RECORD.itemsize
        self._arena_offsets = zeroed, unzeroed + -unzeroed % 256
        zeroed += budget.arena.total_zeroed
        zeroed += -zeroed % 256
        nbytes = zeroed + self._arena_offsets[1] + budget.arena.total_scratch
        self._spare = _spare_mirrors.setdefault(queue.runtime.backend, [])
        try:
            self._host, self.mirror = self._spare.pop()
        except IndexError:
            self._host, self.mirror = _new_mirror(queue)
        self.mirror["notes"] = self.mirror["arrays"] = 0
        self._nonce = next(_nonces) % 2**32
        self._memory = spare_memory.take(queue, nbytes, zeroed)
        self._zeroed, self._unzeroed = self._memory.address, self._memory.address + zeroed

    def config(
        self,
        plan: Plan,
        allocations: list[range],
        packing: Packing,
        shared: SharedLayout,
        own_bytes: int,
    ) -> bytes:
        """Return the packed `Config`, which is the instrumented kernel's last parameter."""
        start, unzeroed = self._zeroed, self._unzeroed
        heads, granule = start + self._heads_offset, 1 << plan.granule_shifts[Space.GLOBAL]
        windows = [0] * 3 * layout.WINDOWS
        for index, (allocation, page) in enumerate(self._budget.windows):
            addresses = allocations[allocation]
            first = addresses.start // granule * granule
            nbytes = -((first - addresses.stop) // granule) * granule
            cells = heads + page * layout.PAGE_CELLS * layout.HEAD_BYTES
            windows[3 * index : 3 * index + 3] = first, nbytes, cells
        return layout.CONFIG.pack(
            *windows,
            self._budget.arena.pack(
                start + self._arena_offsets[0], unzeroed + self._arena_offsets[1]
            ),
            *packing.masks,
            *(start, self._host.address, unzeroed + self._log_offset),
            *(start + layout.HEADER_BYTES, heads, unzeroed),
            *(self._budget.table_words - 1, self._budget.first_page, self._budget.pages),
            *(self._capacity, self._budget.tracked_events),
            *(
                self._nonce,
                shared.cells,
                own_bytes,
                shared.coarse_cells,
                shared.state_bytes - layout.BLOCK_BYTES,
            ),
            *(*packing[:3], *plan.granule_shifts, plan.coarse.shift),
            cold_bytes(plan),
            *(bool(plan.exchanges), plan.keeps_sites, plan.releases),
        )

    @property
    def tracked_events(self) -> int:
        """How many records the log takes before it leaves out atomics, barriers and waits."""
        return self._budget.tracked_events

    def release(self) -> None:
        """Free it for reuse. The kernel must have finished, and its results been read."""
        spare_memory.keep(self._queue, self._memory)
        self._spare.append((self._host, self.mirror))

    def discard(self) -> None:
        """Let go of a workspace whose launch has failed. The queue may still be clearing it."""
        self._queue.hold_until_done(self._memory)

    def notes(self) -> set[Note]:
        return set(map(Note, self.mirror["notes"].nonzero()[0].tolist()))

    def certain_races(self, readable: bool) -> tuple[NDArray[np.void], NDArray[np.int64]]:
        """Return the races that the device proved, and their counts.

        The counts are in device memory, so each is 1 unless that is `readable`.
        """
        records, counts = self.mirror["pairs"].copy(), np.ones(layout.PAIRS, np.int64)
        if readable:
            self._queue.copy_out(counts, self._zeroed + layout.PAIR_COUNTS_OFFSET)
        complete = self._are_complete(records)
        return records[complete], np.maximum(counts[complete], 1)

    def log(self, readable: bool, finished: bool) -> tuple[NDArray[np.void], bool]:
        """Return the log's records, and whether it has every event that was to be logged."""
        records, appended = self.mirror["log"].copy(), np.zeros(1, np.int64)
        if readable:
            self._queue.copy_out(appended, self._zeroed)
            records = np.empty(min(int(appended[0]), self._capacity), layout.RECORD)
            self._queue.copy_out(records, self._unzeroed + self._log_offset)
        if finished and appended[0] <= self._capacity:
            return records, appended[0] < (self._budget.tracked_events or self._capacity)
        return records[: np.argmin(np.append(self._are_complete(records), False))], False

    def _are_complete(self, records: NDArray[np.void]) -> NDArray[np.bool_]:
        """Return which records have a valid checksum, and so were fully written by this launch."""
        words = records.view(np.uint64).reshape(-1, 6)
        sums = words[:, :4] @ np.array([1, 3, 5, 7], np.uint64) + records["kind"]
        return np.asarray(sums + np.uint64(self._nonce << 32) == records["checksum"])


def _new_mirror(queue: Queue) -> tuple[Memory, np.void]:
    """Allocate the host memory in which a kernel leaves its findings, and view it as a record."""
    host = queue.allocate_host(layout.MIRROR.itemsize)
    return host, as_numpy(host, "u1")[: layout.MIRROR.itemsize].view(layout.MIRROR)[0]
