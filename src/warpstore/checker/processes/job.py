"""A program that `warpstore check` runs, with every process that it starts."""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from warpstore.checker.processes import procfs

_SET_PARENT_DEATH_SIGNAL, _SET_SUBREAPER, _GET_SUBREAPER = 1, 36, 37
# How long to wait for processes that outlive the program, and for those that stay idle.
_LINGER_SECONDS, _IDLE_SECONDS = 60.0, 5.0
_POLL_SECONDS = 0.05

_prctl = ctypes.CDLL(None).prctl


class Job:
    def __init__(self, process: subprocess.Popen[bytes], others: Collection[int]) -> None:
        self._process, self._others = process, others
        self.pid = process.pid

    def wait(self, step: Callable[[], None]) -> int:
        """Call `step` until the program and its children end, and return the program's status.

        A signal gives 128 plus its number, as in a shell. Children that outlast the wait remain in
        `running()`.
        """
        reaped = time.monotonic()
        while self._process.poll() is None:
            step()
            if time.monotonic() > reaped + 1:
                self._reap()
                reaped = time.monotonic()
        self._wait_for_children(step)
        status = self._process.returncode
        return status if status >= 0 else 128 - status

    @property
    def was_interrupted(self) -> bool:
        """Whether SIGINT ended the program, as it does after an uncaught KeyboardInterrupt."""
        return self._process.returncode == -signal.SIGINT

    def running(self) -> set[int]:
        # Look twice: a child is reparented when its parent exits, and one scan can miss it.
        return procfs.with_descendants(self._reap()) or procfs.with_descendants(self._reap())

    def interrupt(self, number: int, *, but: Collection[int] = ()) -> None:
        """Signal the processes. One with no handler gets SIGINT, on which Python cleans up."""
        for pid in self.running().difference(but):
            if found := procfs.status(pid):
                ignores_sigint = found.ignored_signals >> (signal.SIGINT - 1) & 1
                other = signal.SIGTERM if ignores_sigint else signal.SIGINT
                with contextlib.suppress(OSError):
                    os.kill(pid, number if found.caught_signals >> (number - 1) & 1 else other)

    def kill(self) -> None:
        deadline = time.monotonic() + _IDLE_SECONDS  # one may be stuck in a driver
        while (running := self.running()) and time.monotonic() < deadline:
            for pid in running:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)
        self._reap()

    def _wait_for_children(self, step: Callable[[], None]) -> None:
        waited = idle = 0.0
        ticks = None
        while (running := self.running()) and waited < _LINGER_SECONDS and idle < _IDLE_SECONDS:
            until = time.monotonic() + _POLL_SECONDS
            while time.monotonic() < until:  # a long step serves a call, so is not idle time
                step()
            before, ticks = ticks, {p: (s := procfs.status(p)) and s.cpu_ticks for p in running}
            waited += _POLL_SECONDS
            idle = idle + _POLL_SECONDS if ticks == before else 0

    def _reap(self) -> set[int]:
        """Reap the orphans that have exited, and return our children that belong to the job."""
        self._process.poll()
        children = procfs.own_children().difference(self._others)
        for pid in children - {self.pid}:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        return children


@contextlib.contextmanager
def started(command: Sequence[str], environment: Mapping[str, str]) -> Iterator[Job]:
    """Start a program with this process's standard streams. An exception kills the whole job."""
    was_subreaper = ctypes.c_int()
    _prctl(_GET_SUBREAPER, ctypes.byref(was_subreaper), 0, 0, 0)
    _prctl(_SET_SUBREAPER, 1, 0, 0, 0)  # so that orphans become our children
    try:
        others = procfs.own_children()
        process = subprocess.Popen(
            command, env=environment, close_fds=False, preexec_fn=_die_with_parent
        )
        job = Job(process, others)
        try:
            yield job
        except BaseException:
            job.kill()
            raise
    finally:
        _prctl(_SET_SUBREAPER, was_subreaper.value, 0, 0, 0)


def _die_with_parent() -> None:
    """Have the program killed when the command dies."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
