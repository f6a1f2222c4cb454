"""`warpstore.check`."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from warpstore.checker.companions import companions
from warpstore.checker.findings import Finding
from warpstore.checker.options import Options, validated
from warpstore.checker.report import Report
from warpstore.checker.settings import Settings
from warpstore.checker.text import printable
from warpstore.devices import hook
from warpstore.errors import RaceError

Launching = AbstractContextManager[Callable[[], None]]
Tell = Callable[[Sequence[Finding], Sequence[str]], None]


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

    On a GPU, that takes in Numba's, CuPy's and Triton's launches of your own kernels.

    Leaving raises RaceError if `raises` and there are errors, or warnings under `strict`.
    `stop_at_first` raises it from the launch that found one. `kernels` are globs of the names to
    check, and `suppress` holds entries such as "scan.cu:12" or "missing-lock queue.cuh".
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


class Check:
    """The launch hook of one `with` block."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.report = Report()
        self._lock = threading.RLock()
        self._running: set[object] = set()
        self._thread: threading.Thread | None = None
        self._companions = ExitStack()

    def __enter__(self) -> Report:
        self._thread = threading.current_thread()
        for companion in companions:
            self._companions.enter_context(companion(self))
        hook.installed.append(self)
        return self.report

    def __exit__(self, kind: object, leaving: BaseException | None, traceback: object) -> None:
        hook.installed.remove(self)
        self._companions.close()
        if self._running:
            self.add_gap("a launch was still running on another thread when the check ended")
        if leaving is not None:
            self._annotate(leaving)
        elif self.options.raises and self.failed:
            raise self._error()
        elif self.options.raises and not self.report.complete:
            gaps = printable("; ".join(self.report.gaps))
            warnings.warn(f"the race check is incomplete: {gaps}", RuntimeWarning, stacklevel=2)

    def __call__(self, request: hook.Request) -> Launching:
        chosen = check_for(request.kernel._name)
        return chosen._launch(request) if chosen else hook.unhooked(request)

    @property
    def failed(self) -> bool:
        return any(map(self._fails, self.report.findings))

    def add_gap(self, gap: str) -> None:
        with self._lock:
            self.report._add_gap(gap)

    def miss(self, kernel: str, error: Exception, owner: "Check") -> None:
        """Notes a launch for `owner` that goes past the hook. The outermost check is asked."""
        owner.add_gap(unchecked(kernel, error))

    def record(self, findings: Sequence[Finding], gaps: Sequence[str]) -> list[Finding]:
        """Adds one launch to the report, and gives the findings that are news."""
        news = []
        with self._lock:
            self.report._launches += 1
            for gap in gaps:
                self.report._add_gap(gap)
            for finding in findings:
                if self.suppresses(finding):
                    self.report._add_suppressed(finding)
                elif self.report._add(finding):
                    news.append(finding)
        return news

    def suppresses(self, finding: Finding) -> bool:
        return any(entry.matches(finding) for entry in self.options.suppress)

    def stop_if_asked(self, findings: Sequence[Finding]) -> None:
        if self.options.stop_at_first and any(
            self._fails(finding) and not self.suppresses(finding) for finding in findings
        ):
            raise self._error()

    def oversee(
        self, request: hook.Request, settings: Settings, tell: Tell, owner: "Check"
    ) -> Launching:
        """Runs a launch for `owner`: this check, or one inside it. The outermost is asked."""
        # The engine is slow to import, and most programs never check.
        from warpstore.checker import engine

        return engine.checked_launch(request, settings, tell)

    @contextmanager
    def _launch(self, request: hook.Request) -> Iterator[Callable[[], None]]:
        told: list[Sequence[Finding]] = []

        def tell(findings: Sequence[Finding], gaps: Sequence[str]) -> None:
            told.append(findings)
            self.record(findings, gaps)

        outermost = (*open_checks(), self)[0]
        self._running.add(tell)
        try:
            with outermost.oversee(request, self.options.settings, tell, self) as start:
                yield start
        except Exception as error:
            if not told:  # the caller may carry on
                self.add_gap(unchecked(request.kernel._name, error))
            raise
        finally:
            self._running.remove(tell)
        self.stop_if_asked([finding for findings in told for finding in findings])

    def _fails(self, finding: Finding) -> bool:
        return self.options.strict or finding.severity == "error"

    def _error(self) -> RaceError:
        error = RaceError(str(self.report))
        vars(error)["report"] = self.report
        return error

    def _annotate(self, leaving: BaseException) -> None:
        if not self.report.findings or getattr(leaving, "report", None) is self.report:
            return
        leaving.add_note(str(self.report))
        # Python prints no notes on the way out.
        if isinstance(leaving, SystemExit) and self.options.raises and self.failed:
            warnings.warn(str(self.report), RuntimeWarning, stacklevel=3)


def open_checks() -> list[Check]:
    return [each for each in hook.installed.copy() if isinstance(each, Check)]


def check_for(kernel: str) -> Check | None:
    """A thread's own innermost check gets its launch, though another's may be newer."""
    checks = open_checks()
    own = [each for each in checks if each._thread is threading.current_thread()]
    return next((each for each in (own or checks)[-1:] if each.options.selects(kernel)), None)


def unchecked(kernel: str, error: Exception) -> str:
    reason = str(error).partition("\n")[0] or type(error).__name__
    return f"a launch of {kernel} could not be checked: {reason}"
