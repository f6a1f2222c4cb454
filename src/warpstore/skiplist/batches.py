"""Launches the batch calls of batches.cu."""

import math
import struct

import numpy as np

from warpstore.backends.protocol import Event
from warpstore.compiler.parameters import Parameter
from warpstore.errors import CapacityError
from warpstore.primitives.cast import Input, depend_on
from warpstore.primitives.columns import MOST_KEYS
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.caller import Caller
from warpstore.runtime.container import Container, Lease
from warpstore.runtime.queue import BLOCK_THREADS, Queue, blocks_for
from warpstore.skiplist.merge import Batch
from warpstore.skiplist.state import ListState

# Up to this many keys, each block reads the whole batch for duplicates, which saves a launch.
_MOST_IN_ONE_LAUNCH = 2048

Results = tuple[Buffer | None, ...]


def look_up(state: ListState, queue: Queue, kernel: str, keys: Input, results: Results) -> None:
    """Run `find` or `lower_bound`, which cast the keys as they read them."""
    if count := math.prod(keys.buffer.shape):
        launch = queue.prepare(kernel, blocks_for(count), BLOCK_THREADS)
        reader = _Reader(state)
        event = keys.read_with(
            queue, lambda cast: launch((reader, keys.buffer, count, cast, *results))
        )
        _publish(queue, results, event)


def erase(state: ListState, queue: Queue, keys: Buffer, erased: Buffer) -> None:
    if count := math.prod(keys.shape):
        eraser = _Eraser(state, (0, count))
        queue.publish(erased, _launch(queue, "erase", count, eraser, keys, count, erased))
        state.prepare_replays(queue)


def add(state: ListState, queue: Queue, batch: Batch) -> None:
    """Insert or assign a batch: as nodes if it is small, and else by a compaction."""
    if not batch.size:
        return
    if is_large := state.is_worth_merging(batch.size):
        depend_on(queue, batch.keys, batch.values)  # a merge would store a failed read's zeros
    else:
        with state.lock:
            if state.make_room_without_waiting(queue, batch.size):
                return _link(state, queue, batch)
    with state.idle(queue):
        if is_large and _merge(state, queue, batch):
            return state.maintain()
        state.maintain(batch.size)
        _link(state, queue, batch)
    state.prepare_replays(queue)


def apply(
    state: ListState, queue: Queue, ops: Buffer, keys: Buffer, values: Buffer | None, out: Results
) -> None:
    if not (count := math.prod(keys.shape)):
        return
    inserts = queue.zeros(1, np.uint64)
    queue.run("skiplist/batches.count_inserts", count, ops, count, inserts)
    room = int(queue.read(inserts)[0])
    with state.idle():
        state.maintain(room)
        event = _launch(queue, "apply", count, _Writer(state), keys, count, ops, values, *out)
    _publish(queue, out, event)
    state.prepare_replays(queue)


def _merge(state: ListState, queue: Queue, batch: Batch) -> bool:
    """Compact with the batch. Return False if there is no memory for that, as nodes may do."""
    try:
        state.compact(batch, queue)
    except CapacityError:
        if state.size() + batch.size > MOST_KEYS:
            raise
        return False
    return True


def _link(state: ListState, queue: Queue, batch: Batch) -> None:
    """Add a batch as nodes. The lock is held, and the room is there."""
    count, keys, values, replaces, added = batch
    writer = _Writer(state, (count, 0))
    if count <= _MOST_IN_ONE_LAUNCH:
        event = _launch(queue, "add_few", count, writer, keys, count, replaces, values, added)
    else:
        cells = queue.zeros(1 << (2 * count - 1).bit_length(), np.uint32)
        table = cells, struct.pack("<2IQ", len(cells) - 1, count, replaces)
        _launch(queue, "pick_winners", count, _Argument(state), keys, *table)
        event = _launch(queue, "add", count, writer, keys, *table, values, added)
    _publish(queue, (added,), event)


def _launch(queue: Queue, kernel: str, threads: int, *args: object) -> Event:
    return queue.prepare(f"skiplist/batches.{kernel}", blocks_for(threads), BLOCK_THREADS)(args)


def _publish(queue: Queue, results: Results, event: Event) -> None:
    for result in results:
        if result is not None:
            queue.publish(result, event)


class _Argument(Container):
    """The list as an argument of a batch kernel. This one only reads it, as it is."""

    _changes = False

    def __init__(self, state: ListState, batch: tuple[int, int] | None = None) -> None:
        """`batch` is the most keys that the kernel can add and erase, if that is known."""
        self._state, self._batch, self._lock = state, batch, state.lock

    def __repr__(self) -> str:
        return f"a SkipList with {self._state.dtypes}"

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease:
        return self._state.lease(arguments.caller, changes=self._changes, batch=self._batch)

    def _renew(self, parameter: Parameter, caller: Caller) -> Lease | None:
        state = self._state
        if state.record.only_caller is not caller or not self._is_ready():
            return None
        return state.lease(caller, changes=self._changes, batch=self._batch)

    def _prepare(self, queue: Queue) -> None:
        if not self._is_ready():
            self._state.maintain_if_idle(queue)

    def _is_ready(self) -> bool:
        return True


class _Reader(_Argument):
    def _is_ready(self) -> bool:
        return self._state.is_ready_to_read


class _Writer(_Argument):
    _changes = True


class _Eraser(_Writer):
    def _is_ready(self) -> bool:
        return self._state.is_ready_to_erase
