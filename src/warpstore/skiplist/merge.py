"""Merges the run, the nodes and a batch into one sorted sequence. The kernels are in merge.cu."""

import struct
from typing import NamedTuple

import numpy as np

from warpstore.errors import CapacityError
from warpstore.primitives.columns import MOST_KEYS
from warpstore.primitives.radix_sort import sort
from warpstore.primitives.scan import Ranks
from warpstore.runtime.buffer import Buffer, address
from warpstore.runtime.queue import Queue
from warpstore.skiplist.node_pool import Counts, NodePool
from warpstore.skiplist.run import Run


class Batch(NamedTuple):
    """Keys to insert, or with `replaces` to assign."""

    size: int = 0
    keys: Buffer | None = None
    values: Buffer | None = None
    replaces: bool = False
    added: Buffer | None = None  # gets a flag for each key, unless it replaces


class Bounds(NamedTuple):
    """The ends of a range, as the bits of two keys. None leaves an end open."""

    low: int | None = None
    high: int | None = None
    most_from_run: int = MOST_KEYS  # it ends early after so many of the run's, erased or not

    def view(self) -> bytes:
        ends = self.low, self.high
        given = (end is not None for end in ends)
        return struct.pack("<2Q2IQ", *(end or 0 for end in ends), *given, self.most_from_run)


NO_BATCH, EVERYTHING = Batch(), Bounds()


class Merge:
    """A planned merge, which knows the `count` of its result. It changes nothing in the list."""

    def __init__(
        self,
        queue: Queue,
        run: Run,
        pool: NodePool,
        counts: Counts,
        batch: Batch = NO_BATCH,
        bounds: Bounds = EVERYTHING,
    ) -> None:
        self._queue, self._run = queue, run
        most = counts.linked - counts.marked + batch.size
        keys, origins = queue.empty(most, np.uint64), queue.empty(most, np.uint32)
        found = queue.zeros(3, np.uint64)
        sources = pool.view(), counts.taken, run.view(), bounds.view()
        threads, held = counts.taken + 1, (run, pool)
        queue.run(
            "skiplist/merge.collect_nodes", threads, *sources, keys, origins, found, holding=held
        )
        nodes, first, last = queue.read(found).tolist()
        given = batch.keys, batch.size, run.dtypes.key_view
        queue.run("skiplist/merge.collect_batch", batch.size, *given, nodes, keys, origins)
        self._incoming, self._from_run = nodes + batch.size, last - first
        keys, origins = sort(queue, keys, origins, self._incoming)

        parts = keys, origins, pool.nodes, batch.values
        views = (
            struct.pack("<4Q2I", *map(address, parts), self._incoming, batch.replaces),
            run.view(),
        )
        bits = queue.empty(self._incoming // 32 + 1, np.uint32)
        if batch.added is not None:
            queue.run("skiplist/merge.fill_true", batch.size, batch.added, batch.size)
        threads = self._incoming + 1
        queue.run(
            "skiplist/merge.mark_new", threads, *views, bits, batch.added, holding=(run, parts)
        )
        new_keys, tombstones = (
            Ranks(queue, bits, 0, self._incoming),
            Ranks(queue, run.tombstones, first, last),
        )
        self._views = (*views, new_keys.view, tombstones.view)
        self._held = run, parts, new_keys, tombstones
        self.count: int = self._from_run - tombstones.total + new_keys.total

    def into_run(self) -> Run:
        """Write the result as a new run."""
        if self.count > MOST_KEYS:
            raise CapacityError(f"a skip list holds at most {MOST_KEYS:,} keys")
        merged = Run(self._queue, self._run.dtypes, self.count)
        self._write(merged.keys_address, address(merged.values), merged, decodes=False)
        merged.build_layers(self._queue)
        return merged

    def into_buffers(self) -> tuple[Buffer, Buffer | None]:
        """Write the result as keys and values in the user's dtypes."""
        key, value = self._run.dtypes
        keys = self._queue.empty(self.count, key)
        values = None if value is None else self._queue.empty(self.count, value)
        self._write(address(keys), address(values), (keys, values), decodes=True)
        return keys, values

    def _write(self, keys: int, values: int, owner: object, *, decodes: bool) -> None:
        args = (*self._views, struct.pack("<3Q", keys, values, decodes))
        self._queue.run(
            "skiplist/merge.write_run", self._from_run, *args, holding=(self._held, owner)
        )
        self._queue.run(
            "skiplist/merge.write_incoming", self._incoming, *args, holding=(self._held, owner)
        )
