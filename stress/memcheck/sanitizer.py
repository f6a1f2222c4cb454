"""Runs a Python process under `compute-sanitizer`."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

OPTIONS = {
    "tool": "memcheck",
    "error-exitcode": "99",
    # Else an overrun lands in the next allocation. A whole page keeps pinned memory aligned.
    "padding": "4096",
    # warpstore detects pageable memory and a full GPU from the driver's error codes.
    "report-api-errors": "no",
    # NVIDIA lists false reports for what the default stream allocates and others use.
    "track-stream-ordered-races": "no",
    "target-processes": "application-only",
    # A file's tests may all be skipped. The canary shows that the tool does attach.
    "require-cuda-init": "no",
    "launch-timeout": "0",
    "max-connections": "64",
    "show-backtrace": "device",
    "print-limit": "5",
}


class Outcome(NamedTuple):
    status: int | None  # None if it was stopped
    output: str
    seconds: float

    @property
    def errors(self) -> int:
        """The error count. A stopped tool prints no summary, so single reports are counted too."""
        counts = re.findall(r"(?m)^=+ ERROR SUMMARY: (\d+) error", self.output)
        return max([*map(int, counts), self.output.count("========= Invalid ")])


class Sanitizer:
    def __init__(self, tool: str, timeout: float, options: Sequence[str] = ()) -> None:
        """`options`, such as "padding=0", override OPTIONS."""
        chosen = OPTIONS | {name: value for name, _, value in (o.partition("=") for o in options)}
        self._command = [tool, *(f"--{name}={value}" for name, value in chosen.items())]
        self._timeout = timeout
        self._running: set[subprocess.Popen[bytes]] = set()

    def run(self, arguments: Sequence[str]) -> Outcome:
        start = time.monotonic()
        with subprocess.Popen(
            [*self._command, sys.executable, "-u", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as child:
            self._running.add(child)
            try:
                output, status = child.communicate(timeout=self._timeout)[0], child.returncode
            except subprocess.TimeoutExpired as late:
                output, status = late.output or b"", None
            finally:
                self._running.remove(child)
                _kill(child)
        return Outcome(status, output.decode(errors="replace"), time.monotonic() - start)

    def stop(self) -> None:
        for child in self._running.copy():
            _kill(child)


def _kill(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
