"""Kills a store's writer at random moments, and checks the promise each time.

    python killer.py FOLDER KILLS SEED

It forks the writers, which saves their start-up. On a GPU it never opens the device itself.
"""

import mmap
import os
import signal
import sys
import time
import types
from pathlib import Path

import numpy as np
from stores import PUT, create, noise, play, reopen, shrink_segments, stored

import warpstore as ws
from warpstore.log import writer
from warpstore.store import reader, tags  # noqa: F401 (loaded once, and not by each writer)

KEYS, LIKE = 400, types.SimpleNamespace(shape=(64,), dtype=np.dtype("uint32"))


def batch_of(step):
    """The keys to put, add to and erase, and the rows for the first two."""
    return np.random.default_rng(step).permutation(KEYS)[:120].reshape(3, -1), noise(LIKE, 40, step)


def write(store, step):
    (put, added, erased), rows = batch_of(step)
    with store.batch(tag=step):
        store.add_at(added, rows)
        store.erase(erased)
        store.put(put, rows) if step % 2 else play(store, PUT, put, rows)
    if step % 7 == 0:
        store.compact()


def state_after(steps):
    table, present = np.zeros((KEYS, 64), "uint32"), np.zeros(KEYS, bool)
    for step in range(1, steps + 1):
        (put, added, erased), rows = batch_of(step)
        table[put], table[added], table[erased] = rows, table[added] + rows, 0
        present[put], present[added], present[erased] = True, True, False
    return {key: table[key].tobytes() for key in np.flatnonzero(present).tolist()}


def open_store(path):
    return reopen(path, ws.device()) if path.exists() else create(path, ws.device(), LIKE.shape)


def kill_once(path, done, rng):
    """Gives the steps that the store has."""
    acknowledged = np.frombuffer(mmap.mmap(-1, 8), "int64")
    if not (child := os.fork()):
        store = open_store(path)
        for step in range(done + 1, 10**9):
            write(store, step)
            acknowledged[0] = step
    times = []
    for goal in (done + 2, done + 3):
        while acknowledged[0] < goal:
            assert not os.waitpid(child, os.WNOHANG)[0], "the writer has failed"
            time.sleep(1e-4)
        times.append(time.monotonic())
    time.sleep(rng.uniform(0, 2 * (times[1] - times[0])))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    contents, tag = stored(path)
    done = tags.decode(tag)
    assert done - acknowledged[0] in (0, 1)
    assert contents == state_after(done)
    return done


def main(folder, kills, seed):
    rng, done = np.random.default_rng(seed), 0
    shrink_segments()
    writer.SLACK = 1 << 16
    if os.environ["WARPSTORE_DEVICE"] == "cpu":
        with open_store(folder / "warming") as store:
            for step in range(1, 8):
                write(store, step)
    for _ in range(kills):
        done = kill_once(folder / "store", done, rng)
    print(done)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
