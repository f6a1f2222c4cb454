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
_LOOK_AGAIN_SECONDS = 0.1  # a scope that Ctrl-C has left wakes nobody

Step = Callable[[WriteBatch], None]


class Transactions:
    """Every write holds the state's turn. While a scope is open, all but its own wait."""

    def __init__(self, state: StoreState) -> None:
        self._state = state
        self._compactor = compaction.Compactor()
        self._scope_ended = threading.Condition(state.write_lock)

    @contextlib.contextmanager
    def own_batch(self) -> Iterator[WriteBatch | None]:
        """Give the batch that the caller is inside. Everyone else reads the committed state."""
        if scope := self._own_scope():
            with self._state.write_lock:  # several of PyTorch's workers may be in it at once
                self._join(scope, writes=False)
                yield scope.batch
        else:
            yield None

    def write(self, step: Step) -> None:
        """In the open batch, or else as one of its own."""
        self._run(step, self._state.refuse_if_pending)

    def commit(self, tag: bytes) -> None:
        state, staged = self._state, self._state.has_launched(self._state.caller())

        def step(batch: WriteBatch) -> None:
            batch.tag = tag or batch.tag
            self._add_staged(batch)

        state.raise_if_dropped()
        try:
            self._run(step, lambda: None)
        except StorageError as error:  # which may have come before they were taken
            if staged:
                state.note_discarded(error)
            if state.has_launched(state.caller()):
                state.discard_staged()
            raise

    def scope(self, tag: bytes) -> AbstractContextManager[None]:
        def begin(scope: BatchScope) -> None:
            scope.batch = WriteBatch(self._state.version(to_write=True))
            self._state.refuse_if_pending()
            scope.batch.tag = tag or scope.batch.tag
            scope.note_call()
            self._state.scope = scope

        def enter(scope: BatchScope) -> None:
            self.alone("batch()", functools.partial(begin, scope))

        return cast(AbstractContextManager[None], BatchScope(enter, self._leave))

    def compact(self) -> None:
        state = self._state

        def compact() -> None:
            state.refuse_if_pending()
            for _ in range(_COMPACTION_TRIES):
                if compaction.compact(state.queue, state.version(to_write=True)):
                    return
            raise StorageError(f"the log of the store {state.path!r} could not be rewritten")

        self.alone("compact()", compact)

    def alone(self, name: str, call: Callable[[], None]) -> None:
        """With the turn, and no scope open."""
        if not self._state.writes:  # then nothing is written, and after a fork no turn may come
            return call()
        self._state.wait_for_views()
        progress = watchdog.Watchdog()
        with self._state.write_lock:
            while scope := self._state.scope:
                if scope.was_left:
                    self._leave(scope, KeyboardInterrupt())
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
                    self._scope_ended.wait(_LOOK_AGAIN_SECONDS)
            call()

    def _own_scope(self) -> BatchScope | None:
        scope = self._state.scope
        return scope if scope and self._state.writes and scope.is_own else None

    def _join(self, scope: BatchScope, *, writes: bool) -> None:
        """Begin a call inside the scope. The caller holds the turn."""
        if scope is not self._state.scope:
            raise Error("the batch has ended before its backward pass, and does not have this call")
        scope.raise_failure()
        scope.note_call(writes=writes)

    def _run(self, step: Step, check: Callable[[], None]) -> None:
        def on_its_own() -> None:
            batch = WriteBatch(self._state.version(to_write=True))
            check()
            self._end(batch, step)

        if not (scope := self._own_scope()):
            return self.alone("a write", on_its_own)
        self._state.wait_for_views()
        with self._state.write_lock:
            self._join(scope, writes=True)
            check()
            try:
                step(scope.batch)
            except BaseException as error:
                scope.failure = error
                raise

    def _leave(self, scope: BatchScope, exception: BaseException | None) -> None:
        """Its thread's kernels' writes share its fate."""
        state = self._state

        def last_step(batch: WriteBatch) -> None:
            scope.raise_failure()
            if state.has_launched(scope.thread):
                self._add_staged(batch)

        scope.release_backward()
        if not state.writes:
            if exception is None:
                state.version()  # which says why the batch cannot be committed
            return
        with state.write_lock:
            try:
                if exception is None:
                    self._end(scope.batch, last_step)
                else:
                    self._abandon(scope.batch)
            finally:
                if state.has_launched(scope.thread):
                    state.discard_staged()
                self._state.scope = None
                self._scope_ended.notify_all()
        if isinstance(exception, GeneratorExit):
            state.has_dropped_writes |= scope.has_outside_writes
            message = "a generator was dropped inside a batch, so every write since is discarded"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _add_staged(self, batch: WriteBatch) -> None:
        if staging := self._state.take_staged():
            batch.launchers |= staging.launchers
            if count := staging.count():
                batch.put_or_erase(self._state.queue, *staging.contents(count))

    def _end(self, batch: WriteBatch, last_step: Step) -> None:
        try:
            last_step(batch)
            batch.commit(self._state.queue)
        except BaseException:
            self._abandon(batch)
            raise
        self._clean(batch)

    def _abandon(self, batch: WriteBatch) -> None:
        self._state.note_loss(batch.launchers)
        batch.abandon()

    def _clean(self, batch: WriteBatch) -> None:
        """The batch stands, so trouble with the store's own files must not pass for its failure."""
        path, folder = self._state.path, Path(batch.version.folder.rows.path).parent
        try:
            self._compactor.run_after(self._state.queue, batch)
        except Exception as error:
            if not (
                isinstance(error, StorageError) and Path(error.filename or "").parent == folder
            ):
                error.add_note(f"The batch is committed to the store {path!r}.")
                raise
            message = f"a batch is committed, but old rows keep their room for now: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
