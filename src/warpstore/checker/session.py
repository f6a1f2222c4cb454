"""`warpstore.check`, and the state of one open check."""

import functools
import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any

from warpstore.checker import failures, plugins, routing, spare_memory
from warpstore.checker.findings import Finding, Origin
from warpstore.checker.memory import shadows
from warpstore.checker.options import Options, validated
from warpstore.checker.processes import procfs, stragglers
from warpstore.checker.processes.coordinator import coordinator
from warpstore.checker.processes.messages import parse_finding
from warpstore.checker.repeats import Repeats
from warpstore.checker.report import Report, results_of
from warpstore.checker.text import in_process, printable
from warpstore.errors import KernelError, RaceError
from warpstore.runtime import observer

if TYPE_CHECKING:
    from warpstore.runtime.caller import Caller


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
    """Check every kernel launch inside a `with` block for data races.

    This covers the launches of child processes, of threads that have no check of their own, and on
    a GPU those of your own Numba, CuPy and Triton kernels. A checked launch waits for its kernel,
    unless its verdict is known beforehand, from a proof or from an earlier launch.

    Args:
        strict: Treat warnings as errors.
        raises: Raise or warn as the block ends. If False, only the report has the outcome.
        kernels: A glob, or several, of the kernel names to check. None checks all kernels.
        suppress: Findings to leave out, such as "scan.cu:12" or "missing-lock queue.cuh".
        stop_at_first: Raise RaceError from the first launch that has an error.
        granularity: The bytes that count as one location: a power of two up to 128. A larger value
            needs less shadow memory, but can report neighbouring accesses as a race.
        locks: Infer locks from atomics, and report data that they guard inconsistently.
        warps: Report races between lanes of one warp, which lack a `__syncwarp`.
        memory: The most device memory for checking one launch, in bytes or as in "4GiB". It must
            be at least 1 MiB. None sizes it for each launch, up to 16 GiB.
        timeout: The seconds after which a checked launch raises KernelError. None sets no limit.

    Returns:
        A context manager whose value is the Report. The report is final when the block has ended.

    Raises:
        TypeError: An option has the wrong type.
        ValueError: An option is out of range, or a `suppress` entry is malformed.
        RaceError: As the block ends, if the report has an error, or a warning under `strict`.
        Exception: As the block ends with no race, the error of a failed kernel that no call has
            raised, such as IndexError or KernelError.

    Warns:
        RuntimeWarning: As the block ends, if the report has gaps, so a race may have been missed.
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
    """Ends a program that `warpstore check` is stopping. `except Exception` does not catch it."""


class Check(routing.Router):
    """One `with` block. It observes launches, and collects events from this process and others."""

    # A supervisor also records the launches that go to a nested check, and can set their seed.
    supervises = False
    seed: int | None = None
    # How long closing waits for a sleeping child process.
    sleep_seconds = 0.0

    def __init__(self, options: Options, *, expects_launches: bool = True) -> None:
        self.options = options
        self.report = Report()
        self.repeats = Repeats()
        self.thread = 0
        # Messages about failed kernels whose errors no call has raised.
        self.failures: dict[str, None] = {}
        # Gaps about work that may have had no launch. A test that launches nothing omits them.
        self.tentative_gaps: dict[str, None] = {}
        self._expects_launches = expects_launches
        self._lock = threading.RLock()
        self._running: dict[tuple[int | None, int], tuple[Origin | None, str]] = {}
        self._child_errors: dict[tuple[int | None, str], list[str]] = {}  # by process and device
        # The threads that have launched under this check. It answers for their errors.
        self._callers: weakref.WeakSet[Caller] = weakref.WeakSet()
        self._pid = os.getpid()
        self._earlier_processes = frozenset[int]()
        self._active_plugins = ExitStack()

    def __enter__(self) -> Report:
        self.thread, self._pid = threading.get_native_id(), os.getpid()
        self._earlier_processes = procfs.processes()
        with ExitStack() as stack:
            for plugin in plugins.registered:
                stack.enter_context(plugin(self.add_gap))
            coordinator.open(self)
            self._active_plugins = stack.pop_all()
        routing.local.append(self)
        observer.installed.append(self)
        return self.report

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        if os.getpid() != self._pid:
            self.add_gap(f"this process was forked from {self._pid}, which has the report")
            return
        self._close(wait=exception is None or isinstance(exception, SystemExit))
        kernel_error = self._collect_errors(consume=exception is None and self.options.raises)
        self._add_last_gaps()
        if exception is not None:
            self._annotate(exception)
        elif not self.options.raises:
            return
        elif self.failed:
            raise self._error() from kernel_error
        elif self.failures:
            raise kernel_error or KernelError("; ".join(self.failures))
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
        """Add one launch to the report, and return the findings that are new."""
        added = []
        with self._lock:
            results_of(self.report).launches += 1
            for gap in gaps:
                results_of(self.report).add_gap(gap)
            for finding in findings:
                if self.suppresses(finding):
                    results_of(self.report).add_suppressed(finding)
                elif results_of(self.report).add(finding):
                    added.append(finding)
        return added

    def note_caller(self, caller: "Caller") -> None:
        """Record that a thread of this process is starting a launch."""
        if caller not in self._callers:
            with self._lock:
                self._callers.add(caller)

    def send_event(self, kind: str, *details: object) -> None:
        """Deliver an event from this process to the check."""
        self.handle_event(None, kind, details)

    def handle_event(self, origin: Origin | None, kind: str, details: Sequence[Any]) -> None:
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
                case "errors unraised", device, messages:
                    self._child_errors[pid, device] = [
                        _unraised_message(where, m) for m in messages
                    ]
                case "error lost", message:
                    self.failures[_unraised_message(where, message)] = None
                case "uncaught", "kernel", message:
                    self.failures[f"a kernel's error was not handled{where}: {message}"] = None
                case "uncaught", "race", _:
                    self.tentative_gaps[f"a RaceError cut the work short{where}"] = None
                case "uncaught", _, message:
                    self.tentative_gaps[f"an error cut the work short{where}: {message}"] = None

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

        `stuck` means that a kernel which may never finish is still running on a GPU.
        """
        self.send_event("stop", reason)
        if stuck:
            self.send_event("stuck")
        return Stopped(1)

    def _close(self, *, wait: bool) -> None:
        """Stop intercepting launches. With `wait`, first wait for the block's child processes."""
        started = functools.partial(coordinator.started_since, self._earlier_processes)
        try:
            left = stragglers.wait(started, self._launching, self.sleep_seconds) if wait else ()
            for pid in left:
                self.tentative_gaps[
                    f"{procfs.describe(pid)} was still at work when the check ended"
                ] = None
        finally:
            observer.installed.remove(self)
            routing.local.remove(self)
            if not observer.installed:
                shadows.forget()
            if not routing.local:
                spare_memory.free()
            with self._active_plugins:
                coordinator.close(self)

    def _launching(self) -> set[int]:
        coordinator.poll()
        with self._lock:
            return {pid for pid, _ in self._running if pid}

    def _collect_errors(self, *, consume: bool) -> Exception | None:
        """Add the unraised errors to `failures`. With `consume`, return this process's first."""
        with self._lock:
            callers = list(self._callers)
        own = (
            failures.unraised()
            if self.supervises
            else failures.unraised_by(callers, consume=consume)
        )
        with self._lock:
            for error in own:
                self.failures[_unraised_message("", failures.first_line(error))] = None
            for messages in self._child_errors.values():
                self.failures |= dict.fromkeys(messages)
        return own[0] if own and consume else None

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
            for gap in self.tentative_gaps:
                self.add_gap(gap)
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

    def _annotate(self, exception: BaseException) -> None:
        """Attach the report to an exception that is leaving the block."""
        has_results = self.report.findings or self.failures
        if not has_results or getattr(exception, "report", None) is self.report:
            return
        exception.add_note(str(self.report))
        # Python prints no notes for SystemExit, and would exit with 0.
        is_bad = self.failed or self.failures
        if isinstance(exception, SystemExit) and self.options.raises and is_bad:
            exception.code = exception.code or 1
            warnings.warn(str(self.report), RuntimeWarning, stacklevel=3)


def _unraised_message(where: str, message: str) -> str:
    return f"a kernel failed{where}, and no call raised its error: {message}"
