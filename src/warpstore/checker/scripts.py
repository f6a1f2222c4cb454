"""Runs a Python program as a child process, so that the report survives whatever it does."""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from warpstore.checker.processes import job
from warpstore.checker.supervision import Supervisor

_POLL_SECONDS = 0.02
# How long a stopped program may clean up. With a stuck GPU the cleanup may never end.
_UNWINDING_SECONDS, _STUCK_SECONDS = 10.0, 3.0


def command_for(program: Path) -> list[str]:
    """Return the command line for an executable, or for a script under this Python's flags."""
    if program.suffix != ".py":
        return [str(program)]
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # noqa: SLF001
    return [sys.executable, *flags, str(program)]


def run(command: Sequence[str], device_name: str, supervisor: Supervisor) -> int:
    """Run a program to its end, and return its exit status."""
    environment = os.environ | {"WARPSTORE_DEVICE": device_name}
    signals: list[int] = []
    # A signal to the whole process group, as from a terminal, also ends this shell, which reveals
    # it.
    sentinel = subprocess.Popen("read _", shell=True, stdin=subprocess.PIPE)
    with (
        sentinel,
        supervisor.passing_signals_to(signals.append),
        job.started(command, environment) as started,
    ):
        shutdown = _Shutdown(started, supervisor, signals, sentinel)
        status = supervisor.follow(started, shutdown.step)
    if started.was_interrupted and not supervisor.stoppers:
        raise KeyboardInterrupt
    return status


class _Shutdown:
    """Forwards a signal or a stop request to a whole job, and kills the job if it does not end."""

    def __init__(
        self,
        started: job.Job,
        supervisor: Supervisor,
        signals: list[int],
        sentinel: subprocess.Popen[bytes],
    ) -> None:
        self._job, self._supervisor = started, supervisor
        self._signals, self._sentinel = signals, sentinel
        self._is_stopping = False
        self._deadline = math.inf

    def step(self) -> None:
        time.sleep(_POLL_SECONDS)
        if self._supervisor.stoppers and not self._is_stopping:
            self._job.interrupt(signal.SIGINT, but=self._supervisor.stoppers)
            self._is_stopping = True
            self._kill_within(_UNWINDING_SECONDS)
        elif self._signals:
            if not self._group_was_signalled():  # a second signal would cut its cleanup short
                self._job.interrupt(self._signals[0])
            if self._is_stopping:
                self._kill_within(_UNWINDING_SECONDS)
            self._is_stopping = True
            self._signals.clear()  # `timeout` signals both this process and its group
        if self._is_stopping and self._supervisor.is_stuck:
            self._kill_within(_STUCK_SECONDS)
        if time.monotonic() > self._deadline:
            self._job.kill()

    def _kill_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def _group_was_signalled(self) -> bool:
        try:
            return self._sentinel.wait(10 * _POLL_SECONDS) < 0
        except subprocess.TimeoutExpired:
            return False
