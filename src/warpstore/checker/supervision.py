"""The check of a whole program: its schedules, the ways it can end, and the verdict."""

import dataclasses
import math
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from warpstore.checker import text
from warpstore.checker.findings import Finding
from warpstore.checker.options import Options
from warpstore.checker.session import Check, Tell, unchecked
from warpstore.checker.settings import Settings
from warpstore.devices import hook
from warpstore.errors import Error, KernelError, RaceError

CLEAN, RACES, UNCHECKED, PROGRAM_FAILED = range(4)


class _Abandoned(BaseException):
    """Ends the program. It is no Exception, so that the program's own handlers let it pass."""


class Supervisor(Check):
    """It hears of every launch, also of those that a check inside the program gets."""

    def __init__(
        self, options: Options, say: Callable[[str], None], on_stuck: Callable[[], None]
    ) -> None:
        """`on_stuck` is called when a GPU is left with a kernel that may never end."""
        super().__init__(options._replace(raises=False))
        self._say, self._on_stuck = say, on_stuck
        self._seed: int | None = None
        self._raced = self._program_failed = self._cut_short = False

    def run(
        self, prepare: Callable[[], Callable[[], int]], seeds: Iterable[int | None] = (None,)
    ) -> None:
        """Runs the program that `prepare` gives once a seed. None leaves it its own seeds."""
        try:
            with self, self._interruptible():
                program = prepare()
                for self._seed in seeds:
                    self._run_once(program)
                    if self._cut_short:
                        break
        except RaceError:
            self._cut("the program was stopped at its first race")
        except _Abandoned:
            self._cut_short = True
        except KeyboardInterrupt:
            self._cut("the run was interrupted")
        except (Error, OSError, ValueError) as error:
            self._say(str(error))
            self._cut("the program could not be built or run")
        except Exception:
            # Left to Python, a fault of ours would exit with the status for races.
            self._say(traceback.format_exc().rstrip())
            self._cut("the checker failed")
        if not self.report.launches and not self._cut_short:
            filtered = self.options.kernels != Options().kernels
            none = "no kernel that matches was launched" if filtered else "nothing was launched"
            self._cut("no launch was checked" if self.report.gaps else none)

    def status(self, *, allow_incomplete: bool) -> int:
        if self.failed or self._raced:
            return RACES
        if self._program_failed:
            return PROGRAM_FAILED
        if self._cut_short or not (self.report.complete or allow_incomplete):
            return UNCHECKED
        return CLEAN

    def miss(self, kernel: str, error: Exception, owner: Check) -> None:
        super().miss(kernel, error, owner)
        if self.options.selects(kernel):
            self.add_gap(unchecked(kernel, error))

    def record(self, findings: Sequence[Finding], gaps: Sequence[str]) -> list[Finding]:
        news = super().record(findings, gaps)
        for finding in news:
            self._say(f"found {text.printable(text.headline(finding))}")
        return news

    @contextmanager
    def oversee(
        self, request: hook.Request, settings: Settings, tell: Tell, owner: Check
    ) -> Iterator[Callable[[], None]]:
        if self._seed is not None:
            request = request._replace(launch=dataclasses.replace(request.launch, seed=self._seed))
        timeout = settings.timeout or self.options.settings.timeout
        settings = settings._replace(timeout=timeout)
        overheard: list[Finding] = []

        def tell_both(findings: Sequence[Finding], gaps: Sequence[str]) -> None:
            tell(findings, gaps)
            if owner is not self and self.options.selects(request.kernel._name):
                overheard.extend(each for each in findings if not owner.suppresses(each))
                self.record(overheard, gaps)

        deadline = math.inf
        try:
            with super().oversee(request, settings, tell_both, owner) as start:
                deadline = time.monotonic() + (timeout or math.inf)
                yield start
        except KeyboardInterrupt:
            self._leave_running(request)
            raise
        except KernelError as error:
            if time.monotonic() < deadline or "timed out" not in str(error):
                # The program may well ignore it, and exit with 0.
                self._fail(f"a launch of {request.kernel._name} failed")
                raise
            self._say(str(error))
            self._cut("the program was stopped when a launch passed the timeout")
            self._leave_running(request)
            raise _Abandoned from error
        except ValueError as error:
            # A refusal, which the program may expect.
            self.add_gap(unchecked(request.kernel._name, error))
            raise
        except Exception as error:
            self._cut(unchecked(request.kernel._name, error))
            raise
        self.stop_if_asked(overheard)

    def _run_once(self, program: Callable[[], int]) -> None:
        schedule = "" if self._seed is None else f" with seed {self._seed}"
        try:
            status = program()
        except RaceError:
            if self.options.stop_at_first and self.failed:
                raise
            # The program's own check, whose findings are here already. It may be the stricter.
            self._raced |= bool(self.report.findings)
            self._fail(f"the program raised RaceError{schedule}")
        except KernelError as error:
            self._fail(f"the program failed{schedule}: {error}")
        else:
            if status:
                self._fail(f"the program exited with status {status}{schedule}")

    def _fail(self, message: str) -> None:
        self._say(message)
        # After an interruption or an unchecked launch, the fault may not be its own.
        self._program_failed |= not self._cut_short

    def _cut(self, reason: str) -> None:
        self._cut_short = True
        self.add_gap(reason)

    def _leave_running(self, request: hook.Request) -> None:
        if request.kernel._device.name != "cpu":
            self._on_stuck()

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Notes the signal, since a script can catch the exception or exit with any status."""

        def interrupt(number: int, frame: FrameType | None) -> None:
            self._cut("the run was interrupted")
            raise KeyboardInterrupt

        numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
        heeded = [each for each in numbers if signal.getsignal(each) != signal.SIG_IGN]
        handlers = {number: signal.signal(number, interrupt) for number in heeded}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


def schedules(first: int | None, count: int) -> Iterator[int | None]:
    """With no first seed, the first run is the plain one, in which a script's own seeds hold."""
    yield first
    yield from range((first or 0) + 1, (first or 0) + count)
