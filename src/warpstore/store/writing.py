"""Whose turn it is to write, and how a batch ends."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast

from warpstore.errors import Error, StorageError
from warpstore.store import cleaning
from warpstore.store.batch import Batch
from warpstore.store.keeper import Keeper

_COMPACTION_TRIES = 2

Step = Callable[[Batch], None]


class _Exit:
    """An `__exit__` that the `with` statement alone holds, so its block's end can be seen.

    Ctrl-C can land as Python enters the method. Later writes would then join a batch that nobody
    will commit.
    """

    def __get__(self, block: "Block | None", kind: object = None) -> Callable[..., None]:
        if block is None:
            return Block.leave
        leave = functools.partial(Block.leave, block)
        block.offered = weakref.ref(leave)
        return leave


class Block:
    """A `with store.batch()`. It holds the turn from its start to its end."""

    __exit__ = _Exit()

    def __init__(self, writing: "Writing", tag: bytes) -> None:
        self._writing, self._tag = writing, tag
        self.offered: Callable[[], object] = lambda: None
        self.batch: Batch
        self.failure: BaseException | None = None

    @property
    def was_left(self) -> bool:
        return self._held() is None

    def __enter__(self) -> None:
        self._held = self.offered if self.offered() else lambda: True
        self.failure = None
        self._writing.enter(self, self._tag)

    def leave(self, kind: Any, exception: BaseException | None, traceback: Any) -> None:
        self._writing.leave(self, commits=exception is None)

    def raise_failure(self) -> None:
        if self.failure is not None:
            reason = "a call in this batch has failed, so all of the batch is discarded"
            raise Error(reason) from self.failure


class Writing:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._cleaner = cleaning.Cleaner()
        self._own = threading.local()

    def own_batch(self) -> Batch | None:
        """The one that this thread has open. Other threads read the committed state."""
        if block := self._own_block():
            block.raise_failure()
            return block.batch
        return None

    def refuse_in_a_batch(self, call: str) -> None:
        if self._own_block():
            raise ValueError(f"{call} cannot be called inside a batch")

    def write(self, step: Step, tag: bytes = b"", *, is_from_python: bool = True) -> None:
        """In the open batch, or else as one of its own."""
        self._keeper.table()  # before waiting for a turn that, after a fork, may never come
        if not (block := self._own_block()):
            with self._keeper.turn:
                return self._end(self._begin(tag, is_from_python), step)
        block.raise_failure()
        if is_from_python:
            self._keeper.refuse_if_pending()
        try:
            block.batch.tag = tag or block.batch.tag
            step(block.batch)
        except BaseException as error:
            block.failure = error
            raise

    def block(self, tag: bytes) -> AbstractContextManager[None]:
        return cast(AbstractContextManager[None], Block(self, tag))

    def enter(self, block: Block, tag: bytes) -> None:
        self.refuse_in_a_batch("batch()")
        self._keeper.table()
        with self._keeper.turn:
            block.batch = self._begin(tag, is_from_python=True)
            self._own.block = block
            self._keeper.turn.acquire()

    def leave(self, block: Block, *, commits: bool) -> None:
        """Its thread's kernels' writes share its fate."""

        def last_step(batch: Batch) -> None:
            block.raise_failure()
            if self._keeper.has_launched():
                self.add_staged(batch)

        try:
            if commits:
                self._end(block.batch, last_step)
            else:
                self._abandon(block.batch)
        finally:
            if self._keeper.has_launched():
                self._keeper.discard_staged()
            self._own.block = None
            self._keeper.turn.release()

    def add_staged(self, batch: Batch) -> None:
        if staging := self._keeper.take_staged():
            batch.launchers |= staging.launchers
            if count := staging.count():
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

    def _own_block(self) -> Block | None:
        block: Block | None = getattr(self._own, "block", None)
        if block and block.was_left:
            self.leave(block, commits=False)
            return None
        return block

    def _begin(self, tag: bytes, is_from_python: bool) -> Batch:
        batch = Batch(self._keeper.table(to_write=True))
        if is_from_python:
            self._keeper.refuse_if_pending()
        batch.tag = tag or batch.tag
        return batch

    def _end(self, batch: Batch, last_step: Step) -> None:
        try:
            self._keeper.table()  # which a forked child is refused
            last_step(batch)
            batch.commit(self._keeper.side_work())
        except BaseException:
            self._abandon(batch)
            raise
        self._clean(batch)

    def _abandon(self, batch: Batch) -> None:
        if self._keeper.writes:
            self._keeper.note_loss(batch.launchers)
            batch.abandon()

    def _clean(self, batch: Batch) -> None:
        """The batch stands, so trouble with the store's own files must not pass for its failure."""
        path = self._keeper.path
        try:
            self._cleaner.after(self._keeper.side_work(), batch)
        except Exception as error:
            if not (
                isinstance(error, StorageError) and Path(error.filename or "").parent == Path(path)
            ):
                error.add_note(f"The batch is committed to the store {path!r}.")
                raise
            message = f"a batch is committed, but old rows keep their room for now: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
