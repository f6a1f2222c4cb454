"""What a list holds, and its upkeep between launches.

Kernels link nodes and strike keys out of the run. Settling merges both into a new run and empties
the pool. It is linear, so it waits until a share of the list has changed or the room is short.
"""

import contextlib
from collections.abc import Iterator

from warpstore.compiler.parameters import Parameter
from warpstore.errors import CapacityError, KernelError
from warpstore.primitives.columns import MOST_KEYS
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.buffer import Buffer, subarray
from warpstore.runtime.caller import Caller
from warpstore.runtime.container import Container, Lease
from warpstore.runtime.device import Device
from warpstore.runtime.error_record import Cause, Fault
from warpstore.runtime.queue import Queue
from warpstore.runtime.resource import Resource
from warpstore.skiplist.key_types import Kinds
from warpstore.skiplist.merge import NO_BATCH, Batch, Bounds, Merge
from warpstore.skiplist.node_pool import Counts, NodePool
from warpstore.skiplist.run import Run

# Linking a key costs some tens of times as much as moving one in a merge.
_KEYS_PER_CHANGE = 64
_FEWEST_CHANGES = 1024


class ListState(Resource):
    """Only `prepare`, `lend` and `alone` may be called outside `alone`."""

    def __init__(
        self, device: Device, kinds: Kinds, capacity: int, parent: Resource | None = None
    ) -> None:
        super().__init__(device, parent)
        self.kinds, self.capacity = kinds, capacity
        self.record = self.runtime.errors.new_record(self, "a skip list")
        with self.queue as queue:
            run = Run(queue, kinds, 0)
            run.index(queue)
            # One attribute, so that Ctrl-C finds the old pair or the new.
            self._parts = run, NodePool(queue, capacity + _slack(0))
        self._parts[1].allow(Counts(), capacity)
        self._known: Counts | None = Counts()
        self._tidy, self._torn = True, False

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts)

    def prepare(self, queue: Queue) -> None:
        """The stream's earlier launches come first anyway, so it waits for them."""
        if not self._tidy:
            self.runtime.refuse_if_forked()
            self.runtime.wait(self.launches(queue.stream))
            with self.lock:
                if not self.is_in_use:
                    self.raise_errors()
                    self.tidy()

    def lease(self, caller: Caller, *, changes: bool) -> Lease:
        """Return a ws::detail::Map."""
        if changes:
            self._known, self._tidy = None, False
        run, pool = self._parts
        view = pool.view() + run.view() + self.record.describe(caller)
        return Lease(view, (self,), (self.record,), changes)

    @contextlib.contextmanager
    def alone(self, queue: Queue | None = None) -> Iterator[None]:
        """With no kernel using the list. Other threads do not wait for the rest of `queue`."""
        self.runtime.refuse_if_forked()
        if queue is not None:
            queue.wait()
        with self.idle():
            yield

    def size(self) -> int:
        counts = self._counts()
        return self._parts[0].count - counts.struck + counts.linked - counts.marked

    def is_worth_merging(self, keys: int) -> bool:
        return keys > _slack(self._parts[0].count)

    def tidy(self, wanted: int = 0) -> None:
        """Give the next kernel the room that the capacity leaves, and at least `wanted`."""
        if self._tidy and not wanted:
            return
        counts, size, (run, pool) = self._counts(), self.size(), self._parts
        self._tidy = False
        self.capacity = _grown(self.capacity, size)
        room, free = self._room(self.capacity, size, wanted), pool.free_nodes(counts)
        if (
            not counts.taken - counts.linked <= room <= free  # spares would be room too
            or self.is_worth_merging(counts.taken + counts.struck)
            or _is_wasteful(free, room, run.count)
        ):
            try:
                self.compact(wanted=wanted)
            except CapacityError:
                # On a full device the list can still be read and saved.
                if wanted > free:
                    raise
        self._parts[1].allow(self._counts(), room)
        self._tidy = True

    def reserve(self, capacity: int) -> None:
        self.tidy(max(capacity - self.size(), 0))
        self.capacity = max(self.capacity, capacity)

    def compact(self, batch: Batch = NO_BATCH, queue: Queue | None = None, wanted: int = 0) -> None:
        """If it raises, the list is as it was."""
        with queue or self.queue as queue:
            run = Merge(queue, *self._parts, self._counts(), batch).into_run()
        room = self._room(_grown(self.capacity, run.count), run.count, wanted)
        with queue:
            pool = self._pool_for(queue, run.count, room, wanted)
        pool.allow(Counts(), room)
        self._known, self._tidy = None, False
        self._parts = run, pool
        self._known = Counts()

    def between(self, queue: Queue, bounds: Bounds, most: int) -> tuple[Buffer, Buffer | None]:
        counts = self._counts()
        bounds = bounds._replace(most_settled=most + counts.struck)
        with queue:
            keys, values = Merge(queue, *self._parts, counts, bounds=bounds).into_buffers()
        shape = (min(len(keys), most),)
        return subarray(keys, 0, shape), None if values is None else subarray(values, 0, shape)

    def recover(self) -> None:
        self._torn, self._known, self._tidy = True, None, False

    def explain(self, fault: Fault) -> Exception:
        if fault.cause is Cause.NAN_KEY:
            return KernelError(f"a kernel gave a skip list NaN for a key ({fault.where})")
        return CapacityError(
            f"a kernel found no room in a skip list with a capacity of {self.capacity:,} keys "
            f"({fault.where}); the list is valid, and reserve() makes room. Erased keys give "
            "theirs back only when no kernel is using the list"
        )

    def _pool_for(self, queue: Queue, keys: int, room: int, wanted: int) -> NodePool:
        old, size = self._parts[1], room + _slack(keys)
        if size <= old.size and not _is_wasteful(old.size, room, keys):
            return NodePool(queue, size, old)
        try:
            return NodePool(queue, size)
        except CapacityError:  # kernels get less room than the capacity, and the list lives on
            return NodePool(queue, size, old) if wanted <= old.size else NodePool(queue, wanted)

    def _counts(self) -> Counts:
        if self._known is None:
            queue, (run, pool) = self.queue, self._parts
            if self._torn:
                pool.mend(queue, run.count_struck(queue))
                self._torn = False
            self._known = pool.count(queue)
        return self._known

    def _room(self, capacity: int, size: int, wanted: int) -> int:
        return min(max(capacity - size, wanted), MOST_KEYS - size)


class ListArgument(Container):
    """The list as an argument of a batch kernel, which is known to change it or not."""

    def __init__(self, contents: ListState, *, changes: bool) -> None:
        self._contents, self._changes = contents, changes
        self._lock = contents.lock

    def __repr__(self) -> str:
        return f"a SkipList with {self._contents.kinds}"

    def _prepare(self, queue: Queue) -> None:
        self._contents.prepare(queue)

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease:
        return self._contents.lease(arguments.caller, changes=self._changes)


def _slack(keys: int) -> int:
    """The changes that may gather before the list is settled, and so the nodes kept for them."""
    return max(keys // _KEYS_PER_CHANGE, _FEWEST_CHANGES)


def _is_wasteful(nodes: int, room: int, keys: int) -> bool:
    return nodes - room > 4 * _slack(keys) + max(room, keys) // 8


def _grown(capacity: int, size: int) -> int:
    """A list that a batch has taken past its capacity keeps some room for kernels."""
    return capacity if size <= capacity else min(size + size // 8, MOST_KEYS)
