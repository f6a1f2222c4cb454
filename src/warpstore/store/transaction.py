"""Whose turn it is to write, and how a batch ends."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import cast

from warpstore.errors import Error, StorageError
from warpstore.store import compaction, watchdog
from warpstore.store.batch_scope import BatchScope
from warpstore.store.state import StoreState
from warpstore.store.write_batch import WriteBatch

_COMPACTION_TRIES = 2
_LOOK_AGAIN_SECONDS = 0.1  # a block that Ctrl-C has left wakes nobody

Step = Callable[[WriteBatch], None]


class Transactions:
    """Every write holds the keeper's turn. While a block is open, all but its own wait."""

    def __init__(self, keeper: StoreState) -> None:
        self._keeper = keeper
        self._cleaner = compaction.Compactor()
        self._block_ended = threading.Condition(keeper.write_lock)

    @contextlib.contextmanager
    def own_batch(self) -> Iterator[WriteBatch | None]:
        """Give the batch that the caller is inside. Everyone else reads the committed state."""
        if block := self._own_block():
            with self._keeper.write_lock:  # several of PyTorch's workers may be in it at once
                self._join(block, writes=False)
                yield block.batch
        else:
            yield None

    def write(self, step: Step) -> None:
        """In the open batch, or else as one of its own."""
        self._run(step, self._keeper.refuse_if_pending)

    def commit(self, tag: bytes) -> None:
        keeper, staged = self._keeper, self._keeper.has_launched(self._keeper.caller())

        def step(batch: WriteBatch) -> None:
            batch.tag = tag or batch.tag
            self._add_staged(batch)

        keeper.raise_if_dropped()
        try:
            self._run(step, lambda: None)
        except StorageError as error:  # which may have come before they were taken
            if staged:
                keeper.note_discarded(error)
            if keeper.has_launched(keeper.caller()):
                keeper.discard_staged()
            raise

    def block(self, tag: bytes) -> AbstractContextManager[None]:
        def begin(block: BatchScope) -> None:
            block.batch = WriteBatch(self._keeper.table(to_write=True))
            self._keeper.refuse_if_pending()
            block.batch.tag = tag or block.batch.tag
            block.note_call()
            self._keeper.block = block

        def enter(block: BatchScope) -> None:
            self.alone("batch()", functools.partial(begin, block))

        return cast(AbstractContextManager[None], BatchScope(enter, self._leave))

    def compact(self) -> None:
        keeper = self._keeper

        def compact() -> None:
            keeper.refuse_if_pending()
            for _ in range(_COMPACTION_TRIES):
                if compaction.compact(keeper.queue, keeper.table(to_write=True)):
                    return
            raise StorageError(f"the log of the store {keeper.path!r} could not be rewritten")

        self.alone("compact()", compact)

    def alone(self, name: str, call: Callable[[], None]) -> None:
        """With the turn, and no block open."""
        if not self._keeper.writes:  # then nothing is written, and after a fork no turn may come
            return call()
        self._keeper.wait_for_views()
        progress = watchdog.Watchdog()
        with self._keeper.write_lock:
            while block := self._keeper.block:
                if block.was_left:
                    self._leave(block, KeyboardInterrupt())
                elif block.is_own:
                    raise ValueError(f"{name} cannot be called inside a batch")
                elif block.thread is threading.current_thread():
                    raise ValueError(f"{name} cannot wait for a batch that another task has open")
                elif progress.has_stalled(block):
                    raise ValueError(
                        f"{name} cannot wait any longer for the batch of {block.thread!r}, which "
                        f"has been idle for {watchdog.PATIENCE_SECONDS:g} s and may be waiting for "
                        "this thread; make the call from that thread, or after its batch"
                    )
                else:
                    self._block_ended.wait(_LOOK_AGAIN_SECONDS)
            call()

    def _own_block(self) -> BatchScope | None:
        block = self._keeper.block
        return block if block and self._keeper.writes and block.is_own else None

    def _join(self, block: BatchScope, *, writes: bool) -> None:
        """Begin a call inside the block. The caller holds the turn."""
        if block is not self._keeper.block:
            raise Error("the batch has ended before its backward pass, and does not have this call")
        block.raise_failure()
        block.note_call(writes=writes)

    def _run(self, step: Step, check: Callable[[], None]) -> None:
        def on_its_own() -> None:
            batch = WriteBatch(self._keeper.table(to_write=True))
            check()
            self._end(batch, step)

        if not (block := self._own_block()):
            return self.alone("a write", on_its_own)
        self._keeper.wait_for_views()
        with self._keeper.write_lock:
            self._join(block, writes=True)
            check()
            try:
                step(block.batch)
            except BaseException as error:
                block.failure = error
                raise

    def _leave(self, block: BatchScope, exception: BaseException | None) -> None:
        """Its thread's kernels' writes share its fate."""
        keeper = self._keeper

        def last_step(batch: WriteBatch) -> None:
            block.raise_failure()
            if keeper.has_launched(block.thread):
                self._add_staged(batch)

        block.release_backward()
        if not keeper.writes:
            if exception is None:
                keeper.table()  # which says why the batch cannot be committed
            return
        with keeper.write_lock:
            try:
                if exception is None:
                    self._end(block.batch, last_step)
                else:
                    self._abandon(block.batch)
            finally:
                if keeper.has_launched(block.thread):
                    keeper.discard_staged()
                self._keeper.block = None
                self._block_ended.notify_all()
        if isinstance(exception, GeneratorExit):
            keeper.has_dropped_writes |= block.has_outside_writes
            message = "a generator was dropped inside a batch, so every write since is discarded"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _add_staged(self, batch: WriteBatch) -> None:
        if staging := self._keeper.take_staged():
            batch.launchers |= staging.launchers
            if count := staging.count():
                batch.put_or_erase(self._keeper.queue, *staging.contents(count))

    def _end(self, batch: WriteBatch, last_step: Step) -> None:
        try:
            last_step(batch)
            batch.commit(self._keeper.queue)
        except BaseException:
            self._abandon(batch)
            raise
        self._clean(batch)

    def _abandon(self, batch: WriteBatch) -> None:
        self._keeper.note_loss(batch.launchers)
        batch.abandon()

    def _clean(self, batch: WriteBatch) -> None:
        """The batch stands, so trouble with the store's own files must not pass for its failure."""
        path, folder = self._keeper.path, Path(batch.table.folder.rows.path).parent
        try:
            self._cleaner.after(self._keeper.queue, batch)
        except Exception as error:
            if not (
                isinstance(error, StorageError) and Path(error.filename or "").parent == folder
            ):
                error.add_note(f"The batch is committed to the store {path!r}.")
                raise
            message = f"a batch is committed, but old rows keep their room for now: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
