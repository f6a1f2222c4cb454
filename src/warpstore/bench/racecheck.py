"""The checker's baseline: the same workloads in a child process, under `compute-sanitizer`."""

import faulthandler
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from warpstore.bench import checker_workloads
from warpstore.runtime.device import Device, device

LIMIT = 5.0  # seconds per workload
_PREPARING_SECONDS = 60.0


class Timing(NamedTuple):
    seconds: float | None
    stopped: bool = False
    failure: str = ""


def find_tool(gpu: Device) -> str | None:
    if gpu.name == "cpu":
        return None
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def time_workloads(tool: str, gpu: Device, names: Sequence[str]) -> dict[str, Timing]:
    """Time one run of each. Startup is slow, so one child continues until a workload ends it."""
    timings: dict[str, Timing] = {}
    while waiting := [name for name in names if name not in timings]:
        output = _run_child(tool, gpu, waiting)
        for name, seconds in re.findall(r"(?m)^timed (.+): (\S+)$", output):
            timings[name] = Timing(float(seconds))
        if unfinished := [name for name in waiting if name not in timings]:
            if re.search(r"(?m)^Timeout \(", output):
                timings[unfinished[0]] = Timing(LIMIT, stopped=True)
            else:
                # A tool that timed nothing would fail again, and as slowly.
                failed = unfinished if unfinished == list(names) else unfinished[:1]
                timings |= dict.fromkeys(failed, Timing(None, failure=_reason(output)))
    return timings


def _reason(output: str) -> str:
    lines = [line.strip("= ") for line in output.splitlines() if line.strip("= ")]
    errors = [line for line in lines if re.search(r"Error\b", line)]
    return (errors or lines[-1:] or ["it printed nothing"])[0][:200]


def _run_child(tool: str, gpu: Device, names: Sequence[str]) -> str:
    program = [sys.executable, "-P", "-m", __name__, gpu.name, str(LIMIT), *names]
    paths = filter(None, (str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")))
    with subprocess.Popen(
        [tool, "--tool", "racecheck", *program],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as child:
        try:
            output = child.communicate(timeout=_PREPARING_SECONDS + LIMIT * len(names))[0]
        except subprocess.TimeoutExpired as late:
            output = (late.output or b"") + b"\nError: it did not end"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    return output.decode(errors="replace")


@contextmanager
def _watchdog(seconds: float) -> Iterator[None]:
    """End the process if the block overruns. It needs no GIL, which a driver call may hold."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _main(device_name: str, limit: str, *names: str) -> None:
    gpu = device(device_name)
    for name in names:
        prepare = checker_workloads.WORKLOADS[name]
        # The tool patches a kernel at its first launch, which counts as compiling.
        prepare(gpu, checker_workloads.TINY).trial(nullcontext())
        seconds = prepare(gpu, checker_workloads.sizes_for(gpu)._replace(repeats=1)).trial(
            _watchdog(float(limit))
        )
        print(f"\ntimed {name}: {seconds}", flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
