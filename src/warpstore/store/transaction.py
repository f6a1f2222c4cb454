"""Who may write, and how a batch ends."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar, cast

from warpstore.errors import Error, StorageError
from warpstore.store import compaction, watchdog
from warpstore.store.batch_scope import BatchScope
from warpstore.store.state import StoreState
from warpstore.store.write_batch import WriteBatch

_T = TypeVar("_T")

_COMPACTION_TRIES = 2
_POLL_SECONDS = 0.1  # a scope that Ctrl-C has left wakes nobody


class Transactions:
    """Every write holds the write lock. While a BatchScope is open, all but its own wait."""

    def __init__(self, state: StoreState) -> None:
        self._state = state
        self._compactor = compaction.Compactor()
        self._scope_ended = threading.Condition(state.write_lock)

    @contextlib.contextmanager
    def own_batch(self) -> Iterator[WriteBatch | None]:
        """Yield the batch that the caller is inside, or None."""
        if scope := self._own_scope():
            with self._state.write_lock:  # several of PyTorch's workers may be in it at once
                self._join(scope, writes=False)
                yield scope.batch
        else:
            yield None

    def write(self, step: Callable[..., _T], *args: object, takes_staged: bool = False) -> _T:
        """Return `step(batch, *args)` for the caller's open batch, or a new one that it commits."""
        state, scope = self._state, self._own_scope()
        self._begin_write()
        with state.write_lock:
            if scope:
                self._join(scope, writes=True)
                batch = scope.batch
            else:
                self._wait_for_scope("a write")
                batch = WriteBatch(state.version(to_write=True))
            if not takes_staged:
                state.refuse_if_pending()
            try:
                result = step(batch, *args)
                if scope:
                    return result
                batch.commit(state.queue)
            except BaseException as error:
                if scope:
                    scope.failure = error
                else:
                    self._abandon(batch)
                raise
            self._compact_after(batch)
        return result

    def commit(self, tag: bytes) -> None:
        """Write what kernels have staged, and the tag."""
        state = self._state
        had_staged = state.has_launched(state.caller())
        state.raise_if_dropped()
        try:
            self.write(self._add_staged, tag, takes_staged=True)
        except StorageError as error:  # which may have come before the staged writes were taken
            if had_staged:
                state.note_discarded(error)
            if state.has_launched(state.caller()):
                state.discard_staged()
            raise

    def scope(self, tag: bytes) -> AbstractContextManager[None]:
        scope = BatchScope(functools.partial(self._enter, tag), self._leave)
        return cast(AbstractContextManager[None], scope)

    def compact(self) -> None:
        state = self._state
        self._begin_write()
        with state.write_lock:
            self._wait_for_scope("compact()")
            state.refuse_if_pending()
            for _ in range(_COMPACTION_TRIES):
                try:
                    if compaction.compact(state.queue, state.version(to_write=True)):
                        return
                finally:
                    state.reopen_for_graphs()
        raise StorageError(f"the log of the store {state.path!r} could not be rewritten")

    def close(self) -> None:
        state = self._state
        if not state.writes:  # after a fork, the write lock may never be released
            return state.close()
        state.wait_for_views()
        with state.write_lock:
            self._wait_for_scope("close()")
            state.close()

    def _begin_write(self) -> None:
        """Raise unless this process can write, and wait for open views to close."""
        if not self._state.writes:
            self._state.version(to_write=True)  # which says why not
        self._state.wait_for_views()

    def _wait_for_scope(self, name: str) -> None:
        """Wait until no scope is open. The caller holds the write lock."""
        if not self._state.scope:
            return
        progress = watchdog.Watchdog()
        while scope := self._state.scope:
            if scope.was_left:
                self._leave(scope, KeyboardInterrupt(), is_late=True)
            elif scope.is_own:
                raise ValueError(f"{name} cannot be called inside a batch")
            elif scope.thread is threading.current_thread():
                raise ValueError(f"{name} cannot wait for a batch that another task has open")
            elif progress.has_stalled(scope):
                raise ValueError(
                    f"{name} cannot wait any longer for the batch of {scope.thread!r}, which "
                    f"has been idle for {watchdog.PATIENCE_SECONDS:g} s and may be waiting for "
                    "this thread; make the call from that thread, or after its batch"
                )
            else:
                self._scope_ended.wait(_POLL_SECONDS)

    def _own_scope(self) -> BatchScope | None:
        scope = self._state.scope
        return scope if scope and self._state.writes and scope.is_own else None

    def _join(self, scope: BatchScope, *, writes: bool) -> None:
        """Begin a call inside the scope. The caller holds the write lock."""
        if scope is not self._state.scope:
            raise Error("the batch has ended before its backward pass, and does not have this call")
        scope.raise_failure()
        scope.note_call(writes=writes)

    def _enter(self, tag: bytes, scope: BatchScope) -> None:
        state = self._state
        state.refuse_capture("batch()")
        self._begin_write()
        with state.write_lock:
            self._wait_for_scope("batch()")
            scope.batch = WriteBatch(state.version(to_write=True))
            state.refuse_if_pending()
            scope.batch.tag = tag or scope.batch.tag
            scope.note_call()
            state.scope = scope

    def _leave(
        self, scope: BatchScope, exception: BaseException | None, *, is_late: bool = False
    ) -> None:
        """Commit or discard a scope's batch, together with the writes of its thread's kernels."""
        state = self._state
        scope.release_backward()
        if not state.writes:
            if exception is None:
                state.version()  # which says why the batch cannot be committed
            return
        with state.write_lock:
            try:
                if exception is None:
                    self._commit_scope(scope)
                else:
                    self._abandon(scope.batch)
            finally:
                state.scope = None
                self._scope_ended.notify_all()
                if state.has_launched(scope.thread) and not scope.is_committed:
                    state.discard_staged(is_late=is_late)
        if isinstance(exception, GeneratorExit):
            state.has_dropped_writes |= scope.has_outside_writes
            message = "a generator was dropped inside a batch, so every write since is discarded"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _commit_scope(self, scope: BatchScope) -> None:
        state, batch = self._state, scope.batch
        try:
            scope.raise_failure()
            if state.has_launched(scope.thread):
                self._add_staged(batch, b"")
            batch.commit(state.queue)
        except BaseException:
            self._abandon(batch)
            raise
        scope.is_committed = True
        self._compact_after(batch)

    def _add_staged(self, batch: WriteBatch, tag: bytes) -> None:
        batch.tag = tag or batch.tag
        if staging := self._state.take_staged():
            batch.launchers |= staging.launchers
            if count := staging.count():
                batch.put_or_erase(self._state.queue, *staging.contents(count))

    def _abandon(self, batch: WriteBatch) -> None:
        self._state.note_loss(batch.launchers)
        batch.abandon()
        self._state.reopen_for_graphs()

    def _compact_after(self, batch: WriteBatch) -> None:
        """Compact if that is due. The batch is committed, so a failed write only warns."""
        try:
            self._compactor.run_after(self._state.queue, batch)
        except Exception as error:
            folder = Path(batch.version.folder.rows.path).parent
            if not isinstance(error, StorageError) or Path(error.filename or "").parent != folder:
                error.add_note(f"The batch is committed to the store {self._state.path!r}.")
                raise
            message = f"a batch is committed, but old rows keep their room for now: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        finally:
            self._state.reopen_for_graphs()
