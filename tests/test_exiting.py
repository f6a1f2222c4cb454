"""Dropping a container flushes it, and a process that loses writes or errors does not succeed."""

import contextlib
import errno
import gc
import threading

import numpy as np
import pytest
from support import copy_into, pick, run_script, saved, slow_after

import warpstore as ws

PROLOGUE = """
import atexit, errno, multiprocessing, os, pathlib, sys, threading, time
import warpstore as ws
from support import pick
from system import System
path = pathlib.Path(sys.argv[1])
def write():
    global y
    y = ws.Cache("32KiB").create(path, 9, "uint32")
    y[:] = 5
def write_to_a_full_disk():
    write()
    System(None).fail("pwrite", errno.ENOSPC)
def stray():
    write()
    pick(y, [9])
def write_late():
    threading.Thread(target=lambda: (time.sleep(0.3), write())).start()
def in_worker(target):
    worker = multiprocessing.get_context("fork").Process(target=target)
    worker.start(), worker.join()
    sys.exit(worker.exitcode)
"""
ENDINGS = {
    "write_to_a_full_disk()": (1, "may be lost", 0),
    "in_worker(write_to_a_full_disk)": (1, "may be lost", 0),
    "in_worker(write)": (0, "", 5),
    "stray(); sys.exit(7)": (7, "index 9 is out of range", 5),
    "atexit.register(write); ws.device()": (0, "", 5),
    "stray()": (1, "index 9 is out of range", 5),
    "in_worker(stray)": (1, "index 9 is out of range", 5),
    "in_worker(write_late)": (0, "", 5),
    "atexit.register(write_to_a_full_disk)": (1, "may be lost", 0),
    "write_to_a_full_disk(); del y": (1, "was dropped", 0),
    "write_to_a_full_disk(); sys.stderr.close()": (1, "", 0),
    "stray(); del y": (1, "no call saw", 5),
    "try: stray(); y.flush()\nexcept IndexError: pass": (0, "", 5),
}


@pytest.mark.parametrize("ending", slow_after(5, ENDINGS))
def test_the_exit_status(dev, path, ending):
    status, message, value = ENDINGS[ending]
    done = run_script(PROLOGUE + ending, dev, path)
    assert (done.returncode, np.load(path)[8]) == (status, value), done.stderr
    assert message in done.stderr if message else not done.stderr


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_last_kernel_that_fails_after_a_while(dev, is_caught):
    script = f"""
import warpstore as ws
dev = ws.device()
source = "__global__ void k() {{ for (int n = 0; n < 300; ++n) __nanosleep(1000000); __trap(); }}"
try:
    dev.compile(source, "k").launch(1, 1)
    {is_caught} and dev.synchronize()
except ws.KernelError:
    if not {is_caught}:
        raise"""
    done = run_script(script, dev)
    assert done.returncode == (not is_caught), done.stderr


def test_other_exit_hooks_still_run_and_output_is_kept(dev, path):
    done = run_script(f"{PROLOGUE}atexit.register(print, 'hook'); stray(); print('end')", dev, path)
    assert (done.returncode, done.stdout.split()) == (1, ["end", "hook"])


@pytest.mark.parametrize("dropped", ["cache", "array", "cycle", "viewed"])
def test_what_is_dropped_is_on_the_disk_and_unlocked_with_no_further_call(dev, disk, dropped):
    path, kept = disk.folder / "y.npy", ws.Cache("32KiB", device=dev)
    y = (ws.Cache("32KiB", device=dev) if dropped == "cache" else kept).create(path, 9, "uint32")
    y[:] = 5
    if dropped == "viewed":
        with y.view():
            pass
    if dropped == "cycle":
        y.itself = y
    del y
    if dropped == "cycle":
        gc.collect()
    assert np.load(disk.crash() / "y.npy").tolist() == [5] * 9
    with kept, ws.Cache("32KiB", device=dev) as other:
        other.open(path, mode="r+")


def test_a_dropped_log_is_committed(dev, path):
    source = "#include <warpstore.cuh>\n__global__ void k(ws::Log log) { (void)log.append(7); }"
    kernel = dev.compile(source, "k")
    kernel.launch(1, 1, ws.Log.create(path, partitions=1, durability="on_commit", device=dev))
    copy = path.with_name("copy")
    copy.write_bytes(path.read_bytes())
    with ws.Log.open(copy, device=dev) as log:
        assert log.read(0, "int32").tolist() == [7]


def test_a_drop_in_the_middle_of_a_call_is_flushed_after_it(dev, path):
    with ws.Cache("32KiB", device=dev) as cache:
        y = cache.create(path, 9, "uint32")
        y[:] = 5
        with cache._page_cache.lock:
            del y
            gc.collect()
            assert not np.load(path).any()
        gc.collect()
        assert np.load(path).all()
        assert dev._runtime.resources._after_collection not in gc.callbacks


def test_a_drop_leaves_a_kernels_error_for_the_next_call(dev, path):
    saved(path, 10)
    with ws.Cache("32KiB", device=dev) as cache:
        y = cache.open(path, mode="r+")
        y[:] = 5
        out = pick(y, [10])
        del y
        assert (np.load(path) == 5).all()
        with pytest.raises(IndexError, match="index 10"):
            out.numpy()


def test_a_failed_drop_is_printed_and_raised_in_any_thread(dev, system, path, capsys):
    def work():
        y = cache.create(path, 9, "uint32")
        y[:] = 5
        system.fail("pwrite", errno.ENOSPC)

    with ws.Cache("32KiB", device=dev) as cache:
        (thread := threading.Thread(target=work)).start()
        thread.join()
        assert "may be lost" in capsys.readouterr().err
        with pytest.raises(ws.StorageError, match=r"(?s)No space.*may be lost"):
            cache.flush()


def test_dropping_an_array_with_lost_writes_says_so(dev, path):
    with ws.Cache("32KiB", device=dev) as cache:
        x = cache.create(path, 1, "uint32")
        copy_into(cache.create(path.with_name("y.npy"), 200, "uint32"), x)
        with pytest.raises(IndexError):
            dev.synchronize()
        with pytest.raises(ws.StorageError, match="writes were lost"):
            dev.synchronize()


def test_an_error_that_was_caught_does_not_put_off_a_drop(dev, path):
    def work():
        y = ws.Cache("32KiB", device=dev).create(path, 9, "uint32")
        y[:] = 5
        with contextlib.suppress(IndexError):
            pick(y, [9]).numpy()

    gc.disable()
    try:
        work()
        assert (np.load(path) == 5).all()
    finally:
        gc.enable()


def test_ctrl_c_during_a_drop_reaches_the_next_call_and_loses_nothing(dev, path, monkeypatch):
    def interrupt(*arguments):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with ws.Cache("32KiB", device=dev) as cache:
        y = cache.create(path, 9, "uint32")
        y[:] = 5
        monkeypatch.setattr(cache._page_cache, "write_and_sync", interrupt)
        del y
        with pytest.raises(KeyboardInterrupt):
            dev.synchronize()
        gc.collect()
        assert (np.load(path) == 5).all()


@pytest.mark.parametrize("method", slow_after(1, ["forkserver", "spawn"]))
def test_a_worker_that_opens_the_device_as_it_imports_the_script(dev, path, method):
    script = path.with_name("script.py")
    script.write_text(f"""{PROLOGUE}
ws.device()
if __name__ == "__main__":
    multiprocessing.get_context("{method}").Process(target=write).start()
""")
    run = f"import subprocess, sys; subprocess.run([sys.executable, {str(script)!r}, sys.argv[1]])"
    done = run_script(run, dev, path)
    assert np.load(path)[8] == 5, done.stderr


def test_a_first_use_in_an_exit_hook(dev, path):
    script = """
import atexit, sys, threading
import scipy  # which Numba needs, and which may refuse to be imported at exit
@atexit.register
def write():
    global y
    import warpstore as ws
    y = ws.Cache("32KiB").create(sys.argv[1], 9, "uint32")
    y[:] = 5"""
    done = run_script(script, dev, path)
    assert (done.returncode, done.stderr, np.load(path)[8]) == (0, "", 5)
