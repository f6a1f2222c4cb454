"""The CPU device against Numba's CUDA simulator, and its tensor cores against NumPy."""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from warpstore.bench import numba_simulator, startup, timing
from warpstore.bench.numba_simulator import BLOCK_THREADS
from warpstore.bench.timing import Cost, Figure, median_seconds, require, timed
from warpstore.runtime.device import device
from warpstore.runtime.kernel import own_kernel

SOURCE = Path(__file__).with_suffix(".cu")

# NumPy's BLAS reads its number of threads at import.
_MATMUL = """
import os
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
os.environ.update({settings!r})
from warpstore.bench import triton_matmul
triton_matmul.main({size}, {trials})
"""


def measure(threads: int) -> Iterator[Figure]:
    for work in ("saxpy", "reduction"):
        ours = median_seconds(functools.partial(_trial, work, threads))
        theirs = _simulator_seconds(work, threads)
        rates = threads / ours / 1e3, threads / theirs / 1e3
        name = f"CPU device, {work} of {threads} threads"
        yield Figure(name, "k threads/s", rates[0], "Numba's CUDA simulator", rates[1], 1000)


def measure_matmul(size: int, folder: Path) -> Iterator[Figure | Cost]:
    """Time a product in a new process on one core, whose caches of compiled code start empty."""
    settings = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    settings["WARPSTORE_DEVICE"] = "cpu"
    settings["WARPSTORE_CACHE_DIR"] = str(folder / "warpstore")
    settings["TRITON_CACHE_DIR"] = str(folder / "triton")
    script = _MATMUL.format(settings=settings, size=size, trials=timing.TRIALS)
    seconds = json.loads(startup.run_python(script, folder).splitlines()[-1])
    ours, checked, theirs = (2 * size**3 / seconds[of] / 1e9 for of in ("ours", "checked", "numpy"))
    name, peer = f"CPU device, Triton's {size}³ fp16 matmul", "NumPy in float32"
    yield Figure(name, "GFLOP/s", ours, peer, theirs, 0.01)
    yield Figure(f"{name}, checked", "GFLOP/s", checked, peer, theirs)
    yield Cost(f"{name}, first run with compiling", "s", seconds["first"])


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
