"""Kills a log's writer at random moments, and checks the promise each time.

    python killer.py FOLDER KILLS SEED

It forks the writers, which saves their start-up, and so never opens a device itself.
"""

import ctypes
import mmap
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
from logs import DURABILITIES, KINDS, Script, stored

import warpstore as ws
from warpstore.log import open, writer  # noqa: F401 (loaded once, and not by each writer)

THREADS, STEPS, CAPACITY = 48, 120, 3000


def write(path, script, options, shared):
    dev = ws.device()
    address = ctypes.addressof(ctypes.c_char.from_buffer(shared))
    finished = dev._runtime.backend.pin(address, len(shared), shared, writable=True)
    log = ws.Log.open(path) if path.exists() else ws.Log.create(path, **options)
    script.start(log, finished=finished).results()
    log.close()


def kill_once(path, options, rng):
    """Return the number of calls that had returned."""
    before = stored(path) if path.exists() else [b""] * THREADS
    script, shared = Script.random(rng.integers(1 << 32), STEPS, THREADS, 200), mmap.mmap(-1, 4096)
    finished = np.frombuffer(shared, "int32")[:THREADS]
    if not (child := os.fork()):
        write(path, script, options, shared)
        signal.pause()
    goal = rng.integers(1, script.calls.size + 1)
    while finished.sum() < goal:
        assert not os.waitpid(child, os.WNOHANG)[0], "the writer has failed"
        time.sleep(1e-4)
    time.sleep(rng.uniform(0, 3e-4))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)

    for thread, stack in enumerate(stored(path)):
        states, commits = script.states(thread, before[thread], CAPACITY, options["durability"])
        acknowledged = max((step for step in commits if step <= finished[thread]), default=0)
        assert stack in states[acknowledged:], f"partition {thread} has lost something"
    return int(finished.sum())


def main(folder, kills, seed):
    rng, cut_short = np.random.default_rng(seed), 0
    writer.SLACK = 1 << 16
    for number in range(kills):
        kind, durability = KINDS[number % 2], DURABILITIES[number // 2 % 2]
        options = {
            "partitions": THREADS,
            "capacity": CAPACITY,
            "kind": kind,
            "durability": durability,
        }
        cut_short += kill_once(folder / f"{kind}-{durability}", options, rng) < THREADS * STEPS
    print(cut_short)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
