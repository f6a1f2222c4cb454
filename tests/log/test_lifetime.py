"""Making, opening and closing logs, and calls that Ctrl-C, a fork or an exit cuts short."""

import errno
import gc
import itertools
import threading
import time
import weakref

import numpy as np
import pytest
from logs import Call, Script, append, contents, interrupted, stored
from support import interrupting, run_script
from system import holdings

import warpstore as ws
from warpstore.runtime.kernel import loaded


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"partitions": 0}, ValueError, "from 1 to"),
        ({"partitions": 2**28 + 1}, ValueError, "from 1 to"),
        ({"partitions": 2.0}, TypeError, "whole number"),
        ({"capacity": 0}, ValueError, "from 1 B to 32 GiB"),
        ({"capacity": "33GiB"}, ValueError, "from 1 B to 32 GiB"),
        ({"kind": "block"}, ValueError, "'thread' or 'shared'"),
        ({"durability": True}, ValueError, "'always' or 'on_commit'"),
        ({"partitions": 2**28, "capacity": "32GiB"}, ws.CapacityError, "room"),
    ],
)
def test_a_bad_argument_creates_nothing(dev, path, options, kind, message):
    with pytest.raises(kind, match=message):
        ws.Log.create(path, **{"partitions": 1, "device": dev} | options)
    assert not list(path.parent.iterdir())


def test_a_file_is_replaced_only_if_asked(dev, path):
    with pytest.raises(FileNotFoundError):
        ws.Log.open(path, device=dev)
    with ws.Log.create(path, partitions=2, device=dev) as log:
        records = append(log, 4)
    with pytest.raises(FileExistsError):
        ws.Log.create(path, partitions=1, device=dev)
    assert stored(path) == records
    with ws.Log.create(path, partitions=1, overwrite=True, device=dev) as log:
        assert (log.partitions, log.capacity, stored(path)) == (1, 4096, [b""])


def test_a_second_writer_is_refused(dev, path):
    script = "import sys, warpstore as ws; ws.Log.open(sys.argv[1])"
    with ws.Log.create(path, partitions=1, device=dev) as log:
        for second in (
            ws.Log.open,
            lambda *a, **k: ws.Log.create(*a, partitions=1, overwrite=True, **k),
        ):
            with pytest.raises(ws.StorageError, match="open for writing") as caught:
                second(path, device=dev)
            assert caught.value.errno == errno.EBUSY
        assert "open for writing" in run_script(script, dev, path).stderr
        assert append(log, 4) == stored(path)


def test_reading(dev, path):
    with ws.Log.create(path, partitions=2, device=dev) as log:
        record, _ = append(log, [12, 0])
        pairs = np.dtype([("key", "u4"), ("value", "u2")])
        assert log.read(0, pairs).tobytes() == log.read(np.int8(0)).tobytes() == record
        assert (log.read(1, "float64").shape, log.read(1).dtype) == ((0,), np.uint8)
        with pytest.raises(ValueError, match="12 bytes, which is no whole number of float64"):
            log.read(0, "float64")
        for partition in (2, -1):
            with pytest.raises(IndexError, match=f"partition {partition} is out of range"):
                log.read(partition)


def test_a_log_is_only_for_a_parameter_that_is_one(dev, path, tmp_path):
    source = """#include <warpstore.cuh>
    extern "C" __global__ void k(ws::Log log, ws::Array<const char> x) {
      if (log.append(x[0])) {}
    }"""
    kernel = dev.compile(source, "k")
    np.save(tmp_path / "x.npy", np.array([7], "int8"))
    with (
        ws.Log.create(path, partitions=1, device=dev) as log,
        ws.Cache("32KiB", device=dev) as cache,
    ):
        x = cache.open(tmp_path / "x.npy")
        for arguments in ((x, x), (log, log), (dev.zeros(1, "int8"), x)):
            with pytest.raises(TypeError, match="it takes a ws::"):
                kernel.launch(1, 1, *arguments)
        dev.load_ptx(loaded(kernel).compiled.ptx, "k").launch(1, 1, log, x)
        assert contents(log) == [b"\7"]


def test_records_that_compile_and_one_that_does_not(dev):
    source = """#include <cuda_fp16.h>
    #include <warpstore.cuh>
    extern "C" __global__ void k(ws::Log log, __half2* x) { if (log.append(%s)) {} }"""
    dev.compile(source % "*x", "k")
    with pytest.raises(ws.CompileError, match="give a count of bytes"):
        dev.compile(source % "x", "k")


def test_a_closed_log_holds_nothing(ring_dev, path):
    ws.Log.create(path, partitions=1, durability="on_commit", device=ring_dev).close()
    before, threads = holdings(), threading.active_count()
    with ws.Log.open(path, device=ring_dev) as log:
        memory = weakref.ref(log._state.partitions._words)
        append(log, 4)
    assert memory() is None
    assert not holdings() - before
    assert threading.active_count() <= threads
    for call in (log.commit, log.clear, log.sizes, lambda: log.read(0), lambda: append(log, 1)):
        with pytest.raises(ValueError, match="is closed"):
            call()
    log.close()


def test_closing_raises_a_kernels_error_and_still_commits(dev, path):
    log = ws.Log.create(path, partitions=1, durability="on_commit", device=dev)
    records = append(log, 4)
    Script(Call.SIZE, 0, 5).start(log)
    with pytest.raises(IndexError):
        log.close()
    assert stored(path) == records


def test_a_collected_log_is_committed_even_if_another_fails(dev, system, tmp_path):
    paths = [tmp_path / f"{n}.log" for n in range(3)]
    logs = [ws.Log.create(each, partitions=1, durability="on_commit", device=dev) for each in paths]
    records = [append(log, 4) for log in logs]
    dev.synchronize()
    system.fail("pwrite", errno.EIO, paths[1])
    del logs
    gc.collect()
    with pytest.raises(ws.StorageError, match=r"1\.log"):
        dev.synchronize()
    with ws.Log.open(paths[0], device=dev) as log:
        assert (contents(log), stored(paths[2])) == (records[0], records[2])


@pytest.mark.parametrize("name", ["commit", "clear", "close"])
def test_ctrl_c_anywhere_in_a_call_loses_nothing(dev, folder_in_memory, name):
    path, options = folder_in_memory / "x.log", {"durability": "on_commit", "overwrite": True}
    for number in itertools.count():
        log = ws.Log.create(path, partitions=2, device=dev, **options)
        append(log, 5, commit=True)
        append(log, 6, seed=1)
        whole = contents(log)
        if not interrupted(getattr(log, name), number):
            log.close()
            break
        if name != "close":
            now = contents(log)
            assert now == whole or (name, now) == ("clear", [b"", b""])
            whole = [a + b for a, b in zip(now, append(log, 7, commit=True, seed=2), strict=True)]
            assert stored(path) == whole
        log.close()
        assert stored(path) == whole
    assert number > 5


def test_ctrl_c_waits_for_the_writes_of_a_large_commit(dev, system, path):
    begun, ended, fetches = threading.Event(), threading.Event(), itertools.count()

    def slow(real, *arguments):
        if not begun.is_set():
            begun.set()
            time.sleep(0.2)
        result = real(*arguments)
        ended.set()
        return result

    def fetch(*arguments, **options):
        if next(fetches) and begun.wait(60):
            raise KeyboardInterrupt
        return move(*arguments, **options)

    options = {"capacity": "4MiB", "durability": "on_commit", "device": dev}
    with ws.Log.create(path, partitions=2, **options) as log:
        records, stacks = append(log, 4 << 20), log._state.partitions
        move, stacks.move = stacks.move, fetch
        system.replace("pwrite", slow)
        with pytest.raises(KeyboardInterrupt):
            log.commit()
        assert ended.is_set()
        del stacks.move
        assert stored(path) == [b"", b""]
    assert stored(path) == records


PROLOGUE = """
import os, signal, sys, threading
import numpy as np, warpstore as ws
from logs import *
dev = ws.device()
log = ws.Log.create(sys.argv[1], partitions=64, capacity="1MiB", durability="on_commit")
"""


def test_exit_commits_and_a_forked_child_does_not(dev, path):
    script = """
append(log, 100_000)
if dev.name == "cpu" and not os.fork():
    try:
        log.commit()
    except ws.DeviceError:
        sys.exit()
    os._exit(1)
assert dev.name != "cpu" or os.wait()[1] == 0
assert not any(stored(sys.argv[1]))
"""
    done = run_script(PROLOGUE + script, dev, path)
    assert (done.returncode, done.stderr) == (0, "")
    assert [len(each) for each in stored(path)] == [100_000] * 64


def test_ctrl_c_stops_a_kernel_that_commits_and_the_log_goes_on(dev, path):
    script = '''
forever = dev.compile("""#include <warpstore.cuh>
__global__ void forever(ws::Log log) { while (log.clear() && log.append(7) && log.commit()) {} }
""", "forever")
append(log, 4, commit=True)
'''
    script += interrupting("forever.launch(1, 64, log)")
    script += """
append(log, 4, commit=True)
print(stored(sys.argv[1]) == contents(log))
"""
    done = run_script(PROLOGUE + script, dev, path)
    assert (done.stdout, done.stderr) == ("stopped\nTrue\n", "")
