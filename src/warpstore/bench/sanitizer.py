"""The checker's baselines: the same workloads in child processes, under `compute-sanitizer`.

Starting a child and preparing its workload take far longer than the run that is timed. So several
children prepare at once, and wait. Then each runs and exits while the others are idle.
"""

import faulthandler
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from warpstore import scratch
from warpstore.bench import checker_workloads
from warpstore.runtime.device import Device, device

TOOLS = ("racecheck", "memcheck")
LIMIT = 1.0  # seconds per workload
_PREPARING_SECONDS = 60.0
_ENDING_SECONDS = 20.0
_POLLING_SECONDS = 0.01
_MOST_CHILDREN = 9  # each has a CUDA context


class Timing(NamedTuple):
    seconds: float | None
    stopped: bool = False
    failure: str = ""


def find_program(gpu: Device) -> str | None:
    if gpu.name == "cpu":
        return None
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def time_workloads(
    program: str, gpu: Device, names: Sequence[str]
) -> dict[tuple[str, str], Timing]:
    """Time one run of each workload under each tool, and return the timings by those two names."""
    jobs = [(name, tool) for name in names for tool in TOOLS]
    timings: dict[tuple[str, str], Timing] = {}
    together = min(len(os.sched_getaffinity(0)), _MOST_CHILDREN)
    for first in range(0, len(jobs), together):
        with scratch.folder() as folder, ExitStack() as stack:
            children = {
                job: stack.enter_context(closing(_Child(program, gpu, *job, Path(folder, str(i)))))
                for i, job in enumerate(jobs[first : first + together])
            }
            deadline = time.monotonic() + _PREPARING_SECONDS
            for child in children.values():
                child.wait_until_ready(deadline)
            timings |= {job: child.run() for job, child in children.items()}
    return timings


class _Child:
    """A process that is ready when it reads from a FIFO, and starts when the other end closes."""

    def __init__(self, program: str, gpu: Device, name: str, tool: str, fifo: Path) -> None:
        self._fifo, self._log = fifo, fifo.with_suffix(".log")
        self._gate: int | None = None
        os.mkfifo(fifo)
        python = [sys.executable, "-P", "-m", __name__, gpu.name, str(LIMIT), name, str(fifo)]
        paths = filter(None, (str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")))
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [program, "--tool", tool, *python],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until_ready(self, deadline: float) -> None:
        """Return once the child is idle or has ended. End it at the deadline."""
        while self._process.poll() is None:
            with suppress(OSError):  # until there is a reader
                self._gate = os.open(self._fifo, os.O_WRONLY | os.O_NONBLOCK)
                return
            if time.monotonic() > deadline:
                self.close()
            time.sleep(_POLLING_SECONDS)

    def run(self) -> Timing:
        self._open_gate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(LIMIT + _ENDING_SECONDS)
        self.close()
        output = self._log.read_text(errors="replace")
        if timed := re.search(r"(?m)^timed: (\S+)$", output):
            return Timing(float(timed[1]))
        if re.search(r"(?m)^Timeout \(", output):
            return Timing(LIMIT, stopped=True)
        was_killed = self._process.returncode == -signal.SIGKILL
        return Timing(None, failure="it did not end" if was_killed else _reason(output))

    def close(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._open_gate()

    def _open_gate(self) -> None:
        if self._gate is not None:
            os.close(self._gate)
            self._gate = None


def _reason(output: str) -> str:
    lines = [line.strip("= ") for line in output.splitlines() if line.strip("= ")]
    errors = [line for line in lines if re.search(r"Error\b", line)]
    return (errors or lines[-1:] or ["it printed nothing"])[0][:200]


@contextmanager
def _watchdog(seconds: float) -> Iterator[None]:
    """End the process if the block overruns. It needs no GIL, which a driver call may hold."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _main(device_name: str, limit: str, name: str, fifo: str) -> None:
    gpu, prepare = device(device_name), checker_workloads.WORKLOADS[name]
    # The tool patches a kernel at its first launch, which counts as compiling.
    warm_up = prepare(gpu, checker_workloads.TINY)
    warm_up.trial(nullcontext())
    workload = prepare(gpu, checker_workloads.sizes_for(gpu)._replace(repeats=1))
    gpu.synchronize()
    Path(fifo).read_bytes()
    print(f"\ntimed: {workload.trial(_watchdog(float(limit)))}", flush=True)
    os._exit(0)  # the next child is waiting


if __name__ == "__main__":
    _main(*sys.argv[1:])
