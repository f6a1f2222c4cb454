"""The descendant's side: checks its own launches, and reports them to its ancestors' checks."""

import _thread
import contextlib
import dataclasses
import itertools
import os
import sys
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

from warpstore.checker import plugins, routing, uncaught
from warpstore.checker.findings import Finding
from warpstore.checker.processes import procfs
from warpstore.checker.processes.journal import Address, Link
from warpstore.checker.processes.messages import ANY_CHECK, PublishedCheck, parse_checks
from warpstore.checker.session import Check
from warpstore.runtime import observer

_joins = itertools.count()
_owners: dict[Address, "_Owner"] = {}
_active_plugins = contextlib.ExitStack()
# The reasons why some library's launches cannot be intercepted in this process.
_coverage_gaps: list[str] = []


def join(links: Iterable[Link]) -> None:
    """Report to these owners' checks, present and future, for the rest of this process's life."""
    for link in links:
        _owners.setdefault(link.address, _Owner(link))
    if not next(_joins):
        routing.inherited.append(_inherited_checks)
        observer.installed.insert(0, routing.Router())
        uncaught.observe(_report_uncaught)
        for plugin in plugins.registered:
            _active_plugins.enter_context(plugin(_add_coverage_gap))
    _announce()


class RemoteCheck(Check):
    """A proxy for a check in an ancestor process, which forwards each event as it happens."""

    def __init__(self, link: Link, published: PublishedCheck) -> None:
        super().__init__(published.options)
        self.supervises, self.seed, self.thread = (
            published.supervises,
            published.seed,
            published.thread,
        )
        self._link, self._number = link, published.number

    def send_event(self, kind: str, *details: object) -> None:
        _send(self._link, self._number, kind, *details)

    def add_gap(self, gap: str) -> None:
        self.send_event("gap", gap)

    def record(self, findings: Sequence[Finding], gaps: Sequence[str]) -> list[Finding]:
        self.send_event("launch", [dataclasses.asdict(each) for each in findings], list(gaps))
        return super().record(findings, gaps)  # for the RaceError of stop_at_first

    def stop_program(self, reason: str, *, stuck: bool = False) -> BaseException:
        if threading.current_thread() is not threading.main_thread():
            _thread.interrupt_main()
        return super().stop_program(reason, stuck=stuck)


class _Owner:
    """An ancestor process that has, or has had, open checks."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._known: tuple[bytes, list[RemoteCheck]] = b"", []

    def checks(self) -> list[Check]:
        """Return its open checks. Those of the thread that started this process hide the rest."""
        text, checks = self._known
        if (current := self.link.read_checks()) != text:
            checks = [RemoteCheck(self.link, each) for each in parse_checks(current)]
            if len({each.thread for each in checks}) > 1:
                checks = routing.of_thread(checks, self._starting_thread(checks))
            self._known = current, checks
        return [*checks]

    def _starting_thread(self, checks: Sequence[Check]) -> int | None:
        lineage = {os.getpid(), *(pid for pid, _ in procfs.ancestors())}
        owner, threads = self.link.address.pid, {each.thread for each in checks}
        return next(
            (each for each in threads if lineage & procfs.thread_children(owner, each)), None
        )


def _inherited_checks() -> list[Check]:
    owners = sorted(_owners.copy().items())
    return [*itertools.chain.from_iterable(owner.checks() for _, owner in owners)]


def _send(link: Link, number: int, kind: str, *details: object) -> None:
    link.append([number, [os.getpid(), _process_name()], kind, *details])


def _process_name() -> str:
    """Return a name that the user will recognise: a rank, a worker's name, or the script's."""
    names = [f"rank {os.environ['RANK']}"] if "RANK" in os.environ else []
    multiprocessing = sys.modules.get("multiprocessing.process")
    if multiprocessing and multiprocessing.parent_process():
        names.append(multiprocessing.current_process().name)
    script = Path(sys.argv[0]).name if sys.argv else ""
    return ", ".join(names) or script.removeprefix("-c")


def _announce() -> None:
    for owner in _owners.copy().values():
        _send(owner.link, ANY_CHECK, "joined", *_coverage_gaps)


def _add_coverage_gap(gap: str) -> None:
    _coverage_gaps.append(gap)
    _announce()


def _report_uncaught(kind: str, message: str) -> None:
    for check in routing.recipients():
        if isinstance(check, RemoteCheck):
            check.send_event("uncaught", kind, message)


def _announce_children() -> None:
    children = procfs.thread_children(os.getpid(), threading.get_native_id())
    for owner in _owners.copy().values():
        _send(owner.link, ANY_CHECK, "forked", *children)


def _after_fork() -> None:
    for address, owner in _owners.items():  # another thread may have held a RemoteCheck's lock
        _owners[address] = _Owner(owner.link)
    _announce()


os.register_at_fork(after_in_parent=_announce_children, after_in_child=_after_fork)
