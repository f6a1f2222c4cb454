"""Launching merging.cu: the run, the nodes and a batch as one sorted sequence."""

import struct
from typing import NamedTuple

import numpy as np

from warpstore.devices.buffer import Buffer
from warpstore.errors import CapacityError
from warpstore.skiplist.kinds import MOST_KEYS, number_type
from warpstore.skiplist.pool import Counts, Pool
from warpstore.skiplist.run import Run
from warpstore.skiplist.sorting import Ranks, sort
from warpstore.skiplist.work import Work, address


class Batch(NamedTuple):
    size: int = 0
    keys: Buffer | None = None
    values: Buffer | None = None
    replaces: bool = False
    added: Buffer | None = None  # gets a flag for each key, unless it replaces


class Bounds(NamedTuple):
    """The bits of two keys. None leaves an end open."""

    low: int | None = None
    high: int | None = None
    most_settled: int = MOST_KEYS  # the range ends early after so many of the run's, struck or not

    def view(self) -> bytes:
        ends = self.low, self.high
        given = (end is not None for end in ends)
        return struct.pack("<2Q2IQ", *(end or 0 for end in ends), *given, self.most_settled)


NO_BATCH, EVERYTHING = Batch(), Bounds()


class Merge:
    """It learns its `count` when it is made, and changes nothing in the list."""

    def __init__(
        self,
        work: Work,
        run: Run,
        pool: Pool,
        counts: Counts,
        batch: Batch = NO_BATCH,
        bounds: Bounds = EVERYTHING,
    ) -> None:
        self._work, self._run = work, run
        most = counts.linked - counts.marked + batch.size
        keys, origins = work.empty(most, np.uint64), work.empty(most, np.uint32)
        found = work.zeros(3, np.uint64)
        sources = pool.view(), counts.taken, run.view(), bounds.view()
        threads, held = counts.taken + 1, (run, pool)
        work.run("merging.take_nodes", threads, *sources, keys, origins, found, holding=held)
        nodes, first, last = work.read(found).tolist()
        given = batch.keys, batch.size, number_type(run.kinds.key)
        work.run("merging.take_batch", batch.size, *given, nodes, keys, origins)
        self._comers, self._settled = nodes + batch.size, last - first
        keys, origins = sort(work, keys, origins, self._comers)

        parts = keys, origins, pool.nodes, batch.values
        views = struct.pack("<4Q2I", *map(address, parts), self._comers, batch.replaces), run.view()
        bits = work.empty(self._comers // 32 + 1, np.uint32)
        if batch.added is not None:
            work.run("merging.fill_true", batch.size, batch.added, batch.size)
        threads = self._comers + 1
        work.run("merging.find_fresh", threads, *views, bits, batch.added, holding=(run, parts))
        fresh, struck = Ranks(work, bits, 0, self._comers), Ranks(work, run.tiers, first, last)
        self._views = (*views, fresh.view, struck.view)
        self._held = run, parts, fresh, struck
        self.count: int = self._settled - struck.total + fresh.total

    def into_run(self) -> Run:
        if self.count > MOST_KEYS:
            raise CapacityError(f"a skip list holds at most {MOST_KEYS:,} keys")
        merged = Run(self._work, self._run.kinds, self.count)
        self._place(merged.keys_address, address(merged.values), merged, decodes=False)
        merged.index(self._work)
        return merged

    def into_buffers(self) -> tuple[Buffer, Buffer | None]:
        key, value = self._run.kinds
        keys = self._work.empty(self.count, key)
        values = None if value is None else self._work.empty(self.count, value)
        self._place(address(keys), address(values), (keys, values), decodes=True)
        return keys, values

    def _place(self, keys: int, values: int, owner: object, *, decodes: bool) -> None:
        args = (*self._views, struct.pack("<3Q", keys, values, decodes))
        self._work.run("merging.place_run", self._settled, *args, holding=(self._held, owner))
        self._work.run("merging.place_comers", self._comers, *args, holding=(self._held, owner))
