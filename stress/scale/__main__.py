"""The scale test's command line. Each part runs in a new process for each size."""

import argparse
import json
import subprocess
import sys
import textwrap
import time

import warpstore as ws
from stress.scale import parts, report
from stress.scale.parts import MAX_TIMES, PARTS
from stress.scale.steps import Row
from warpstore import scratch

_WIDTH = 125


def main() -> int:
    options = (parser := _parser()).parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    device, place = ws.device(options.device), scratch.directory()
    print(f"{device}; {scratch.file_system(place)} at {place}")
    print(textwrap.fill(report.LEGEND, _WIDTH))
    failed = [name for name in options.parts or PARTS if not _run(name, device, options)]
    print(f"\nFAILED: {', '.join(failed)}" if failed else "\npassed")
    return int(bool(failed))


def _run(name: str, device: ws.Device, options: argparse.Namespace) -> bool:
    print(
        f"\n{textwrap.fill(f'{name}: {PARTS[name].ABOUT}', _WIDTH)}\n{report.HEADING}", flush=True
    )
    usual, start = dict[str, Row](), time.monotonic()
    with scratch.folder() as folder:
        for times in (1, options.times):
            arguments = name, device.name, str(times), folder, str(options.patience)
            command = [sys.executable, "-m", parts.__name__, *arguments]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
                assert child.stdout
                for row in (Row(*json.loads(line)) for line in child.stdout):
                    print(report.line(row, usual.get(row.name)), flush=True)
                    usual.setdefault(row.name, row)
            if child.returncode:
                return False
    print(f"{name} took {time.monotonic() - start:.0f} s in all", flush=True)
    return True


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m stress.scale",
        description="Time and memory at the benchmarks' sizes, and at several times those.",
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default")
    add("--times", type=int, default=10, choices=range(2, MAX_TIMES + 1), metavar="N")
    add("--device", help="cpu, cuda or cuda:N")
    add("--patience", type=float, default=300, help="seconds after which a process counts as hung")
    return parser


if __name__ == "__main__":
    sys.exit(main())
