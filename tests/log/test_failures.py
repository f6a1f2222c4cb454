"""A log whose disk, consumer thread or kernel fails."""

import contextlib
import errno
import itertools
import threading
import time
from collections import Counter

import numpy as np
import pytest
from logs import KINDS, Call, Script, append, contents, stored
from support import full_grid
from system import Trap, holdings

import warpstore as ws
from warpstore.log.partitions import Column
from warpstore.service import backoff, ring, ring_consumer


@pytest.fixture
def tmp_path(folder_in_memory):
    return folder_in_memory


def fails_permanently(log, kind, message):
    for call in (log.sizes, log.commit, log.clear, lambda: append(log, 1), log.close):
        with pytest.raises(kind, match=message):
            call()
    log.close()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("call", ["pwrite", "fdatasync"])
def test_a_failure_releases_the_kernel_and_is_permanent(ring_dev, system, path, kind, call):
    threads = full_grid(ring_dev) // 8
    log = ws.Log.create(path, partitions=threads, capacity=64, kind=kind, device=ring_dev)
    first = append(log, 8)
    system.fail(call, errno.ENOSPC)
    script = Script(Call.APPEND, np.full((2, threads), 8), seed=1).start(log)
    with pytest.raises(ws.StorageError, match="No space") as caught:
        ring_dev.synchronize()
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(path))
    assert not script.results().any()
    system.restore()
    fails_permanently(log, ws.StorageError, "No space")
    assert [each[:8] for each in stored(path)] == first


def test_threads_at_a_lock_do_not_each_try_a_failed_disk(ring_dev, system, path):
    options = {"kind": "shared", "durability": "on_commit", "device": ring_dev}
    log = ws.Log.create(path, partitions=1, capacity="5MiB", **options)
    append(log, 5 << 20)
    system.fail("pwrite", errno.EIO)
    Script(np.full(1024, Call.COMMIT)).start(log)
    with pytest.raises(ws.StorageError):
        ring_dev.synchronize()
    assert log._state.ring._tickets() < 4 * (5 << 20) // ring_consumer.SLOT_BYTES
    fails_permanently(log, ws.StorageError, "Input/output")


def life(dev, path):
    """Yields each time that one more record is acknowledged, or with None when it is cleared."""
    with ws.Log.create(path, partitions=1, durability="on_commit", device=dev) as log:
        yield 0
        for count in range(1, 7):
            Script([[Call.APPEND], [Call.COMMIT]], 4).start(log).results()
            yield count
        append(log, 4)
        log.commit()
        yield 7
    with ws.Log.open(path, device=dev) as log:
        append(log, 4)
    yield 8


@pytest.mark.usefixtures("little_slack")
@pytest.mark.parametrize(
    "call", ["pread", "pwrite", "fdatasync", "ftruncate", "os.open", "os.pread", "os.fsync"]
)
def test_each_call_fails_in_turn(dev, system, disk, monkeypatch, call):
    path, trap = disk.folder / "x.log", Trap()
    trap.set_in(call, system, disk, monkeypatch)
    before = holdings()
    for number in itertools.count():
        path.unlink(missing_ok=True)
        disk.settle()
        trap.arm(number)
        acknowledged = []
        with contextlib.suppress(ws.StorageError):
            acknowledged.extend(life(dev, path))
        sprung = trap.sprung
        trap.arm(None)
        assert not holdings() - before
        if acknowledged:
            [stack] = stored(disk.crash() / "x.log")
            assert len(stack) // 4 - acknowledged[-1] in (0, 1)
        else:
            assert not list(disk.folder.iterdir())
        # Only a file that cannot be opened for O_DIRECT is used another way.
        assert (8 in acknowledged) != sprung or call == "os.open"
        if not sprung:
            break
    assert number


def test_short_and_interrupted_writes_are_continued(dev, system, path):
    turns = itertools.count()

    def reluctant(real, descriptor, memory, nbytes, position):
        return real(descriptor, memory, 4096, position) if next(turns) % 2 else -errno.EINTR

    with ws.Log.create(path, partitions=9, device=dev) as log:
        system.replace("pwrite", reluctant)
        assert append(log, 4000) == stored(path)


def test_a_file_cut_short_while_open(dev, path):
    log = ws.Log.create(path, partitions=1, device=dev)
    append(log, 4)
    path.write_bytes(path.read_bytes()[:13000])
    Script(Call.APPEND, 4).start(log)
    fails_permanently(log, ws.StorageError, "cut short while open")


@pytest.mark.parametrize("by_kernel", [False, True])
def test_changes_that_make_no_sense_never_reach_the_file(dev, path, by_kernel):
    log = ws.Log.create(path, partitions=1, durability="on_commit", device=dev)
    first = append(log, 4, commit=True)
    append(log, 40)
    log._state.partitions.set(Column.KEPT, np.array([20]))
    Script(Call.COMMIT if by_kernel else Call.NOTHING).start(log)
    with pytest.raises(ws.KernelError, match="make no sense"):
        log.commit()
    fails_permanently(log, ws.KernelError, "make no sense")
    assert stored(path) == first


@pytest.fixture
def short_timeout(dev, monkeypatch):
    monkeypatch.setattr(ring, "needs_thread", lambda backend: True)
    monkeypatch.setattr(backoff, "HOST_TIMEOUT_SECONDS", 0.5)
    return dev


@pytest.mark.no_memcheck("it gives kernels a time limit of under a second")
def test_a_slow_sync_is_progress(short_timeout, system, path):
    with ws.Log.create(path, partitions=2, device=short_timeout) as log:
        append(log, 1)
        system.replace("fdatasync", lambda real, descriptor: time.sleep(1.2) or 0)
        append(log, 1, threads=1)
        system.restore()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("nbytes", [10, 5 << 20])
@pytest.mark.no_memcheck("it gives kernels a time limit of under a second")
def test_a_kernel_gives_up_on_a_silent_host_and_the_log_goes_on(
    short_timeout, path, monkeypatch, kind, nbytes
):
    with ws.Log.create(path, partitions=2, capacity="6MiB", kind=kind, device=short_timeout) as log:
        first = append(log, 3)
        with monkeypatch.context() as patch:
            log._state.ring.stop()
            patch.setattr(ring.RingBuffer, "_start", lambda self: None)
            script = Script(Call.APPEND, nbytes).start(log)
            with pytest.raises(ws.KernelError, match="service threads"):
                short_timeout.synchronize()
        assert not script.results().any()
        assert stored(path) == first
        append(log, 5)
        assert stored(path) == contents(log)


@pytest.mark.no_memcheck("it gives kernels a time limit of under a second")
def test_a_sync_that_is_stuck_holds_up_the_repair(short_timeout, system, path):
    may_go_on, errors = threading.Event(), short_timeout._runtime.errors

    def stuck(real, descriptor):
        errors.abort()
        return 0 if may_go_on.wait(60) else -errno.EIO

    with ws.Log.create(path, partitions=1, device=short_timeout) as log:
        system.replace("fdatasync", stuck)
        Script(Call.APPEND, 4).start(log)
        with pytest.raises(ws.KernelError, match="interrupted"):
            short_timeout.synchronize()
        with pytest.raises(ws.KernelError, match="still stuck"):
            append(log, 4)
        system.restore()
        may_go_on.set()
        append(log, 4)
        assert stored(path) == contents(log)


DYING = """#include <warpstore.cuh>
// A record is its length, its thread and its turn, over and over. The last thread traps.
extern "C" __global__ void die(ws::Log log, int* committed, int fuse) {
  if (threadIdx.x == blockDim.x - 1) {
    while (fuse--) __nanosleep(100);
    __trap();
  }
  for (int turn = 0; turn < 200; ++turn) {
    unsigned char record[15], bytes = 3 + 3 * ((threadIdx.x + turn) % 5);
    for (int at = 0; at < bytes; at += 3) {
      record[at] = bytes, record[at + 1] = threadIdx.x, record[at + 2] = turn;
    }
    if (!log.append(record, bytes)) return;
    if (turn % 4 == 3 && log.commit()) committed[threadIdx.x] = turn + 1;
  }
}"""


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("writers", [1, 24])
@pytest.mark.slow
def test_a_kernel_that_dies_leaves_whole_records_and_all_that_it_committed(
    cpu, path, kind, writers
):
    partitions = 1 if kind == "shared" else writers
    options = {"capacity": 1 << 17, "kind": kind, "durability": "on_commit", "overwrite": True}
    for seed in range(25):
        dev = ws.device("cpu", seed=seed)
        committed, turns = dev.zeros(writers, "int32"), Counter()
        with ws.Log.create(path, partitions=partitions, device=dev, **options) as log:
            first = append(log, 8)
            with pytest.raises(ws.KernelError, match="trap"):
                dev.compile(DYING, "die").launch(1, writers + 1, log, committed, 1 + 2 * seed)
            last = append(log, 8, commit=True, seed=1)
            assert stored(path) == contents(log)
            lost = pytest.raises(ws.StorageError, match="were lost")
            with lost if log._state._dropped_bytes else contextlib.nullcontext():
                log.close()
        for data, start, end in zip(stored(path), first, last, strict=True):
            assert (data[:8], data[-8:]) == (start, end)
            rest = data[8:-8]
            while rest:
                nbytes, thread, _ = rest[:3]
                assert nbytes
                assert rest[:nbytes] == bytes([nbytes, thread, turns[thread]]) * (nbytes // 3)
                rest, turns[thread] = rest[nbytes:], turns[thread] + 1
        assert all(turns[thread] >= count for thread, count in enumerate(committed.numpy()))
    assert committed.numpy().any()


def test_an_abort_stops_commits_that_never_wait_long(dev, system, path):
    errors, calls = dev._runtime.errors, np.tile([[Call.APPEND], [Call.POP]], (400, 1))
    with ws.Log.create(path, partitions=1, device=dev) as log:
        system.replace("fdatasync", lambda real, descriptor: errors.abort() or 0)
        script = Script(calls, 4).start(log)
        with pytest.raises(ws.KernelError, match="interrupted"):
            dev.synchronize()
        system.restore()
        assert not script.results()[300:].any()
