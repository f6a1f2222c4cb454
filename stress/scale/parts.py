"""The parts by name. As a program, it runs one part at one size and prints each step as JSON."""

import collections
import faulthandler
import json
import sys
import tempfile
from pathlib import Path

import warpstore as ws
from stress.scale import arrays, checks, cpu_device, graphs, lists, logs, stores
from stress.scale.steps import Plan
from warpstore.bench import suite

PARTS = {
    "array": arrays,
    "skiplist": lists,
    "check": checks,
    "cpu": cpu_device,
    "log": logs,
    "store": stores,
    "graph": graphs,
}
MAX_TIMES = 15  # the log's audit counts its words in 32 bits

_WARM_UP = suite.Workload(file_bytes=2 << 20, graph_scale=10, simulated_threads=256, keys=1 << 12)


def _main(name: str, device_name: str, times: str, folder: str, patience: str) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(float(patience), exit=True)
    device, measure = ws.device(device_name), PARTS[name].measure
    # Warm up, so that no step includes compile time.
    with tempfile.TemporaryDirectory(dir=folder) as small:
        usual = _WARM_UP if device.name == "cpu" or name == "cpu" else suite.ON_CPU
        if name == "skiplist" and device.name != "cpu":
            usual = suite.ON_GPU  # a small batch leaves some of its kernels unused
        collections.deque(measure(Plan(device, usual, 1, Path(small))), maxlen=0)
    for row in measure(Plan(device, suite.workload(device), int(times), Path(folder))):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
