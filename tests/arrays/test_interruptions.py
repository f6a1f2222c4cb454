"""Kernels and calls that are stopped half way, and processes that fork or exit."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import KERNELS, interrupting, kernel, pick, run_script, same_bytes, saved

import warpstore as ws


def test_a_cache_survives_a_kernel_that_dies_holding_pins(cpu, path):
    data = saved(path, (64, 1024))
    source = (
        KERNELS.read_text()
        + """
      __global__ void die(Words x, int* out) {
        auto page = x.pin(thread_index() * 1024);
        out[1 + x[thread_index() * 999]] = 0;
      }"""
    )
    with ws.Cache("64KiB", device=cpu) as cache:
        x = cache.open(path)
        with pytest.raises(ws.KernelError, match=r"die\.cu"):
            cpu.compile(source, "die").launch(12, 1, x, cpu.zeros(1, "int32"))
        out = cpu.zeros(16, "uint32")
        cpu.compile(source, "pin_all").launch(1, 16, x, 1024, out)
        assert same_bytes(out, data[:16, 0])


PROLOGUE = """
import os, signal, sys, threading
import numpy as np, warpstore as ws
from support import kernel, pick
dev = ws.device()
x = ws.Cache("32KiB").open(sys.argv[1])
forever = kernel(dev, "read_forever")
"""


def test_ctrl_c_stops_a_kernel_and_the_cache_still_works(dev, path):
    saved(path, (500, 1024))
    script = (
        interrupting("forever.launch(8, 64, x)")
        + """
print(np.array_equal(x[:].numpy(), np.load(sys.argv[1])))
"""
    )
    done = run_script(PROLOGUE + script, dev, path)
    assert done.stdout.split() == ["stopped", "True"], done.stderr


def test_exit_stops_a_running_kernel(dev, path):
    saved(path, (500, 1024))
    script = """
thread = threading.Thread(target=forever.launch, args=(8, 64, x), daemon=True)
thread.start()
thread.join(0.5)
"""
    done = run_script(PROLOGUE + script, dev, path)
    assert (done.returncode, done.stderr) == (0, "")


def test_exit_reports_an_error_that_nothing_saw(dev, path):
    saved(path, 10)
    done = run_script(PROLOGUE + "pick(x, [10]); dev._runtime.backend.synchronize()", dev, path)
    assert "index 10 is out of range" in done.stderr


def test_a_kernel_that_dies_while_reporting_leaves_the_record_usable(cpu, path):
    saved(path, 10)
    source = (
        KERNELS.read_text()
        + """
      __global__ void unguarded(Words x, unsigned* out) { out[threadIdx.x] = x[threadIdx.x]; }"""
    )
    with ws.Cache("32KiB", device=cpu) as cache:
        x = cache.open(path)
        for seed in range(12):
            unguarded = ws.device("cpu", seed=seed).compile(source, "unguarded")
            with pytest.raises(ws.KernelError, match="out-of-bounds"):
                unguarded.launch(1, 64, x, cpu.zeros(10, "uint32"))
            with contextlib.suppress(IndexError):
                cpu.synchronize()
            with pytest.raises(IndexError, match="index 77"):
                pick(x, [77]).numpy()


def test_any_exception_from_a_signal_leaves_the_cache_working(cpu, path):
    data = saved(path, (100, 1024))

    def expire(number, frame):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, expire)
    try:
        with ws.Cache("32KiB", device=cpu) as cache:
            x, forever = cache.open(path), kernel(cpu, "read_forever")
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGUSR1]).start()
            with pytest.raises(TimeoutError):
                forever.launch(8, 64, x)
            assert same_bytes(x[:], data)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_launch_is_leased_even_if_ctrl_c_comes_right_after_it(dev, path, monkeypatch):
    data = saved(path, (500, 1024))

    def interrupt(*arguments):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with ws.Cache("32KiB", device=dev) as cache:
        x, out = cache.open(path), dev.zeros(data.shape, "uint32")
        monkeypatch.setattr(dev._runtime.in_flight, "add", interrupt)
        with pytest.raises(KeyboardInterrupt):
            x.take(slice(None), out=out)
        assert dev._runtime.in_flight.snapshot()[-1].leases[0].resources == (cache._page_cache,)
    assert same_bytes(out, data)


def test_ctrl_c_leaves_a_with_block_as_itself(dev, path, monkeypatch):
    saved(path, (8, 1024))

    def interrupted():
        with ws.Cache("32KiB", device=dev) as cache, cache.open(path) as x:
            x[0].numpy()
            dev._runtime.errors.abort()
            # As a kernel that was already running would: with no call to clear the flag first.
            with monkeypatch.context() as patch:
                patch.setattr(dev._runtime.errors, "end_abort", lambda: None)
                x[1]
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()


def test_an_error_reaches_the_thread_that_launched_even_if_another_saw_it_first(dev, path):
    saved(path, 10)
    with ws.Cache("32KiB", device=dev) as cache, ThreadPoolExecutor(1) as other:
        out = pick(cache.open(path), [10])
        assert isinstance(other.submit(out.numpy).exception(), IndexError)
        with pytest.raises(IndexError, match="index 10"):
            out.numpy()
        other.submit(dev.synchronize).result()


@pytest.mark.parametrize("busy", [False, True])
def test_a_forked_child_works_or_is_told_why_not_and_leaves_its_parent_alone(dev, path, busy):
    saved(path, (500, 1024))
    script = f"""
x[0].numpy()
if {busy}:
    holder = threading.Thread(target=x._lock.acquire)
    holder.start(), holder.join()
if os.fork() == 0:
    try:
        print(np.array_equal(x[3].numpy(), np.load(sys.argv[1])[3]))
    except ws.DeviceError as error:
        print("spawn" in str(error) and "refused")
    sys.exit()
print(os.wait()[1])
x._lock._at_fork_reinit()
print(np.array_equal(x[:].numpy(), np.load(sys.argv[1])))
"""
    done = run_script(PROLOGUE + script, dev, path)
    child = "True" if dev.name == "cpu" and not busy else "refused"
    assert done.stdout.split() == [child, "0", "True"], done.stderr
