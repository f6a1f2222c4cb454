"""Reads from Python. Each sees one committed state, under its own thread's open batch.

A read returns only once its rows have been verified, unless it is being captured into a graph.
"""

import math
from typing import Any

from warpstore.arrays.array import handle_of
from warpstore.backends.protocol import Event
from warpstore.compiler.parameters import Parameter
from warpstore.runtime.arguments import Address, Arguments
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.caller import Caller
from warpstore.runtime.container import Container, Lease
from warpstore.runtime.queue import Queue
from warpstore.store import index
from warpstore.store.index import Pending
from warpstore.store.state import StoreState
from warpstore.store.status import Status
from warpstore.store.transaction import Transactions
from warpstore.store.version import LastRead, Version
from warpstore.store.write_batch import WriteBatch

# So many keys are read by one kernel. It loads whole pages, where a gather can fetch single rows.
MOST_FUSED = 1024

_BLOCK_WARPS = 4
_WARPS_TO_FILL_A_GPU = 4096


class _ReadArgument(Container):
    """The store as the argument of a kernel that only reads."""

    def __init__(self, state: StoreState) -> None:
        self._state, self._lock = state, state.lock

    def __repr__(self) -> str:
        return f"Store({self._state.path!r})"

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease:
        lease = self._state.lease(arguments, writes=False)
        if not arguments.is_captured:
            version = self._state.version()
            version.last_read = LastRead(arguments.caller, version.file.array, lease)
        return lease

    def _renew(self, parameter: Parameter, caller: Caller) -> Lease | None:
        version = self._state.version()
        if (last := version.last_read) is None or last.caller is not caller:
            return None
        for record in last.lease.records:
            if record.only_caller is not caller:
                return None
        file = version.file
        is_ready = file.array is last.array and file.cache.readmit(handle_of(last.array), False)
        return last.lease if is_ready else None


class Reader:
    def __init__(self, state: StoreState, transactions: Transactions) -> None:
        self._state, self._transactions = state, transactions
        self._argument = _ReadArgument(state)

    def current(self) -> Version | WriteBatch:
        """Return what has the size and the tag that the caller should see."""
        with self._transactions.own_batch() as batch, self._state.lock:
            self._state.raise_errors()
            version = self._state.version()
            return batch or version

    def get(self, queue: Queue, keys: Buffer, rows: Buffer, found: Buffer, handle: object) -> None:
        """Fill `rows` and `found`. A graph that captures this keeps the user's `handle` alive."""
        state = self._state
        if queue.is_capturing:
            event = self._launch_fused(queue, keys, rows, found, None, handle)
            queue.publish(rows, event)
            queue.publish(found, event)
        elif state.scope is None:
            self._get(queue, keys, None, rows, found)
        else:
            with self._transactions.own_batch() as batch:
                self._get(queue, keys, batch.pending if batch else None, rows, found)

    def range(self, queue: Queue, lo: Any, hi: Any, limit: int | None) -> tuple[Buffer, Buffer]:
        state = self._state
        queue.synchronize()  # so that other threads do not wait for the rest of the stream
        state.wait_for_views()  # before the write lock, as a write does
        with Status(queue) as status:
            with self._transactions.own_batch() as batch, state.exclusive():
                version, pending = state.version(), batch.pending if batch else None
                keys = index.keys_between(queue, version.index, pending, lo, hi, limit)
                rows, found = version.kernels.empty(queue, keys.shape), queue.empty(len(keys), bool)
                version.read(queue, keys, pending, rows, found, status)
            queue.wait()
            version.raise_errors()
            version.check_read(queue, keys, status)
        return keys, rows

    def _get(
        self, queue: Queue, keys: Buffer, pending: Pending | None, rows: Buffer, found: Buffer
    ) -> None:
        state = self._state
        with Status(queue) as status:
            with state.lock:
                version = state.version()
                if math.prod(keys.shape) > MOST_FUSED or (pending and pending.steps):
                    version.read(queue, keys, pending, rows, found, status)
                    event = queue.record()
                else:
                    event = self._launch_fused(queue, keys, rows, found, status.address)
            state.runtime.wait([event])
            state.raise_errors()
            version.check_read(queue, keys, status)

    def _launch_fused(
        self,
        queue: Queue,
        keys: Buffer,
        rows: Buffer,
        found: Buffer,
        status: Address | None,
        holding: object = None,
    ) -> Event:
        if not (count := math.prod(keys.shape)):
            return queue.record()
        # On a GPU, few keys to a warp, so that their misses overlap.
        is_emulated = queue.runtime.backend.is_emulated
        per_warp = 32 if is_emulated else min(-(-count // _WARPS_TO_FILL_A_GPU), 32)
        blocks = -(-count // (per_warp * _BLOCK_WARPS))
        given = self._argument, keys, index.key_type(keys), count, per_warp, rows, found, status
        return queue.prepare("store/read.get", blocks, 32 * _BLOCK_WARPS)(given, holding)
