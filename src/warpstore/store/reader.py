"""Reads from Python. Each sees one committed state, under its own thread's open batch."""

from typing import Any

from warpstore.runtime.buffer import Buffer
from warpstore.runtime.queue import Queue
from warpstore.store import index
from warpstore.store.state import StoreState
from warpstore.store.transaction import Transactions
from warpstore.store.version import Version
from warpstore.store.write_batch import WriteBatch


class Reader:
    """A call returns only once its rows have been checked, so no wrong one is ever handed out."""

    def __init__(self, state: StoreState, writing: Transactions) -> None:
        self._state, self._writing = state, writing

    def state(self) -> Version | WriteBatch:
        with self._writing.own_batch() as batch, self._state.lock:
            self._state.raise_errors()
            version = self._state.version()
            return batch or version

    def get(self, queue: Queue, keys: Buffer) -> tuple[Buffer, Buffer]:
        with self._writing.own_batch() as batch, self._state.lock:
            version = self._state.version()
            rows, located = version.fetch(queue, keys, batch.pending if batch else None)
        version.verify(queue, keys, rows, located)
        return rows, located.found

    def range(self, queue: Queue, lo: Any, hi: Any, limit: int | None) -> tuple[Buffer, Buffer]:
        queue.synchronize()  # so that other threads do not wait for the rest of the stream
        self._state.wait_for_views()  # before the turn, as for a write
        with self._writing.own_batch() as batch, self._state.exclusive():
            version, pending = self._state.version(), batch.pending if batch else None
            keys = index.keys_between(queue, version.index, pending, lo, hi, limit)
            rows, located = version.fetch(queue, keys, pending)
        version.verify(queue, keys, rows, located)
        return keys, rows
