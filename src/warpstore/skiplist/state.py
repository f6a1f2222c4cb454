"""A list's run and node pool, and their maintenance between launches.

Kernels link nodes, and set tombstones on the run's keys. A compaction merges both into a new run
and empties the pool. It takes linear time, so it waits until a share of the list has changed or
the room is short.

Reading the counts from the device costs a wait. Small batches avoid it: the host keeps upper
bounds on what they have changed, and reads the counts only when a bound calls for a compaction.

The host sees no replay of a CUDA graph. So while a graph that can change the list is alive, and
once more after it has gone, the cached counts are dropped before each use.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from warpstore.backends.protocol import Stream
from warpstore.errors import CapacityError, KernelError
from warpstore.primitives.columns import MOST_KEYS
from warpstore.runtime.buffer import Buffer, subarray
from warpstore.runtime.caller import Caller
from warpstore.runtime.container import Lease
from warpstore.runtime.device import Device
from warpstore.runtime.error_record import Cause, Fault
from warpstore.runtime.queue import Queue
from warpstore.runtime.resource import Resource
from warpstore.skiplist.key_types import Dtypes
from warpstore.skiplist.merge import NO_BATCH, Batch, Bounds, Merge
from warpstore.skiplist.node_pool import Counts, NodePool
from warpstore.skiplist.run import Run

# Linking a key costs some tens of times as much as moving one in a merge.
_KEYS_PER_CHANGE = 64
_FEWEST_CHANGES = 1024


class _Parts(NamedTuple):
    """One object, so that Ctrl-C leaves all the old parts or all the new."""

    run: Run
    pool: NodePool
    version: int
    read_only_view: bytes  # with no limit on the nodes, so that only a compaction changes it

    @classmethod
    def of(cls, run: Run, pool: NodePool, version: int) -> "_Parts":
        return cls(run, pool, version, pool.view(limit=0) + run.view())


class _UpperBounds(NamedTuple):
    nodes: int  # that have been taken
    changes: int  # those and the tombstones
    size: int


class ListState(Resource):
    """The state behind a SkipList. Its methods are grouped by when they may be called."""

    def __init__(
        self, device: Device, dtypes: Dtypes, capacity: int, parent: Resource | None = None
    ) -> None:
        """With a `parent`, users' kernels only read it, and the parent updates the graphs."""
        super().__init__(device, parent)
        self.dtypes, self.capacity, self._has_parent = dtypes, capacity, parent is not None
        self.record = self.runtime.errors.new_record(self, "a skip list")
        with self.queue as queue:
            run = Run(queue, dtypes, 0)
            run.build_layers(queue)
            self._parts = _Parts.of(run, NodePool(queue, capacity + _slack(0)), 0)
        self._parts.pool.set_room(Counts(), capacity)
        self._cached_counts: Counts | None = Counts()
        self._upper: _UpperBounds | None = _UpperBounds(0, 0, 0)
        self._is_maintained, self._needs_repair = True, False
        self._adding_stream: Stream | None = None  # where a batch may still be taking nodes
        self._has_writing_graph = False
        self.is_poisoned = False  # it may hold what a kernel made of a failed read

    @property
    def nbytes(self) -> int:
        return self._parts.run.nbytes + self._parts.pool.nbytes

    @property
    def view_version(self) -> int:
        """A number that changes whenever the view for kernels that only read does."""
        return self._parts.version

    # Before a launch, while others may be running

    @property
    def is_ready_to_read(self) -> bool:
        """False if a compaction may be due, which would make searches faster."""
        return self._is_maintained or not self._may_need_compaction()

    @property
    def is_ready_to_erase(self) -> bool:
        """Also False if the capacity may have to grow, which it must before the size falls."""
        upper = self._upper
        if upper and upper.size <= self.capacity:
            return self.is_ready_to_read
        return self._is_maintained

    def prepare(self, queue: Queue) -> None:
        """Give a user's kernel the room that the capacity leaves."""
        if self._has_parent:
            if not self.is_ready_to_read:
                self.maintain_if_idle(queue)
        elif not self._is_maintained or self._has_writing_graph:
            # Kernels that take nodes at the same time must agree on the pool's limit.
            if (stream := self._adding_stream) is not None:
                self.runtime.wait(self.launches(stream))
                with self.lock:
                    if not self.launches(self._adding_stream):
                        self._adding_stream = None
            self.maintain_if_idle(queue)

    def prepare_replays(self, queue: Queue) -> None:
        """After a batch, give the graphs that can insert the room that the capacity leaves."""
        if self._has_writing_graph and not queue.is_capturing:
            self.prepare(queue)

    def maintain_if_idle(self, queue: Queue) -> None:
        """Maintain the list, unless other streams are using it.

        It waits for the stream's earlier launches, which come first anyway, and for any replays.
        """
        self.runtime.refuse_if_forked()
        self.runtime.wait(self.launches(queue.stream))
        if waits_for_replays := self.may_be_replayed(queue):
            # During a capture there is no way to wait for replays.
            if self.is_in_use or not (everything := self.queue.record_all_streams()):
                return
            self.runtime.wait([everything])
        with self.lock:
            if not self.is_in_use and (waits_for_replays or not self.may_be_replayed(queue)):
                self.raise_errors()
                with self._keeping_graphs_in_step():
                    self.maintain()

    def lease(
        self, caller: Caller, *, changes: bool, batch: tuple[int, int] | None = None
    ) -> Lease:
        """Return a ws::detail::Map. The lock is held.

        `batch` is the most keys that the launch can add and erase, if that is known.
        """
        parts = self._parts
        view = parts.read_only_view
        if changes:
            view = parts.pool.view() + parts.run.view()
            if caller.parent:  # it is a graph
                self._has_writing_graph = True
            else:
                self._note_change(batch)
        view += self.record.describe(caller)
        note = self._poison if changes else None
        return Lease(
            view, (self,), (self.record,), changes, parts, may_change=True, note_lost_writes=note
        )

    def make_room_without_waiting(self, queue: Queue, count: int) -> bool:
        """Set nodes aside for a batch on `queue`, if the bounds allow. The lock is held."""
        upper, pool = self._upper, self._parts.pool
        if (
            upper is None
            or self._may_need_compaction()
            or upper.nodes + count > pool.size
            or upper.size + count > MOST_KEYS
            or self._has_writing_graph
            or self.is_captured
            or self.has_open_view
        ):
            return False
        elsewhere = self.runtime.in_flight.events(
            lambda work: work.stream != queue.stream and any(map(self._is_in, work.leases))
        )
        if not all(event.done() for event in elsewhere):
            return False
        self._is_maintained, self._adding_stream = False, queue.stream
        pool.limit = max(pool.limit, upper.nodes + count)
        return True

    # Inside `idle`

    @contextlib.contextmanager
    def idle(self, queue: Queue | None = None) -> Iterator[None]:
        """Take the lock, wait for the list's launches and replays, and raise their errors.

        It first waits for `queue` without the lock, so that other threads do not.
        """
        self.runtime.refuse_if_forked()
        if queue is not None:
            queue.wait()
        with super().idle(), self._keeping_graphs_in_step():
            yield

    def size(self) -> int:
        if self._has_writing_graph:  # so that the next replay has the room that this size leaves
            self.maintain()
        return self._size()

    def is_worth_merging(self, keys: int) -> bool:
        """Return whether so many changes cost more as nodes than in a merge. It needs no lock."""
        return keys > _slack(self._parts.run.count)

    def maintain(self, wanted: int = 0) -> None:
        """Compact if that is due, and set the room: what the capacity leaves, or else `wanted`."""
        if self._is_maintained and not wanted:
            return
        counts, size, (run, pool, *_) = self._counts(), self._size(), self._parts
        self._is_maintained, self._upper, self._adding_stream = False, None, None
        self.capacity = _grown(self.capacity, size)
        room, free = _room(self.capacity, size, wanted), pool.free_nodes(counts)
        if (
            not counts.taken - counts.linked <= room <= free  # freed nodes would be room too
            or self.is_worth_merging(counts.taken + counts.tombstones)
            or _is_wasteful(free, room, run.count)
        ):
            try:
                self.compact(wanted=wanted)
            except CapacityError:
                # On a full device the list can still be read and saved.
                if wanted > free:
                    raise
        counts, pool = self._counts(), self._parts.pool
        pool.set_room(counts, room)
        if counts.taken <= pool.limit:
            self._upper = _UpperBounds(counts.taken, counts.taken + counts.tombstones, size)
        self._is_maintained = True

    def reserve(self, capacity: int) -> None:
        """Raise the capacity, once the memory for it is there."""
        self.maintain(max(capacity - self._size(), 0))
        self.capacity = max(self.capacity, capacity)

    def compact(self, batch: Batch = NO_BATCH, queue: Queue | None = None, wanted: int = 0) -> None:
        """Merge the nodes and a batch into a new run. If it raises, the list is as it was."""
        old = self._parts
        with queue or self.queue as queue:
            run = Merge(queue, old.run, old.pool, self._counts(), batch).into_run()
        room = _room(_grown(self.capacity, run.count), run.count, wanted)
        with queue:
            pool = self._pool_for(queue, run.count, room, wanted)
        pool.set_room(Counts(), room)
        self._note_change()
        self._parts = _Parts.of(run, pool, old.version + 1)
        self._cached_counts = Counts()

    def between(self, queue: Queue, bounds: Bounds, most: int) -> tuple[Buffer, Buffer | None]:
        """Return the first `most` keys within the bounds, and their values."""
        counts, (run, pool, *_) = self._counts(), self._parts
        bounds = bounds._replace(most_from_run=most + counts.tombstones)
        with queue:
            keys, values = Merge(queue, run, pool, counts, bounds=bounds).into_buffers()
        shape = (min(len(keys), most),)
        return subarray(keys, 0, shape), None if values is None else subarray(values, 0, shape)

    # For the runtime

    def recover(self) -> None:
        self._needs_repair = True
        self._note_change()

    def explain(self, fault: Fault) -> Exception:
        if fault.cause is Cause.NAN_KEY:
            return KernelError(f"a kernel gave a skip list NaN for a key ({fault.where})")
        return CapacityError(
            f"a kernel found no room in a skip list with a capacity of {self.capacity:,} keys "
            f"({fault.where}); the list is valid, and reserve() makes room. Erased keys give "
            "theirs back only when a call from Python finds no kernel using the list"
        )

    def _poison(self) -> None:
        self.is_poisoned = True

    def _note_change(self, batch: tuple[int, int] | None = None) -> None:
        upper, self._upper = self._upper, None
        self._is_maintained, self._cached_counts = False, None
        if upper and batch:
            added, erased = batch
            # Past the limit a ticket gets no node, so the limit may not rise before a recount.
            if upper.nodes + added <= self._parts.pool.limit:
                changes = upper.changes + added + erased
                self._upper = _UpperBounds(upper.nodes + added, changes, upper.size + added)

    def _may_need_compaction(self) -> bool:
        upper = self._upper
        return upper is None or self.is_worth_merging(upper.changes)

    @contextlib.contextmanager
    def _keeping_graphs_in_step(self) -> Iterator[None]:
        """Allow for what replays have changed, and afterwards give the graphs the new view."""
        if self._has_writing_graph:
            self._note_change()
            self._has_writing_graph = bool(
                self.runtime.captures.using(lambda lease: lease.writes and self._is_in(lease))
            )
        try:
            yield
        finally:
            if not self._has_parent:
                try:
                    self.update_graphs()
                except KeyboardInterrupt:  # a replay with the old view would change a dead copy
                    self.update_graphs()
                    raise

    def _pool_for(self, queue: Queue, keys: int, room: int, wanted: int) -> NodePool:
        old, size = self._parts.pool, room + _slack(keys)
        if size <= old.size and not _is_wasteful(old.size, room, keys):
            return NodePool(queue, size, old)
        try:
            return NodePool(queue, size)
        except CapacityError:  # kernels get less room than the capacity, and the list lives on
            return NodePool(queue, size, old) if wanted <= old.size else NodePool(queue, wanted)

    def _size(self) -> int:
        counts = self._counts()
        return self._parts.run.count - counts.tombstones + counts.linked - counts.marked

    def _counts(self) -> Counts:
        if self._cached_counts is None:
            queue, (run, pool, *_) = self.queue, self._parts
            if self._needs_repair:
                pool.repair(queue, run.count_tombstones(queue))
                self._needs_repair = False
            self._cached_counts = pool.count(queue)
        return self._cached_counts


def _slack(keys: int) -> int:
    """Return how many changes may gather before a compaction, and so the nodes kept for them."""
    return max(keys // _KEYS_PER_CHANGE, _FEWEST_CHANGES)


def _room(capacity: int, size: int, wanted: int) -> int:
    return min(max(capacity - size, wanted), MOST_KEYS - size)


def _is_wasteful(nodes: int, room: int, keys: int) -> bool:
    return nodes - room > 4 * _slack(keys) + max(room, keys) // 8


def _grown(capacity: int, size: int) -> int:
    """Return the new capacity. A list that a batch has taken past it keeps room for kernels."""
    return capacity if size <= capacity else min(size + size // 8, MOST_KEYS)
