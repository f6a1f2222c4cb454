"""The soak's command line, and its periods."""

import argparse
import faulthandler
import sys
import time
from pathlib import Path

import warpstore as ws
from stress.soak.crew import JOBS, Crew, Job
from stress.soak.leaks import Watch
from stress.soak.planting import FAULTS
from warpstore import scratch

_SHARES = {"warm-up": 0.2, "first half": 0.4, "second half": 0.4}
_COMPILING_PATIENCE_SECONDS = 240
_SIZE_ON_GPU, _SIZE_ON_CPU = 8192, 128


def main() -> int:
    options = _parser().parse_args()
    faulthandler.enable()
    device = ws.device(options.device)
    size = options.size or (_SIZE_ON_CPU if device.name == "cpu" else _SIZE_ON_GPU)
    print(f"{device}: {options.threads} threads, size {size}, seed {options.seed}", flush=True)
    watch, start = Watch(device, shared_gpu=options.shared_gpu), time.monotonic()
    planted = [FAULTS[options.plant]] if options.plant else []
    with scratch.folder() as folder:
        crew = Crew(device, size, options.threads, options.seed, Path(folder))

        def run(name: str, seconds: float, patience: float, first: list[Job]) -> bool:
            # This watchdog needs no GIL, which whatever hangs may be holding.
            faulthandler.dump_traceback_later(seconds + patience, exit=True)
            crew.run(seconds, first)
            print(f"{time.monotonic() - start:6.1f} s  {name}: {crew.done['turns']:,} turns so far")
            sys.stdout.flush()
            return not crew.failed

        if not run("compiling", 0, _COMPILING_PATIENCE_SECONDS, JOBS):
            return 1
        for name, share in _SHARES.items():
            if not run(name, share * options.seconds, options.patience, planted):
                return 1
            watch.read()
    print("\nverified work")
    for name, count in sorted(crew.done.items()):
        print(f"{name:34}{count:16,}")
    leaks = watch.report()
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
    add(
        "--patience", type=float, default=45, help="seconds over its time that make a period a hang"
    )
    add("--shared-gpu", action="store_true", help="leave out a gauge that other processes move")
    add("--plant", choices=FAULTS, help="a fault that the run should then fail on")
    return parser


if __name__ == "__main__":
    sys.exit(main())
