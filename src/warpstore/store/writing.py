"""Whose turn it is to write, and how a batch ends."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

from warpstore.errors import CorruptionError, Error, StorageError
from warpstore.store import cleaning
from warpstore.store.batch import Batch
from warpstore.store.keeper import Keeper
from warpstore.store.work import Work

_COMPACTION_TRIES = 2


class Writing:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._cleaner = cleaning.Cleaner()
        self._own = threading.local()

    @property
    def own_batch(self) -> Batch | None:
        """The one that this thread has open. Other threads read the committed state."""
        batch: Batch | None = getattr(self._own, "batch", None)
        if batch is not None and self._own.failure is not None:
            reason = "a call in this batch has failed, so all of the batch is discarded"
            raise Error(reason) from self._own.failure
        return batch

    def refuse_in_a_batch(self, call: str) -> None:
        if getattr(self._own, "batch", None) is not None:
            raise ValueError(f"{call} cannot be called inside a batch")

    @contextlib.contextmanager
    def batch(self, tag: bytes) -> Iterator[None]:
        """A user's, which their kernels' writes join."""
        self.refuse_in_a_batch("batch()")
        with self.call(tag, is_from_python=True) as batch:
            self._own.batch, self._own.failure = batch, None
            try:
                yield
                if self.own_batch:
                    self.add_staged(batch, only_own=True)
            except BaseException:
                self._keeper.discard_own_staged()
                raise
            finally:
                self._own.batch = self._own.failure = None

    @contextlib.contextmanager
    def call(self, tag: bytes = b"", *, is_from_python: bool) -> Iterator[Batch]:
        """The open batch, or else one that is committed at the end."""
        keeper = self._keeper
        keeper.table()  # before waiting for a turn that, after a fork, may never come
        with keeper.turn:
            outer = self.own_batch
            batch = outer or Batch(keeper.table(to_write=True))
            if is_from_python:
                keeper.refuse_if_pending()
            try:
                batch.tag = tag or batch.tag
                yield batch
                if outer:
                    return
                batch.commit(keeper.side_work())
            except BaseException as error:
                if outer:
                    self._own.failure = error
                else:
                    batch.abandon()
                raise
            self._clean(keeper.side_work(), batch)

    def add_staged(self, batch: Batch, *, only_own: bool = False) -> None:
        if staged := self._keeper.take_staged(only_own=only_own):
            staging, count = staged
            if count:
                batch.put_or_erase(self._keeper.side_work(), *staging.contents(count))

    def compact(self) -> None:
        self.refuse_in_a_batch("compact()")
        keeper = self._keeper
        keeper.table()
        with keeper.turn:
            keeper.refuse_if_pending()
            for _ in range(_COMPACTION_TRIES):
                if cleaning.compact(keeper.side_work(), keeper.table(to_write=True)):
                    return
            raise StorageError(f"the log of the store {keeper.path!r} could not be rewritten")

    def _clean(self, work: Work, batch: Batch) -> None:
        """The batch stands, so trouble with the store's own files must not pass for its failure."""
        try:
            self._cleaner.after(work, batch)
        except Exception as error:
            own_file = isinstance(error, StorageError) and (
                Path(error.filename or "").parent == Path(self._keeper.path)
            )
            if own_file or (isinstance(error, CorruptionError) and self._keeper.path in str(error)):
                message = f"a batch is committed, but old rows keep their room for now: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            else:
                error.add_note(f"The batch is committed to the store {self._keeper.path!r}.")
                raise
