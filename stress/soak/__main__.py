"""The soak test's command line, and its phases."""

import argparse
import faulthandler
import sys
import time
from pathlib import Path

import warpstore as ws
from stress.soak.fault_injection import FAULTS
from stress.soak.leaks import LeakDetector
from stress.soak.workers import JOBS, Job, WorkerPool
from warpstore import scratch

_SHARES = {"warm-up": 0.2, "first half": 0.4, "second half": 0.4}
_COMPILE_TIMEOUT_SECONDS = 240
_SIZE_ON_GPU, _SIZE_ON_CPU = 8192, 128


def main() -> int:
    options = _parser().parse_args()
    faulthandler.enable()
    device = ws.device(options.device)
    size = options.size or (_SIZE_ON_CPU if device.name == "cpu" else _SIZE_ON_GPU)
    print(f"{device}: {options.threads} threads, size {size}, seed {options.seed}", flush=True)
    detector, start = LeakDetector(device, shared_gpu=options.shared_gpu), time.monotonic()
    injected = [FAULTS[options.plant]] if options.plant else []
    with scratch.folder() as folder:
        pool = WorkerPool(device, size, options.threads, options.seed, Path(folder))

        def run(name: str, seconds: float, grace: float, first: list[Job]) -> bool:
            # This watchdog needs no GIL, which whatever hangs may be holding.
            faulthandler.dump_traceback_later(seconds + grace, exit=True)
            pool.run(seconds, first)
            print(f"{time.monotonic() - start:6.1f} s  {name}: {pool.done['jobs']:,} jobs so far")
            sys.stdout.flush()
            return not pool.failed

        if not run("compiling", 0, _COMPILE_TIMEOUT_SECONDS, JOBS):
            return 1
        for name, share in _SHARES.items():
            if not run(name, share * options.seconds, options.patience, injected):
                return 1
            detector.read()
    print("\nverified work")
    for name, count in sorted(pool.done.items()):
        print(f"{name:34}{count:16,}")
    leaks = detector.report()
    print("\nFAILED: it leaks" if leaks else "\npassed")
    return int(leaks)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m stress.soak",
        description="Run every part at once. Fail on a wrong result, a hang or a leak.",
    )
    add = parser.add_argument
    add("--seconds", type=float, default=120, help="after compiling; a fifth is the warm-up")
    add("--threads", type=int, default=6)
    add("--size", type=int, choices=[8 << n for n in range(14)], metavar="2^N", help="of batches")
    add("--seed", type=int, default=0)
    add("--device", help="cpu, cuda or cuda:N")
    add("--patience", type=float, default=45, help="seconds of overrun that count as a hang")
    add("--shared-gpu", action="store_true", help="skip the gauge that other processes affect")
    add("--plant", choices=FAULTS, help="inject a fault, which the run should then detect")
    return parser


if __name__ == "__main__":
    sys.exit(main())
