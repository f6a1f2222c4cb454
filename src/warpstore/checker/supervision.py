"""The check of a whole program: runs it once per schedule, and works out the exit status."""

import signal
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from warpstore.checker import text
from warpstore.checker.findings import Finding, Origin
from warpstore.checker.options import Options
from warpstore.checker.processes import procfs
from warpstore.checker.processes.coordinator import coordinator
from warpstore.checker.processes.job import Job
from warpstore.checker.session import Check, Stopped
from warpstore.errors import Error, KernelError, UnsupportedInstructionError

CLEAN, RACES, UNCHECKED, PROGRAM_FAILED = range(4)

_INTERRUPTED = "the run was interrupted"
_UNSUPPORTED = "the program needs an instruction that warpstore's CPU device lacks"


class Supervisor(Check):
    """A check that records every launch, including those that go to the program's own checks."""

    supervises = True

    def __init__(
        self, options: Options, say: Callable[[str], None], on_stuck: Callable[[], None]
    ) -> None:
        """`say` prints a message. `on_stuck` is called if this process leaves a GPU kernel hung."""
        super().__init__(options._replace(raises=False), expects_launches=False)
        self._print_message, self._on_stuck = say, on_stuck
        self._raced = self._program_failed = self._stopped_early = False
        self._main_pid: int | None = None
        self._on_signal: Callable[[int], None] | None = None
        # The other processes that have stopped themselves, and whether one has hung a GPU.
        self.stoppers: set[int] = set()
        self.is_stuck = False

    def run(
        self, prepare: Callable[[], Callable[[], int]], seeds: Iterable[int | None] = (None,)
    ) -> None:
        """Run the program that `prepare` returns, once per seed. None keeps the program's seeds."""
        try:
            with self._interruptible(), self:
                program = prepare()
                for self.seed in seeds:
                    coordinator.update(self)
                    self._run_once(program)
                    if self._stopped_early:
                        break
        except Stopped:
            self._stopped_early = True
        except KeyboardInterrupt:
            self._stop_early(_INTERRUPTED)
        except (Error, OSError, ValueError) as error:
            self._print_message(str(error))
            self._stop_early("the program could not be built or run")
        except Exception:
            # An uncaught exception would exit with 1, which is the status for races.
            self._print_message(traceback.format_exc().rstrip())
            self._stop_early("the checker failed")
        self._program_failed |= bool(self.failures) and not self._stopped_early
        if not self.report.launches and not self._stopped_early:
            self._stop_early("no launch was checked" if self.report.gaps else self._why_no_launch())

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        self._close(wait=False)  # `follow` has waited
        self._collect_errors(consume=False)
        self._add_last_gaps()

    def follow(self, job: Job, step: Callable[[], None]) -> int:
        """Call `step` and handle the job's events until it ends, and return its exit status."""

        def step_and_poll() -> None:
            coordinator.poll()
            step()

        self._main_pid = job.pid
        status = job.wait(step_and_poll)
        left = job.running()
        coordinator.poll()
        for pid in sorted(left):
            self.add_gap(f"{procfs.describe(pid)} was still running after the program had ended")
        return status

    @contextmanager
    def passing_signals_to(self, handler: Callable[[int], None]) -> Iterator[None]:
        """Call `handler` on an interrupt in this block, instead of raising KeyboardInterrupt."""
        self._on_signal = handler
        try:
            yield
        finally:
            self._on_signal = None

    def status(self, *, allow_incomplete: bool) -> int:
        if self.failed or self._raced:
            return RACES
        if self._program_failed:
            return PROGRAM_FAILED
        if self._stopped_early or not (self.report.complete or allow_incomplete):
            return UNCHECKED
        return CLEAN

    def record(self, findings: Sequence[Finding], gaps: Sequence[str]) -> list[Finding]:
        added = super().record(findings, gaps)
        for finding in added:
            self._print_message(f"found {text.printable(text.headline(finding))}")
        return added

    def handle_event(self, origin: Origin | None, kind: str, details: Sequence[Any]) -> None:
        if origin and origin.pid == self._main_pid:
            origin = origin._replace(is_main=True)
        where = text.in_process(origin)
        match kind, *details:
            case "say", message:
                self._print_message(message)
            case "trapped", kernel:
                self._fail(f"a launch of {kernel} failed{where}")
            case "cut", reason:
                self._stop_early(reason)
            case ("unsupported",) | ("uncaught", "unsupported", _):
                self._stop_early(_UNSUPPORTED)
            case "stop", reason:
                self._stop_early(reason)
                self.stoppers |= {origin.pid} if origin else set()
            case ("stuck",) if origin:
                self.is_stuck = True
            case ("stuck",):
                self._on_stuck()
            case "uncaught", "race", _:
                # The program's own check, whose findings are here already. It may be stricter.
                self._raced |= bool(self.report.findings)
                self._fail(f"the program raised RaceError{where}")
            case "uncaught", "compile", _:
                self._stop_early(f"a kernel did not compile{where}")
            case _:
                super().handle_event(origin, kind, details)

    def _run_once(self, program: Callable[[], int]) -> None:
        schedule = "" if self.seed is None else f" with seed {self.seed}"
        try:
            status = program()
        except UnsupportedInstructionError as error:
            self._print_message(str(error))
            self._stop_early(_UNSUPPORTED)
        except KernelError as error:
            self._fail(f"the program failed{schedule}: {error}")
        else:
            if status and not self._stopped_early:
                self._fail(f"the program exited with status {status}{schedule}")

    def _fail(self, message: str) -> None:
        self._print_message(message)
        # After an interruption or an unchecked launch, the fault may not be its own.
        self._program_failed |= not self._stopped_early

    def _stop_early(self, reason: str) -> None:
        self._stopped_early = True
        self.add_gap(reason)

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Record interrupts, since a program can catch one or exit with any status."""

        def interrupt(number: int, frame: FrameType | None) -> None:
            self._stop_early(_INTERRUPTED)
            if self._on_signal is None:
                raise KeyboardInterrupt
            self._on_signal(number)

        numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
        handled = [each for each in numbers if signal.getsignal(each) != signal.SIG_IGN]
        handlers = {number: signal.signal(number, interrupt) for number in handled}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


def schedules(first: int | None, count: int) -> Iterator[int | None]:
    """Yield the seed of each run. A `first` of None keeps a script's own seeds for that run."""
    yield first
    yield from range((first or 0) + 1, (first or 0) + count)
