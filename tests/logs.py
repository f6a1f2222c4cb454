"""Scripts for the kernel `play` of log/player.cu, and a model of what they do to a log."""

import contextlib
import enum
import functools
import itertools
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np

import warpstore as ws
from warpstore.io.buffers import contiguous
from warpstore.io.datafile import DataFile
from warpstore.log import frames
from warpstore.log.replay import Replay
from warpstore.runtime.kernel import own_kernel
from warpstore.runtime.memory import as_numpy

PLAYER = Path(__file__).with_name("log") / "player.cu"
OWN = 1 << 62
KINDS = ["thread", "shared"]
DURABILITIES = ["always", "on_commit"]

Call = enum.IntEnum("Call", "NOTHING APPEND PEEK POP DROP CLEAR SIZE COMMIT", start=0)
CHANGES = Call.APPEND, Call.POP, Call.DROP, Call.CLEAR


@functools.cache
def _counters(backend):
    """Shared by all scripts, since freeing pinned memory waits for every kernel."""
    return backend.allocate_host(4 << 20)


class Script:
    """Calls by step and thread. The arguments broadcast, and each record is random bytes."""

    def __init__(self, calls, nbytes=0, partitions=OWN, *, seed=0):
        self.calls, self.nbytes, self.partitions = np.broadcast_arrays(
            np.atleast_2d(calls), nbytes, partitions
        )
        self._room = room = np.where(self.nbytes < 1 << 30, self.nbytes, 0)
        self.places = np.cumsum(room).reshape(room.shape) - room
        self.memory = np.random.default_rng(seed).integers(256, size=room.sum() + 1, dtype="uint8")
        self.steps, self.threads = self.calls.shape
        self.finished = np.zeros(self.threads, "int32")

    @classmethod
    def random(cls, seed, steps, threads, longest=40):
        rng = np.random.default_rng(seed)
        odds = np.array([1, 10, 1, 3, 1, 0.5, 1, 4])
        calls = rng.choice(len(Call), (steps, threads), p=odds / odds.sum())
        sizes = [0, 1, 3, 4, 8, 8, 16, *rng.integers(longest, size=6)]
        return cls(calls, rng.choice(sizes, calls.shape), seed=seed)

    def record(self, step, thread):
        return self.memory[self.places[step, thread] :][: self._room[step, thread]].tobytes()

    def start(self, log, grid=None, block=None, *, finished=None):
        """Launch the script. `finished` counts its calls. Errors are left for the next call."""
        dev = log._state.device
        block = block or np.gcd(self.threads, 64) if self.threads > 64 else block or self.threads
        columns = self.calls, self.partitions, self.nbytes, self.places
        script = dev.asarray(np.stack(columns, axis=-1, dtype="int64"))
        self._memory, self._results = dev.asarray(self.memory), dev.zeros(self.calls.shape, "int64")
        finished = finished or _counters(dev._runtime.backend)
        self.finished = as_numpy(finished, "int32")[: self.threads]
        self.finished[:] = 0
        counts = ws.Buffer(dev, finished, self.finished.shape, self.finished.dtype)
        arguments = log, script, self.steps, self._memory, self._results, counts
        own_kernel(dev, PLAYER, "play").launch(grid or self.threads // block, block, *arguments)
        return self

    def results(self):
        """Return each call's result. `record` then has what was peeked and popped."""
        self.memory = self._memory.numpy()
        return self._results.numpy()

    def expect(self, thread, stack, capacity):
        """Yield each call's result, record and stack, for a thread alone on its partition."""
        for step in range(self.steps):
            call, record = self.calls[step, thread], self.record(step, thread)
            nbytes = int(self.nbytes[step, thread])
            result = {Call.NOTHING: 0, Call.SIZE: len(stack)}.get(call, 1)
            if call == Call.APPEND and (result := len(stack) + nbytes <= capacity):
                stack += record
            elif call in (Call.PEEK, Call.POP, Call.DROP) and (result := nbytes <= len(stack)):
                rest, top = stack[: len(stack) - nbytes], stack[len(stack) - nbytes :]
                record, stack = (
                    record if call == Call.DROP else top,
                    stack if call == Call.PEEK else rest,
                )
            elif call == Call.CLEAR:
                stack = b""
            yield result, record, stack

    def states(self, thread, stack, capacity, durability):
        """Return the stack at first and after each call, and which of these are made durable."""
        states, durable = [stack], []
        for step, (result, _, after) in enumerate(self.expect(thread, stack, capacity)):
            states.append(after)
            call = self.calls[step, thread]
            if call == Call.COMMIT or (result and call in CHANGES and durability == "always"):
                durable.append(step + 1)
        return states, durable


def append(log, nbytes, *, threads=None, commit=False, seed=0):
    """Append one record from each thread, and return the records."""
    calls = [[Call.APPEND], [Call.COMMIT]][: 1 + commit]
    script = Script(calls, np.broadcast_to(nbytes, threads or log.partitions), seed=seed)
    assert script.start(log).results().all()
    wait_for_mark(log)  # or it would meet whatever the test does to the file next
    return [script.record(0, thread) for thread in range(script.threads)]


def wait_for_mark(log):
    while log._state._writer._journal.has_deferred_mark:
        time.sleep(1e-3)


def interrupted(call, number):
    """Raise Ctrl-C on the nth entry to a function of the log's. Return whether there was one."""
    entries = itertools.count()

    def trace(frame, event, argument):
        name = frame.f_globals.get("__name__", "")
        if name.startswith(("warpstore.log", "warpstore.service")) and next(entries) == number:
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@contextlib.contextmanager
def held_sync(system, path):
    """Hold up each sync of a file until the block ends. Yield an event that the first one sets."""
    has_begun, may_end, status = threading.Event(), threading.Event(), path.stat()

    def fdatasync(real, descriptor):
        if os.path.samestat(os.fstat(descriptor), status):
            has_begun.set()
            may_end.wait(180)  # so that a test that fails also ends
        return real(descriptor)

    system.replace("fdatasync", fdatasync)
    try:
        yield has_begun
    finally:
        may_end.set()


def contents(log):
    return [log.read(partition).tobytes() for partition in range(log.partitions)]


_buffers, _buffers_lock = [contiguous(frames.BUFFER_BYTES) for _ in range(2)], threading.Lock()


def stored(path):
    """Return what opening the file would recover, with no device and no change to the file."""
    file = DataFile(path)
    try:
        replay = Replay(file)
        stacks = [bytearray() for _ in replay.sizes]

        def receive(pieces, index):
            for partition, nbytes, kept, place in pieces.tolist():
                stacks[partition][kept:] = _buffers[index][place:][:nbytes].tobytes()
            return lambda: None

        with _buffers_lock:
            replay.run([each.ctypes.data for each in _buffers], receive)
    finally:
        file.close()
    return [bytes(stack[:size]) for stack, size in zip(stacks, replay.sizes, strict=True)]
