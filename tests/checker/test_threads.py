"""Threads that launch at once under a check, and whose errors each check answers for."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from racing import SOURCE, launch

import warpstore as ws
from warpstore.arrays.paged_file import PagedFile
from warpstore.checker import variants

READ = "#include <warpstore.cuh>\n__global__ void k(ws::Array<const int> y, int i) { y[i]; }"


@pytest.fixture
def read(dev, cache, path):
    """Launch a kernel that reads one element of an array of four."""
    np.save(path, np.zeros(4, "int32"))
    kernel, array = dev.compile(READ, "k"), cache.open(path)
    return lambda index: kernel.launch(1, 1, array, index)


@pytest.fixture
def on_thread():
    """Run calls on one other thread, which stays alive between them."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda call, *arguments: pool.submit(call, *arguments).result(100)


def test_threads_that_launch_at_once_share_one_variant(dev, monkeypatch):
    instrument, calls, start = variants.instrument, [], threading.Barrier(4, timeout=100)

    def counted(*arguments, **options):
        calls.append(None)
        return instrument(*arguments, **options)

    def work(_):
        out = dev.zeros(2, "int32")
        start.wait()
        for _ in range(5):
            kernel.launch(2, 1, out)

    monkeypatch.setattr(variants, "instrument", counted)
    kernel = dev.compile(f"{SOURCE}// a kernel that no other test has checked", "racy")
    with ws.check(raises=False) as report, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert (len(calls), report.launches, report.gaps) == (1, 20, [])
    assert [each.count for each in report.findings] == [20]


def test_an_error_of_an_idle_thread_is_raised_by_the_check_that_had_its_launch(
    dev, read, on_thread
):
    with pytest.raises(IndexError, match="index 9"), ws.check():
        on_thread(read, 9)
    dev.synchronize()
    with pytest.raises(IndexError, match="index 9"):  # before that thread uses a wrong result
        on_thread(dev.synchronize)


def test_a_check_leaves_the_error_of_a_thread_with_its_own_check(dev, read, on_thread):
    def fail():
        with ws.check(raises=False) as report:
            read(9)
        return report

    with ws.check() as report:
        assert "no call raised its error" in str(on_thread(fail))
        launch(dev, "clean")
    assert report.complete
    with pytest.raises(IndexError, match="index 9"):
        on_thread(dev.synchronize)


def test_a_check_leaves_the_error_of_a_thread_whose_kernels_it_skips(dev, read, on_thread):
    with ws.check(kernels="clean") as report:
        on_thread(read, 9)
        launch(dev, "clean")
    assert report.complete
    with pytest.raises(IndexError, match="index 9"):
        on_thread(dev.synchronize)


def test_an_error_that_the_host_finds_after_the_last_launch_is_raised(dev, read, monkeypatch):
    errors = [ws.StorageError("the file changed")]
    monkeypatch.setattr(PagedFile, "verify_freshness", lambda _: errors.pop() if errors else None)
    with pytest.raises(ws.StorageError, match="the file changed"), ws.check():
        read(0)
    dev.synchronize()
