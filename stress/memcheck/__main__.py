"""The memcheck run's command line."""

import argparse
import os
import signal
import sys

import warpstore as ws
from stress.memcheck import runner
from stress.memcheck.sanitizer import Sanitizer
from warpstore.bench.sanitizer import find_program


def main() -> int:
    options = (parser := _parser()).parse_args()
    device = ws.device(options.device)
    if not (tool := find_program(device)):
        parser.error("it needs a GPU, and compute-sanitizer on PATH or in CUDA_HOME")
    os.environ["WARPSTORE_DEVICE"] = device.name
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the children end too
    marks = "" if options.slow else "not slow"
    files = runner.collect(options.paths, marks)
    print(f"{device}; {len(files)} files of tests, {options.jobs} at a time", flush=True)
    sanitizer = Sanitizer(tool, options.patience, options.option)
    failed = runner.run(sanitizer, files, marks, options.jobs)
    print(f"\nFAILED: {' '.join(failed)}" if failed else "\npassed")
    return int(bool(failed))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m stress.memcheck",
        description="Run the GPU's tests under compute-sanitizer. Any error or failure fails it.",
    )
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="as pytest takes them; all tests by default")
    add("--slow", action="store_true", help="also those of `make test-slow`")
    add("--jobs", type=int, default=max(len(os.sched_getaffinity(0)) // 2, 1))
    add("--device", help="cuda or cuda:N")
    add("--patience", type=float, default=600, help="seconds for one file")
    add("--option", action="append", default=[], metavar="NAME=VALUE", help="for the sanitizer")
    return parser


if __name__ == "__main__":
    sys.exit(main())
