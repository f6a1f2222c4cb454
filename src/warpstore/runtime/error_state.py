"""Takes errors from a device's records to the threads that are owed them.

A kernel that fails signals the host. The next call of any thread then reads the records, and queues
each error for the callers that had launches on its container. Such a thread raises it from its next
call. So does the first other thread to use that container, or a result from it, if none has yet.
Raising an error clears its record, so the container works afterwards.
"""

from __future__ import annotations

import contextlib
import copy
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from warpstore.runtime import observer
from warpstore.runtime.caller import Caller, Failure
from warpstore.runtime.error_record import (
    CLOSED,
    FAILED,
    MOST_CALLERS,
    SOUND,
    ErrorRecord,
    RecordTable,
    Subject,
)
from warpstore.runtime.memory import as_numpy

if TYPE_CHECKING:
    from warpstore.runtime.runtime import Runtime

_ABORT, _FAILED = 0, 1  # in ws::detail::DeviceSignals
_LAST = 2**32  # the sequence of an error that the host finds


class _PerThread(threading.local):
    def __init__(self, new_caller: Callable[[], Caller]) -> None:
        self.caller = new_caller()


class ErrorState:
    """One device's. Its lock is never held while waiting for a kernel."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.lock = threading.RLock()
        self._table: RecordTable | None = None
        self._words = memoryview(bytearray(8)).cast("I")
        self.signals = self._words.cast("B").cast("Q")  # both words, for one quick test
        self._records = weakref.WeakSet[ErrorRecord]()
        self._uncleared: list[ErrorRecord] = []
        self._callers = weakref.WeakValueDictionary[int, Caller]()
        self._has_stopped_any = self._is_polling = False
        self._unseen: list[Failure] = []
        self.count = 0  # changes whenever a record fails or is cleared
        # Failures to flush dropped containers, which go to whichever thread calls next.
        self.flush_failures: deque[BaseException] = deque()
        self.local = _PerThread(self.new_caller)

    @property
    def has_records(self) -> bool:
        return self._table is not None

    @property
    def abort_address(self) -> int:
        return self._open_table().signals.address

    @property
    def unseen(self) -> list[Exception]:
        """Kernels' errors that no thread has raised."""
        return [each.error for each in self._unseen]

    def new_record(
        self, subject: Subject, name: str, group: ErrorRecord | None = None
    ) -> ErrorRecord:
        """Return a record whose faults `subject` explains. Messages call it `name`."""
        with self.lock:
            self._records.add(record := ErrorRecord(self._open_table(), subject, name, group))
            return record

    def new_caller(self, parent: Caller | None = None) -> Caller:
        with self.lock:
            index = next((n for n in range(1, MOST_CALLERS) if n not in self._callers), 0)
            caller = self._callers[index] = Caller(index, parent)
            if self._has_stopped_any and not self._runtime.is_forked:
                self._resume(caller)
            return caller

    def stop_for_good(self, graph: Caller) -> None:
        """Make each write of a graph's later replays fail."""
        table = self._open_table()
        with self.lock:
            self._has_stopped_any = graph.is_stopped_for_good = True
            if graph.index:
                table.set_word(table.stop_address(graph.index), CLOSED)

    def abort(self) -> None:
        """Make every kernel's waits give up, until the next call."""
        if self._table:
            self._words[_ABORT] = 1

    def poll(self) -> None:
        """Queue the errors that kernels have reported so far. It waits for none of them."""
        # Another thread may have taken the signal, and not yet have delivered the error.
        if not (self._words[_FAILED] or self._is_polling):
            return
        with self.lock:
            was_polling, self._is_polling = self._is_polling, True
            try:
                self._words[_FAILED] = 0
                for record in list(self._records):
                    self._collect(record)
            except BaseException:
                self._words[_FAILED] = 1
                raise
            finally:
                self._is_polling = was_polling

    def add(self, error: Exception, record: ErrorRecord, callers: Iterable[Caller]) -> None:
        """Queue an error that the host has found in finished launches."""
        with self.lock:
            self.count += 1
            self._deliver(Failure(error, record, _LAST, list(callers)))

    def add_failed_read(
        self, error: Exception, record: ErrorRecord, readers: set[Caller]
    ) -> set[Caller]:
        """Queue an error and stop its threads, as a kernel's report would. Return its callers."""
        table = self._open_table()
        with self.lock:
            threads = {each.parent or each for each in (*readers, *record.callers)}
            record.failures += 1
            self._has_stopped_any = True
            self.add(error, record, readers | threads)
            for thread in threads:
                if thread.index:
                    table.set_word(table.stop_address(thread.index), FAILED)
        return readers | threads

    def admit(self, record: ErrorRecord, caller: Caller, *, raises: bool = True) -> None:
        """List a caller in a record before its launch. The container's lock is held."""
        while True:
            if not raises:
                self._clear([record])
            elif self._adopt_and_clear([record]):
                self._raise_pending()
            with self.lock:
                # Whoever has no launch left is dropped, unless one of them has just failed.
                busy = self._runtime.callers_using(record)
                self._collect(record)
                if any(each.group == record.group for each in self._uncleared):
                    continue
                if raises and self._unseen_in([record]):  # the host has just found one
                    continue
                is_new = caller not in record.callers
                record.list_callers(callers := list({*busy, caller, caller.parent or caller}))
                # Another's kernel may be failing now, and have read the list without this caller.
                if is_new and busy - {caller} and record.is_reporting():
                    continue
                is_sound = all(each.record is not record for each in self._unseen)
                is_alone = all(caller in (each, each.parent) for each in callers)
                record.only_caller = caller if is_sound and is_alone and not caller.parent else None
                return

    def raise_errors(self, records: Iterable[ErrorRecord] = (), *, orphans: bool = False) -> None:
        """Raise what is owed to this thread, or what nobody has raised of these records."""
        self.end_abort()
        self.poll()
        if self._unseen or self._uncleared:
            if orphans:
                records = [*records, *(each.record for each in self._unseen if each.is_orphan)]
            self._adopt_and_clear(records)
        if self.local.caller.pending:
            self._raise_pending()
        if self.flush_failures:
            with self.lock:
                if self.flush_failures:
                    raise self.flush_failures.popleft()

    def end_abort(self) -> None:
        """After Ctrl-C, wait for the kernels to give up, and let later ones run."""
        if self._words[_ABORT]:
            self._runtime.wait_for_leases(lambda lease: True)
            self._words[_ABORT] = 0

    def recover(self, records: Iterable[ErrorRecord]) -> None:
        """After the CPU device has stopped a kernel, perhaps in the middle of a report."""
        with self.lock:
            self.count += 1
            self.local.caller.failures += 1
            for record in records:
                record.failures += 1
                record.only_caller = None
                self._collect(record)
                if record.needs_clearing:
                    record.finish_report()
                else:
                    record.clear()

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """Keep the errors so far from the calls in a block, which the user did not make."""
        caller = self.local.caller
        with self.lock:
            pending, ignored, failures = caller.pending, caller.ignored, self.flush_failures
            caller.pending, caller.ignored, self.flush_failures = [], self._unseen[:], deque()
        try:
            yield
        finally:
            with self.lock:
                caller.pending[:0], caller.ignored = pending, ignored
                self.flush_failures.extendleft(reversed(failures))

    def disown(self) -> None:
        """In a forked child, leave the parent to answer for the errors so far."""
        self._unseen.clear()
        self.flush_failures.clear()

    def discard_all(self) -> None:
        """At exit, forget every error, so that the last flushes can run. No kernel is running."""
        with self.lock:
            self.disown()
            while self._uncleared:
                self._uncleared.pop().clear()
            for caller in list(self._callers.values()):
                if caller.pending or caller.parent:
                    caller.pending.clear()
                    self._resume(caller)

    def _open_table(self) -> RecordTable:
        with self.lock:
            if self._table is None:
                table = RecordTable(self._runtime.side_queue)
                self._words = as_numpy(table.signals, "u1").data.cast("I")
                self.signals, self._table = self._words.cast("B").cast("Q"), table
            return self._table

    def _collect(self, record: ErrorRecord) -> None:
        if record.needs_clearing or not record.has_report():
            return
        error, sequence, stopped = record.read()
        named = filter(None, map(self._callers.get, stopped))
        self._has_stopped_any = True
        self._deliver(Failure(error, record, sequence, list({*record.callers, *named})))
        self._uncleared.append(record)
        record.needs_clearing = True
        record.failures += 1
        self.count += 1
        for other in self._records:
            if other.group == record.group:
                other.only_caller = None

    def _deliver(self, failure: Failure) -> None:
        self._unseen.append(failure)
        failure.record.only_caller = None
        for caller in failure.callers:
            caller.failures += 1
            # One of each record is enough, for a thread that makes no more calls.
            if not caller.parent and all(e.record is not failure.record for e in caller.pending):
                caller.pending.append(failure)

    def _adopt_and_clear(self, records: Iterable[ErrorRecord]) -> bool:
        """Clear the records. Return whether any had an unseen error, which is now this thread's."""
        caller, records = self.local.caller, list(records)
        self._clear(records)
        with self.lock:
            found = self._unseen_in(records)
            caller.pending += (each for each in found if each not in caller.pending)
        return bool(found)

    def _unseen_in(self, records: Sequence[ErrorRecord]) -> list[Failure]:
        ignored = self.local.caller.ignored
        return [each for each in self._unseen if each.record in records and each not in ignored]

    def _clear(self, records: Iterable[ErrorRecord]) -> None:
        """Clear what has failed in the groups of these records, once their launches have ended."""
        groups = {each.group for each in records}
        failed = {each: each.failures for each in self._uncleared[:] if each.group in groups}
        if not failed:
            return
        groups = {each.group for each in failed}
        self._runtime.wait_for_leases(lambda lease: any(e.group in groups for e in lease.records))
        self.poll()
        with self.lock:
            # Another thread may have cleared one meanwhile, and it may have failed again.
            groups = {e.group for e, n in failed.items() if e.needs_clearing and e.failures == n}
            for record in [each for each in self._uncleared if each.group in groups]:
                for caller in record.callers:
                    if caller.parent:
                        self._resume(caller)
                self.count += 1
                record.clear()
                self._uncleared.remove(record)

    def _resume(self, caller: Caller) -> None:
        if self._table and not caller.is_stopped_for_good:
            self._table.set_word(self._table.stop_address(caller.index), SOUND)

    def _raise_pending(self) -> None:
        """Raise this thread's first error, once none of its launches can act on a failed read."""
        caller = self.local.caller
        self._runtime.wait_for_caller(caller)
        self.poll()
        if any(each.sequence == _LAST for each in caller.pending):
            self._runtime.reap()  # or the launches that have just ended would bring it again
        failures = None
        while failures is None:
            self._clear([each.record for each in caller.pending])
            failures = self._take_pending(caller)
        if failures:
            raise self._announced(sorted(failures, key=lambda each: each.sequence))

    def _take_pending(self, caller: Caller) -> list[Failure] | None:
        """Resume a caller and return its errors, or None if one's kernel may yet stop it."""
        with self.lock:
            if any(each.record.needs_clearing for each in caller.pending):
                return None
            self._resume(caller)
            failures, caller.pending = caller.pending, []
            records = {each.record for each in failures}
            self._unseen = [
                each
                for each in self._unseen
                if each not in failures and not (each.record in records and caller in each.callers)
            ]
            return failures

    def _announced(self, failures: list[Failure]) -> Exception:
        """Return a copy of the first error, since its traceback would keep arrays open."""
        error = copy.copy(failures[0].error)
        if others := {str(each.error) for each in failures} - {str(error)}:
            notes = [f"Another error followed: {each}" for each in sorted(others)]
            error.__notes__ = [*getattr(error, "__notes__", ()), *notes]
        observer.announce_error(self._runtime.backend.name, error, raised=True)
        return error
