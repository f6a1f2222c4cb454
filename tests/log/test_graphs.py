"""Kernels on a log, captured in a CUDA graph and replayed."""

import errno
import gc
import itertools
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda_graphs import capturing, overwrite
from logs import DURABILITIES, KINDS, append, contents, held_sync, interrupted, stored
from support import run_script

import warpstore as ws
from warpstore.compiler import numba_cuda
from warpstore.service import backoff, pinned, ring, ring_consumer

NOTE = """#include <warpstore.cuh>
__global__ void note(ws::Log log, const int* inputs, bool* done) {
  ws::Log chosen = log.partition(inputs[1] + threadIdx.x);
  done[threadIdx.x] = chosen.append(inputs[0]) && (!inputs[2] || chosen.commit());
}"""


def python_note():
    cuda = numba_cuda.load()

    @ws.jit
    def note(log, inputs, done):
        chosen = log.partition(inputs[1] + cuda.threadIdx.x)
        done[cuda.threadIdx.x] = chosen.append(inputs[0]) and (not inputs[2] or chosen.commit())

    return note


class Notes:
    """A graph that appends one int32 to each of two partitions."""

    def __init__(self, dev, log, kernel=None):
        self._dev, self._inputs, self._done = dev, dev.zeros(3, "int32"), dev.zeros(2, bool)
        kernel = kernel or dev.compile(NOTE, "note")
        with capturing(dev) as self._graph:
            kernel.launch(1, 2, log, self._inputs, self._done)

    def start(self, value, *, first=0, commit=False):
        overwrite(self._inputs, [value, first, commit])
        self._graph.replay()

    def replay(self, value, **options):
        """Return whether the calls succeeded. Raise the replay's error, with no call on the log."""
        self.start(value, **options)
        self._dev.synchronize()
        return self.succeeded()

    def succeeded(self):
        return self._done.numpy().all()


def both(*values):
    return [np.array(values, "int32").tobytes()] * 2


def wait_until(dev, condition):
    """The driver reports a graph's destruction from a thread of its own."""
    for _ in range(6000):
        dev.synchronize()
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("the graph was never released")


@pytest.fixture
def log(dev, path):
    with ws.Log.create(path, partitions=2, durability="on_commit", device=dev) as log:
        yield log


@pytest.mark.parametrize("language", ["c++", "python"])
@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_host_call_sees_the_replays(ring_dev, path, kind, durability, language):
    options = {"kind": kind, "durability": durability, "device": ring_dev}
    with ws.Log.create(path, partitions=2, **options) as log:
        notes = Notes(ring_dev, log, python_note() if language == "python" else None)
        log.commit()
        assert contents(log) == both()
        assert notes.replay(1)
        assert stored(path) == (both(1) if durability == "always" else both())
        notes.start(2)
        log.commit()
        assert stored(path) == both(1, 2)
        notes.start(3)
        assert contents(log) == both(1, 2, 3)
        log.clear()
        assert notes.replay(4, commit=True)
        assert stored(path) == both(4)
        notes.start(5)
    assert stored(path) == both(4, 5)


def test_replays_are_committed_after_their_graph_is_destroyed(dev, log, path):
    notes = Notes(dev, log)
    log.commit()
    notes.start(1)
    del notes
    wait_until(dev, lambda: not log._state.is_captured)
    log.commit()
    assert stored(path) == both(1)
    assert Notes(dev, log).replay(2, commit=True)
    assert stored(path) == both(1, 2)


def test_a_dropped_log_stays_open_until_its_graph_is_destroyed(dev, path):
    notes = Notes(dev, ws.Log.create(path, partitions=2, durability="on_commit", device=dev))
    gc.collect()
    assert notes.replay(1)
    del notes
    wait_until(dev, lambda: stored(path) == both(1))


def test_exit_commits_the_replays(dev, path):
    script = """
import sys, warpstore as ws
from cuda_graphs import capturing
dev = ws.device()
log = ws.Log.create(sys.argv[1], partitions=2, durability="on_commit")
note = dev.compile("#include <warpstore.cuh>\\n__global__ void k(ws::Log l) { l.append(7); }", "k")
with capturing(dev) as graph:
    note.launch(1, 2, log)
graph.replay()
log.commit()
graph.replay()
"""
    done = run_script(script, dev, path)
    assert (done.returncode, stored(path)) == (0, both(7, 7)), done.stderr


def test_host_calls_refuse_a_capture_and_leave_it_whole(dev, log, path, tmp_path):
    records = append(log, 4)
    note, inputs, done = dev.compile(NOTE, "note"), dev.zeros(3, "int32"), dev.zeros(2, bool)
    other = ws.Log.create(tmp_path / "other", partitions=1, durability="on_commit", device=dev)
    others = append(other, 4)
    calls = [
        *(log.commit, log.clear, log.sizes, lambda: log.read(0)),
        lambda: ws.Log.create(tmp_path / "new", partitions=1, device=dev),
        lambda: ws.Log.open(tmp_path / "other", device=dev),
    ]
    with capturing(dev) as graph:
        for call in calls:
            with pytest.raises(ws.DeviceError, match=r"Log\.\w+\(\) cannot be captured"):
                call()
        note.launch(1, 2, log, inputs, done)
        other.close()
    assert (stored(path), stored(tmp_path / "other")) == (both(), others)
    assert not (tmp_path / "new").exists()
    graph.replay()
    assert contents(log) == [each + bytes(4) for each in records]


def test_closing_during_a_capture_cannot_wait_for_another_graph(dev, log, path):
    notes = Notes(dev, log)
    with capturing(dev):
        dev.zeros(1, "int32")  # PyTorch warns of an empty graph
        with pytest.raises(ws.DeviceError, match="cannot be captured"):
            log.close()
    assert notes.replay(1, commit=True)
    assert stored(path) == both(1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_replay_after_close_changes_nothing_and_raises(ring_dev, path, tmp_path, kind):
    def spare_rings():
        return pinned._spare[ring_dev._runtime, ring_consumer.RING_BYTES]

    with ws.Log.create(path, partitions=2, kind=kind, device=ring_dev) as log:
        notes = Notes(ring_dev, log)
        notes.start(1)
        memory, words = log._state.ring._host, weakref.ref(log._state.partitions._words)
    image = path.read_bytes()
    assert memory not in spare_rings()
    with ws.Log.create(tmp_path / "next", partitions=2, device=ring_dev) as following:
        records = append(following, 4)
        for _ in range(2):
            with pytest.raises(ws.KernelError, match=r"replayed after the log .* had been closed"):
                notes.replay(2)
            assert not notes.succeeded()
        assert contents(following) == stored(tmp_path / "next") == records
    assert (path.read_bytes(), stored(path)) == (image, both(1))
    assert words() is not None
    del notes
    wait_until(ring_dev, lambda: memory in spare_rings() and words() is None)


@pytest.mark.parametrize("durability", DURABILITIES)
def test_replays_and_captures_go_on_after_a_bad_partition(ring_dev, path, durability):
    with ws.Log.create(path, partitions=2, durability=durability, device=ring_dev) as log:
        notes = Notes(ring_dev, log)
        with pytest.raises(IndexError, match="out of range"):
            notes.replay(1, first=2)
        assert notes.replay(2, commit=True)
        assert Notes(ring_dev, log).replay(3, commit=True)
        assert stored(path) == both(2, 3)
        notes.start(4)
    assert stored(path) == both(2, 3, 4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("nbytes", [4, 5 << 20])
@pytest.mark.no_memcheck("it gives kernels a time limit of under a second")
def test_a_replay_after_an_abandoned_commit_is_durable_or_fails(
    dev, path, monkeypatch, kind, nbytes
):
    """A message that is longer than the ring buffer leaves a gap in it."""
    monkeypatch.setattr(ring, "needs_thread", lambda backend: True)
    monkeypatch.setattr(backoff, "HOST_TIMEOUT_SECONDS", 0.5)
    options = {"capacity": "6MiB", "kind": kind, "durability": "on_commit", "device": dev}
    with ws.Log.create(path, partitions=2, **options) as log:
        records = append(log, [nbytes, 0])
        notes = Notes(dev, log)
        log._state.ring.stop()
        with pytest.raises(ws.KernelError, match="service threads"):
            notes.replay(1, commit=True)
        log._state.ring.begin_launch()
        if nbytes > 4:
            with pytest.raises(ws.KernelError, match=r"call commit\(\) before the next replay"):
                notes.replay(2, commit=True)
            assert not notes.succeeded()
            log.sizes()
        assert notes.replay(3, commit=True)
        assert stored(path) == [a + b for a, b in zip(records, both(1, 3), strict=True)]


@pytest.mark.parametrize("name", ["commit", "clear", "close"])
def test_a_replay_after_an_interrupted_call_is_durable_or_fails(dev, folder_in_memory, name):
    path, options = folder_in_memory / "x.log", {"durability": "on_commit", "overwrite": True}
    note, refusals = dev.compile(NOTE, "note"), 0
    for number in itertools.count():
        with ws.Log.create(path, partitions=2, device=dev, **options) as log:
            notes = Notes(dev, log, note)
            assert notes.replay(1)
            if not interrupted(getattr(log, name), number):
                break
            try:
                assert notes.replay(2, commit=True)
            except ws.KernelError:
                refusals += 1
                assert not notes.succeeded()
            else:
                assert stored(path) in (both(1, 2), both(2) if name == "clear" else None)
            if name != "close":
                log.commit()
                assert notes.replay(3, commit=True)
                assert stored(path) == contents(log)
    assert 0 < refusals < number


def test_a_replay_during_another_threads_commit_fails(dev, log, path, system):
    notes = Notes(dev, log)
    assert notes.replay(1)
    with ThreadPoolExecutor(1) as pool, held_sync(system, path) as has_begun:
        committing = pool.submit(log.commit)
        assert has_begun.wait(60)
        with pytest.raises(ws.KernelError, match="unavailable"):
            notes.replay(2, commit=True)
    committing.result()
    assert notes.replay(3, commit=True)
    assert stored(path) == both(1, 3)


def test_a_failed_commit_fails_later_replays(dev, path, system):
    log = ws.Log.create(path, partitions=2, durability="on_commit", device=dev)
    notes = Notes(dev, log)
    assert notes.replay(1)
    system.fail("pwrite", errno.ENOSPC)
    for call in (log.commit, lambda: notes.replay(2), log.close):
        with pytest.raises(ws.StorageError, match="No space"):
            call()
        system.restore()
    assert stored(path) == both()
