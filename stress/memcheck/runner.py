"""Runs each test file in its own process, since one bad access ends CUDA for the whole process."""

import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from stress.memcheck.sanitizer import Outcome, Sanitizer

_PYTEST = "-m", "pytest", "-q", "-p", "stress.memcheck.selection", "-p", "no:cacheprovider"
_SHOWN_CHARACTERS = 1500


def collect(paths: Sequence[str], marks: str) -> dict[str, list[str]]:
    """Return the selected tests of each file."""
    command = [sys.executable, *_PYTEST, "--collect-only", "-m", marks, *paths]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"no tests to run:\n{(done.stdout + done.stderr)[-_SHOWN_CHARACTERS:]}")
    files = defaultdict(list)
    # Without their parameters, whose names need not be the same in another process.
    for file, test in dict.fromkeys(re.findall(r"(?m)^(\S+\.py)::([\w:]+)", done.stdout)):
        files[file].append(f"{file}::{test}")
    return files


def run(sanitizer: Sanitizer, files: dict[str, list[str]], marks: str, jobs: int) -> list[str]:
    """Print each outcome as it arrives, and return the names of the runs that failed."""
    failed, pool = [], ThreadPoolExecutor(jobs)
    try:
        names = {pool.submit(sanitizer.run, ["-m", "stress.memcheck.canary"]): "the canary"}
        for file in sorted(files, key=lambda each: -len(files[each])):
            arguments = [*_PYTEST, "-m", marks, "--tb=short", "--maxfail=3", *files[file]]
            names[pool.submit(sanitizer.run, arguments)] = file
        for future in as_completed(names):
            name, outcome = names[future], future.result()
            problem = _problem(outcome) if name in files else _canary_problem(outcome)
            tests = re.findall(r"(?m)^(\d+ \w+.*) in [\d.]+s", outcome.output) or [""]
            print(f"{name:45}{outcome.seconds:5.0f} s  {problem or 'ok'}  {tests[-1]}", flush=True)
            if problem:
                failed.append(name)
                print(_excerpt(outcome), flush=True)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        sanitizer.stop()
    return failed


def _problem(outcome: Outcome) -> str:
    if outcome.errors:
        return f"MEMCHECK ERRORS: {outcome.errors}"
    if outcome.status is None:
        return "STOPPED at the time limit"
    return f"FAILED with status {outcome.status}" if outcome.status else ""


def _canary_problem(outcome: Outcome) -> str:
    return "" if "Invalid __global__ write" in outcome.output else "its overrun was NOT REPORTED"


def _excerpt(outcome: Outcome) -> str:
    """Return the start of the sanitizer's output and the end of pytest's."""
    own = "\n".join(re.findall(r"={9} [^\n=]*[^\n= ]$", outcome.output, re.M))
    return f"{own[:_SHOWN_CHARACTERS]}\n...\n{outcome.output[-_SHOWN_CHARACTERS:]}"
