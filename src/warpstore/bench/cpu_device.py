"""The CPU device against Numba's CUDA simulator, on the same grids, without compile time."""

import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from warpstore.bench import numba_simulator
from warpstore.bench.numba_simulator import BLOCK_THREADS
from warpstore.bench.timing import Figure, median_seconds, require, timed
from warpstore.runtime.device import device
from warpstore.runtime.kernel import own_kernel

SOURCE = Path(__file__).with_suffix(".cu")


def measure(threads: int) -> Iterator[Figure]:
    for work in ("saxpy", "reduction"):
        ours = median_seconds(functools.partial(_trial, work, threads))
        theirs = _simulator_seconds(work, threads)
        rates = threads / ours / 1e3, threads / theirs / 1e3
        name = f"CPU device, {work} of {threads} threads"
        yield Figure(name, "k threads/s", rates[0], "Numba's CUDA simulator", rates[1], 1000)


def _trial(work: str, threads: int) -> float:
    cpu = device("cpu")
    *given, expected = numba_simulator.inputs(work, threads)
    x, out = map(cpu.asarray, given)
    arguments = (2.0, x, out, threads) if work == "saxpy" else (x, out)
    launch = own_kernel(cpu, SOURCE, work).launch
    run = functools.partial(launch, threads // BLOCK_THREADS, BLOCK_THREADS, *arguments)
    seconds = timed(run, cpu.synchronize)
    require(np.array_equal(out.numpy(), expected), work)
    return seconds


def _simulator_seconds(work: str, threads: int) -> float:
    done = subprocess.run(
        [sys.executable, "-P", numba_simulator.__file__, work, str(threads)],
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    require(done.returncode == 0, f"Numba's simulator failed: {done.stderr.strip()[-500:]}")
    return float(done.stdout.split()[-1])
