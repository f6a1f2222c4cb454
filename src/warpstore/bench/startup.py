"""How long a new process takes to import warpstore and to gather, with its code caches warm."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from warpstore.bench.timing import Cost, median_seconds, require
from warpstore.runtime.device import Device

_SHAPE = 16384, 128
_ROWS = list(range(_SHAPE[0] - 1, 0, -61))

# Every process has the same monotonic clock. What it takes to exit is not counted.
_SCRIPT = """
rows = None
{}
import time
print(time.monotonic(), "" if rows is None else rows.tobytes().hex())
"""
_GATHER = """
import warpstore as ws
x = ws.Cache("64MiB", device=ws.device({device!r})).open({path!r})
rows = x[{rows}].numpy()
"""
_GATHER_BY_NUMPY = """
import numpy
rows = numpy.load({path!r}, mmap_mode="r")[{rows}]
"""
_CONTEXT = """
import ctypes
driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
if driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), {ordinal}):
    raise SystemExit("the driver made no context")
"""


def measure(device: Device, folder: Path) -> Iterator[Cost]:
    def seconds(script: str, expected: bytes = b"") -> float:
        return median_seconds(lambda: _trial(script, expected, folder))

    floor = "import numpy", seconds("import numpy")
    yield Cost("a new process, to import warpstore", "s", seconds("import warpstore"), 0.3, *floor)
    everything = seconds("from warpstore import *")
    yield Cost("a new process, to import all of its names", "s", everything, None, *floor)

    table = np.random.default_rng(0).random(_SHAPE, np.float32)
    np.save(path := folder / "table.npy", table)
    expected = table[_ROWS].tobytes()
    if device.name == "cpu":
        script = _GATHER_BY_NUMPY.format(path=str(path), rows=_ROWS)
        floor = "NumPy on a mapping", seconds(script, expected)
    else:
        script = _CONTEXT.format(ordinal=device.name.removeprefix("cuda:"))
        floor = "a CUDA context alone", seconds(script)
    first = seconds(_GATHER.format(device=device.name, path=str(path), rows=_ROWS), expected)
    yield Cost("a new process, to its first gather", "s", first, 2, *floor)


def run_python(script: str, folder: Path, *arguments: str) -> str:
    """Run a script in a new process, and return what it printed."""
    command = [sys.executable, "-P", "-c", script, *arguments]
    done = subprocess.run(
        command, env=_environment(folder), capture_output=True, text=True, check=False
    )
    require(done.returncode == 0, f"a new process failed: {done.stderr.strip()[-500:]}")
    return done.stdout


def _trial(script: str, expected: bytes, folder: Path) -> float:
    start = time.monotonic()
    end, _, rows = run_python(_SCRIPT.format(script), folder).splitlines()[-1].partition(" ")
    require(rows == expected.hex(), "the rows of a first gather")
    return float(end) - start


def _environment(folder: Path) -> dict[str, str]:
    """Return variables that select this copy of the package, with bytecode as if installed."""
    environment = dict(os.environ)
    paths = str(Path(__file__).parents[2]), environment.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if environment.pop("PYTHONDONTWRITEBYTECODE", None):
        environment["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    return environment
