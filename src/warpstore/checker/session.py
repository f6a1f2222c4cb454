"""`warpstore.check`."""

import functools
import os
import threading
import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from warpstore.checker import failures, routing
from warpstore.checker.findings import Finding, Origin
from warpstore.checker.options import Options, validated
from warpstore.checker.plugins import companions
from warpstore.checker.processes import procfs, stragglers
from warpstore.checker.processes.coordinator import coordinator
from warpstore.checker.processes.messages import parse_finding
from warpstore.checker.report import Report, results_of
from warpstore.checker.text import in_process, printable
from warpstore.errors import KernelError, RaceError
from warpstore.runtime import observer


def check(
    *,
    strict: bool = False,
    raises: bool = True,
    kernels: str | Iterable[str] | None = None,
    suppress: str | Iterable[str] = (),
    stop_at_first: bool = False,
    granularity: int = 1,
    locks: bool = True,
    warps: bool = True,
    memory: int | str | None = None,
    timeout: float | None = None,
) -> AbstractContextManager[Report, None]:
    """Check every launch inside a `with` block for races, and give the report.

    That takes in the launches of child processes, and on a GPU those of your own Numba, CuPy and
    Triton kernels.

    If `raises`, leaving raises RaceError for errors, or for warnings under `strict`, and otherwise
    the error of a kernel that failed, if no call has raised it.
    `stop_at_first` raises RaceError from the launch that found one. `kernels` are globs of the
    names to check, and `suppress` holds entries such as "scan.cu:12" or "missing-lock queue.cuh".
    `granularity` and `memory` are in bytes, and `timeout` is in seconds a launch.
    """
    options = validated(
        strict=strict,
        raises=raises,
        kernels=kernels,
        suppress=suppress,
        stop_at_first=stop_at_first,
        granularity=granularity,
        locks=locks,
        warps=warps,
        memory=memory,
        timeout=timeout,
    )
    return Check(options)


class Stopped(SystemExit):
    """Ends a program that the command has seen enough of. Its own handlers let this pass."""


class Check(routing.Router):
    """One `with` block: its launch hook, and what it has heard from this process and others."""

    # A supervisor also hears of the launches that a check inside it gets, and can set their seed.
    supervises = False
    seed: int | None = None
    # How long the end waits for a child that sleeps.
    sleep_seconds = 0.0

    def __init__(self, options: Options, *, expects_launches: bool = True) -> None:
        self.options = options
        self.report = Report()
        self.thread = 0
        # What is known of the kernels that failed, with errors that no call has raised.
        self.failures: dict[str, None] = {}
        # Gaps about work that may have held no launch, of which a test with none is not told.
        self.doubts: dict[str, None] = {}
        self._expects_launches = expects_launches
        self._lock = threading.RLock()
        self._running: dict[tuple[int | None, int], tuple[Origin | None, str]] = {}
        self._waiting_errors: dict[tuple[int | None, str], str] = {}
        self._pid = os.getpid()
        self._earlier_processes = frozenset[int]()
        self._companions = ExitStack()

    def __enter__(self) -> Report:
        self.thread, self._pid = threading.get_native_id(), os.getpid()
        self._earlier_processes = procfs.processes()
        with ExitStack() as stack:
            for companion in companions:
                stack.enter_context(companion(self.add_gap))
            coordinator.open(self)
            self._companions = stack.pop_all()
        routing.local.append(self)
        observer.installed.append(self)
        return self.report

    def __exit__(self, kind: object, leaving: BaseException | None, traceback: object) -> None:
        if os.getpid() != self._pid:
            self.add_gap(f"this process was forked from {self._pid}, which has the report")
            return
        self._close(wait=leaving is None or isinstance(leaving, SystemExit))
        own_error = self._collect_errors(take=leaving is None and self.options.raises)
        self._add_last_gaps()
        if leaving is not None:
            self._annotate(leaving)
        elif not self.options.raises:
            return
        elif self.failed:
            raise self._error() from own_error
        elif self.failures:
            raise own_error or KernelError("; ".join(self.failures))
        elif not self.report.complete:
            gaps = printable("; ".join(self.report.gaps))
            warnings.warn(f"the race check is incomplete: {gaps}", RuntimeWarning, stacklevel=2)

    @property
    def failed(self) -> bool:
        return any(map(self._fails, self.report.findings))

    def add_gap(self, gap: str) -> None:
        with self._lock:
            results_of(self.report).add_gap(gap)

    def record(self, findings: Sequence[Finding], gaps: Sequence[str]) -> list[Finding]:
        """Add one launch to the report, and return the findings that are news."""
        news = []
        with self._lock:
            results_of(self.report).launches += 1
            for gap in gaps:
                results_of(self.report).add_gap(gap)
            for finding in findings:
                if self.suppresses(finding):
                    results_of(self.report).add_suppressed(finding)
                elif results_of(self.report).add(finding):
                    news.append(finding)
        return news

    def tell(self, kind: str, *details: object) -> None:
        """Give the check an event of this process."""
        self.hear(None, kind, details)

    def hear(self, origin: Origin | None, kind: str, details: Sequence[Any]) -> None:
        """Act on an event. Its origin is None if it is from this process."""
        pid, where = origin and origin.pid, in_process(origin)
        event: list[Any] = [kind, *details]
        with self._lock:
            match event:
                case "began", number, kernel:
                    self._running[pid, number] = origin, kernel
                case "ended", number:
                    self._running.pop((pid, number), None)
                case "launch", findings, gaps:
                    self.record([parse_finding(each, origin) for each in findings], gaps)
                case "gap", gap:
                    self.add_gap(gap)
                case "error waiting", device, message if pid:  # ours are collected at the end
                    self._waiting_errors[pid, device] = _unseen(where, message)
                case "error raised", device:
                    self._waiting_errors.pop((pid, device), None)
                case "error lost", device, message:
                    self._waiting_errors.pop((pid, device), None)
                    self.failures[_unseen(where, message)] = None
                case "uncaught", "kernel", message:
                    self.failures[f"a kernel's error was not handled{where}: {message}"] = None
                case "uncaught", "race", _:
                    self.doubts[f"a RaceError cut the work short{where}"] = None
                case "uncaught", _, message:
                    self.doubts[f"an error cut the work short{where}: {message}"] = None

    def suppresses(self, finding: Finding) -> bool:
        return any(entry.matches(finding) for entry in self.options.suppress)

    def stop_if_asked(self, findings: Sequence[Finding]) -> None:
        if self.options.stop_at_first and any(
            self._fails(finding) and not self.suppresses(finding) for finding in findings
        ):
            if self.supervises:
                raise self.stop_program("the program was stopped at its first race")
            raise self._error()

    def stop_program(self, reason: str, *, stuck: bool = False) -> BaseException:
        """Tell a supervisor to end the program, and return the exception that ends this process.

        `stuck` says that a GPU is left with a kernel that may never end.
        """
        self.tell("stop", reason)
        if stuck:
            self.tell("stuck")
        return Stopped(1)

    def _close(self, *, wait: bool) -> None:
        """Stop taking launches, after a wait for the processes that the block has started."""
        started = functools.partial(coordinator.started_since, self._earlier_processes)
        try:
            left = stragglers.wait(started, self._launching, self.sleep_seconds) if wait else ()
            for pid in left:
                self.doubts[f"{procfs.describe(pid)} was still at work when the check ended"] = None
        finally:
            observer.installed.remove(self)
            routing.local.remove(self)
            with self._companions:
                coordinator.close(self)

    def _launching(self) -> set[int]:
        coordinator.poll()
        with self._lock:
            return {pid for pid, _ in self._running if pid}

    def _collect_errors(self, *, take: bool) -> Exception | None:
        """Turn the errors that no call has raised into failures. Return this process's if taken."""
        own = failures.collect(take=take)
        with self._lock:
            self.failures |= dict.fromkeys(_unseen("", failures.first_line(each)) for each in own)
            self.failures |= dict.fromkeys(self._waiting_errors.values())
        return own[0] if own and take else None

    def _add_last_gaps(self) -> None:
        for failure in self.failures:
            self.add_gap(failure)
        with self._lock:
            running = list(self._running.values())
        for origin, kernel in running:
            if origin and not procfs.is_alive(origin.pid):
                self.add_gap(f"{origin} ended in the middle of a launch of {kernel}")
            else:
                where = in_process(origin) or " on another thread"
                self.add_gap(f"a launch was still running{where} when the check ended")
        if self.report.launches or self._expects_launches:
            for doubt in self.doubts:
                self.add_gap(doubt)
        if self._expects_launches and not self.report.launches and self.report.complete:
            self.add_gap(self._why_no_launch())

    def _why_no_launch(self) -> str:
        if self.options.kernels == Options().kernels:
            return "nothing was launched"
        return f"no kernel that matches was launched ({', '.join(self.options.kernels)})"

    def _fails(self, finding: Finding) -> bool:
        return self.options.strict or finding.severity == "error"

    def _error(self) -> RaceError:
        error = RaceError(str(self.report))
        vars(error)["report"] = self.report
        return error

    def _annotate(self, leaving: BaseException) -> None:
        has_news = self.report.findings or self.failures
        if not has_news or getattr(leaving, "report", None) is self.report:
            return
        leaving.add_note(str(self.report))
        # Python prints no notes on the way out, and would exit with 0.
        is_bad = self.failed or self.failures
        if isinstance(leaving, SystemExit) and self.options.raises and is_bad:
            leaving.code = leaving.code or 1
            warnings.warn(str(self.report), RuntimeWarning, stacklevel=3)


def _unseen(where: str, message: str) -> str:
    return f"a kernel failed{where}, and no call raised its error: {message}"
