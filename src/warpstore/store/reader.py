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

    def __init__(self, keeper: StoreState, writing: Transactions) -> None:
        self._keeper, self._writing = keeper, writing

    def state(self) -> Version | WriteBatch:
        with self._writing.own_batch() as batch, self._keeper.lock:
            self._keeper.raise_errors()
            table = self._keeper.table()
            return batch or table

    def get(self, queue: Queue, keys: Buffer) -> tuple[Buffer, Buffer]:
        with self._writing.own_batch() as batch, self._keeper.lock:
            table = self._keeper.table()
            rows, located = table.fetch(queue, keys, batch.pending if batch else None)
        table.verify(queue, keys, rows, located)
        return rows, located.found

    def range(self, queue: Queue, lo: Any, hi: Any, limit: int | None) -> tuple[Buffer, Buffer]:
        queue.synchronize()  # so that other threads do not wait for the rest of the stream
        self._keeper.wait_for_views()  # before the turn, as for a write
        with self._writing.own_batch() as batch, self._keeper.exclusive():
            table, pending = self._keeper.table(), batch.pending if batch else None
            keys = index.keys_between(queue, table.index, pending, lo, hi, limit)
            rows, located = table.fetch(queue, keys, pending)
        table.verify(queue, keys, rows, located)
        return keys, rows
