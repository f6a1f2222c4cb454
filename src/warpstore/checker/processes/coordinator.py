"""The owner's side: it offers this process's checks to its descendants, and hears their events."""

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
from warpstore.checker.processes.messages import ANY_CHECK, Offer
from warpstore.runtime import doorbell

if TYPE_CHECKING:
    from warpstore.checker.session import Check


class Coordinator:
    """There is one a process, and no thread: events wait in the journal until it is polled."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._journal: Journal | None = None
        self._numbers = itertools.count(ANY_CHECK + 1)
        self._offers: dict[int, str] = {}
        self._checks: dict[int, Check] = {}
        self._exports: list[environment.Change] = []
        # The descendants that are older than the offers and have not joined.
        self._strangers: set[int] = set()
        # The descendants that have joined, each with the libraries' launches that it cannot see.
        self._workers: dict[int, list[str]] = {}
        # What workers have forked. A daemon can be an orphan before it has joined.
        self._forks: set[int] = set()

    def open(self, check: Check) -> None:
        with self._lock:
            number = next(self._numbers)
            self._checks[number] = check
            try:
                self._offer(number)
            except BaseException:
                self._withdraw(number)
                raise

    def update(self, check: Check) -> None:
        """Offer a check again, since its seed has changed."""
        with self._lock:
            self._offer(self._number_of(check))

    def close(self, check: Check) -> None:
        """Give a check its last events, and the gaps for launches that no event would tell of."""
        with self._lock:
            self._withdraw(self._number_of(check))
            for pid in self._strangers - self._workers.keys():
                if procfs.has_cuda_context(pid):
                    doubt = "is older than the check, and its launches on the GPU cannot be seen"
                    check.doubts[f"{procfs.describe(pid)} {doubt}"] = None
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
        """Publish the offers, and hand the events so far to their checks."""
        self._exchange(is_late=False)

    def after_fork(self) -> None:
        """Make a forked child a worker of the checks that it was a part of."""
        was_offering = bool(self._offers)
        if self._journal is not None:
            self._journal.close()
        Coordinator.__init__(self)  # the variables stay, for the child's own children
        if was_offering:
            discovery.join_ancestors()

    def _exchange(self, *, is_late: bool) -> None:
        """`is_late` says that the launches so far belong to checks that have all ended."""
        with self._lock:
            if self._journal is None:
                return
            events = self._journal.exchange([self._offers[each] for each in sorted(self._offers)])
            for pid in self._journal.take_complaints():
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
                    check.hear(Origin(pid, name), kind, details)

    def _offer(self, number: int) -> None:
        journal = self._journal = self._journal or Journal()
        is_first, check = not self._offers, self._checks[number]
        offer = Offer(number, check.thread, check.options, check.supervises, check.seed)
        self._offers[number] = json.dumps(offer)
        if is_first:
            self._exports = environment.export(journal.address)
            _forkserver_config()[__name__] = _Invitation()
        self._exchange(is_late=is_first)
        if is_first:
            self._strangers = procfs.descendants()
            for pid in self._strangers:
                doorbell.ring(pid)

    def _withdraw(self, number: int) -> None:
        self._offers.pop(number, None)
        try:
            self.poll()
        finally:
            self._checks.pop(number, None)
            if not self._offers:
                environment.undo(self._exports)
                self._exports = []
                _forkserver_config().pop(__name__, None)

    def _number_of(self, check: Check) -> int:
        return next(number for number, each in self._checks.items() if each is check)


class _Invitation:
    """Unpickled in a new worker, it makes that process join."""

    def __reduce__(self) -> tuple[object, tuple[()]]:
        return discovery.join_ancestors, ()


def _forkserver_config() -> dict[str, object]:
    """Return what each new Process copies, and is pickled with for its worker.

    A server that is older than the check gives its workers the environment that it had then.
    """
    if "multiprocessing.forkserver" not in sys.modules:
        return {}
    config: dict[str, object] = sys.modules["multiprocessing"].current_process()._config
    return config


coordinator = Coordinator()
os.register_at_fork(after_in_child=coordinator.after_fork)
