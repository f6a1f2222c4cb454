"""The owner's side: publishes this process's checks to descendants, and receives their events."""

from __future__ import annotations

import itertools
import json
import os
import sys
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING

from warpstore.checker.findings import Origin
from warpstore.checker.processes import discovery, environment, procfs
from warpstore.checker.processes.journal import Journal
from warpstore.checker.processes.messages import ANY_CHECK, PublishedCheck
from warpstore.runtime import doorbell

if TYPE_CHECKING:
    from warpstore.checker.session import Check


class Coordinator:
    """One per process. It has no thread: events wait in the journal until it is polled."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._journal: Journal | None = None
        self._numbers = itertools.count(ANY_CHECK + 1)
        self._published: dict[int, str] = {}
        self._checks: dict[int, Check] = {}
        self._exports: list[environment.Change] = []
        # The descendants that predate the open checks and have not joined.
        self._unjoined: set[int] = set()
        # The descendants that have joined, each with its gaps for launches that it cannot
        # intercept.
        self._workers: dict[int, list[str]] = {}
        # The children that workers have forked. A daemon can be orphaned before it has joined.
        self._forks: set[int] = set()

    def open(self, check: Check) -> None:
        with self._lock:
            number = next(self._numbers)
            self._checks[number] = check
            try:
                self._publish(number)
            except BaseException:
                self._withdraw(number)
                raise

    def update(self, check: Check) -> None:
        """Publish a check again, after its seed has changed."""
        with self._lock:
            self._publish(self._number_of(check))

    def close(self, check: Check) -> None:
        """Deliver a check's last events, and add gaps for launches that could not be reported."""
        with self._lock:
            self._withdraw(self._number_of(check))
            for pid in self._unjoined - self._workers.keys():
                if procfs.has_cuda_context(pid):
                    gap = "is older than the check, and its launches on the GPU cannot be seen"
                    check.tentative_gaps[f"{procfs.describe(pid)} {gap}"] = None
            for pid, gaps in list(self._workers.items()):
                for gap in gaps:
                    check.add_gap(gap)
                if not procfs.is_alive(pid):
                    del self._workers[pid]
            self._forks = set(filter(procfs.is_alive, self._forks))

    def started_since(self, earlier: Collection[int]) -> set[int]:
        """Return the live descendants that are not among the earlier processes, orphans too."""
        with self._lock:
            new = procfs.processes().difference(earlier)
            if not new or self._journal is None:
                return set()
            self.poll()
            known, address = procfs.descendants() | self._forks, str(self._journal.address)
            known |= self._workers.keys()
        ours = (pid for pid in new if pid in known or procfs.may_have_inherited(pid, address))
        return procfs.with_descendants(ours)

    def poll(self) -> None:
        """Publish the open checks, and deliver the pending events to them."""
        self._exchange(is_late=False)

    def after_fork(self) -> None:
        """Turn a forked child into a worker for the checks that its parent had open."""
        had_checks = bool(self._published)
        if self._journal is not None:
            self._journal.close()
        Coordinator.__init__(self)  # the variables stay, for the child's own children
        if had_checks:
            discovery.join_ancestors()

    def _exchange(self, *, is_late: bool) -> None:
        """Publish and deliver. With `is_late`, drop the events of checks, which have all ended."""
        with self._lock:
            if self._journal is None:
                return
            events = self._journal.exchange(
                [self._published[each] for each in sorted(self._published)]
            )
            for pid in self._journal.take_failures():
                gap = f"process {pid} could not report to the check, so its launches were not seen"
                events.append([ANY_CHECK, [pid, ""], "gap", gap])
            for number, (pid, name), kind, *details in events:
                if kind == "joined":
                    self._workers[pid] = details
                elif kind == "forked":
                    self._forks.update(details)
                elif self._checks and not is_late:
                    # A launch can outlast its check, and its race must not be lost.
                    check = self._checks.get(number) or self._checks[max(self._checks)]
                    check.handle_event(Origin(pid, name), kind, details)

    def _publish(self, number: int) -> None:
        journal = self._journal = self._journal or Journal()
        is_first, check = not self._published, self._checks[number]
        published = PublishedCheck(
            number, check.thread, check.options, check.supervises, check.seed
        )
        self._published[number] = json.dumps(published)
        if is_first:
            self._exports = environment.export(journal.address)
            _forkserver_config()[__name__] = _JoinOnUnpickle()
        self._exchange(is_late=is_first)
        if is_first:
            self._unjoined = procfs.descendants()
            for pid in self._unjoined:
                doorbell.ring(pid)

    def _withdraw(self, number: int) -> None:
        self._published.pop(number, None)
        try:
            self.poll()
        finally:
            self._checks.pop(number, None)
            if not self._published:
                environment.undo(self._exports)
                self._exports = []
                _forkserver_config().pop(__name__, None)

    def _number_of(self, check: Check) -> int:
        return next(number for number, each in self._checks.items() if each is check)


class _JoinOnUnpickle:
    """An object whose unpickling makes a new worker process join its ancestors' checks."""

    def __reduce__(self) -> tuple[object, tuple[()]]:
        return discovery.join_ancestors, ()


def _forkserver_config() -> dict[str, object]:
    """Return the config that each new `Process` copies, and that is pickled for its worker.

    The environment is not enough: a fork server that predates the check gives workers its old one.
    """
    if "multiprocessing.forkserver" not in sys.modules:
        return {}
    config: dict[str, object] = sys.modules["multiprocessing"].current_process()._config  # noqa: SLF001
    return config


coordinator = Coordinator()
os.register_at_fork(after_in_child=coordinator.after_fork)
