"""CUDA graphs, as the runtime sees them. Each container's own cases are with its tests."""

import contextlib
import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda_graphs import capturing, overwrite
from support import kernel, saved

import warpstore as ws
from warpstore.runtime.buffer import memory_of

DOUBLE = "__global__ void twice(const int* a, int* b) { b[threadIdx.x] += 2 * a[threadIdx.x]; }"


@pytest.fixture
def torch(dev):
    if dev.name == "cpu":
        pytest.skip("needs a GPU")
    return pytest.importorskip("torch")


def test_a_kernel_and_its_zeroed_result_are_replayed(dev):
    twice, a = dev.compile(DOUBLE, "twice"), dev.zeros(4, "int32")
    with capturing(dev) as graph:
        twice.launch(1, 4, a, b := dev.zeros(4, "int32"))
    for values in ([1, 2, 3, 4], [5, 6, 7, 8]):
        overwrite(a, values)
        graph.replay()
        assert b.numpy().tolist() == [2 * each for each in values]


def test_a_graph_keeps_its_memory_and_kernel_until_it_is_destroyed(dev):
    twice, b = dev.compile(DOUBLE, "twice"), dev.zeros(4, "int32")
    a = dev.asarray(np.ones(4, "int32"))
    memory = weakref.ref(memory_of(a))
    with capturing(dev) as graph:
        twice.launch(1, 4, a, b)
    del twice, a
    gc.collect()
    dev.synchronize()
    graph.replay()
    assert b.numpy().tolist() == [2] * 4
    assert memory()
    del graph
    for _ in range(1000):  # the driver says so from a thread of its own
        dev.synchronize()
        if not memory():
            break
        time.sleep(0.01)
    assert not memory()


def test_an_error_in_a_replay_reaches_python_and_the_next_replay_works(dev, cache, path):
    data = saved(path, 5000)
    x, indices, out = cache.open(path), dev.zeros(2, "int64"), dev.zeros(2, "uint32")
    pick = kernel(dev, "pick<unsigned>")
    with capturing(dev) as graph:
        pick.launch(1, 32, x, indices, 2, out)
    for raising in (dev.synchronize, out.numpy):
        overwrite(indices, [1, 5000])
        graph.replay()
        with pytest.raises(IndexError, match="index 5000"):
            raising()
        overwrite(indices, [4999, 7])
        graph.replay()
        assert out.numpy().tolist() == data[[4999, 7]].tolist()


def test_a_call_that_cannot_be_captured_leaves_the_capture_whole(dev):
    twice, a = dev.compile(DOUBLE, "twice"), dev.asarray(np.ones(4, "int32"))
    b = dev.zeros(4, "int32")
    with capturing(dev) as graph:
        for call in (a.numpy, dev.synchronize, lambda: dev.asarray([1, 2])):
            with pytest.raises(ws.DeviceError, match="cannot be captured in a CUDA graph"):
                call()
        twice.launch(1, 4, a, b)
    graph.replay()
    assert b.numpy().tolist() == [2] * 4


def test_a_captured_launch_is_a_gap_in_a_check(dev):
    twice, a = dev.compile(DOUBLE, "twice"), dev.zeros(4, "int32")
    with ws.check(raises=False) as report, capturing(dev):
        twice.launch(1, 4, a, a)
    assert "captured into a CUDA graph" in report.gaps[0]


@pytest.mark.parametrize("thread", ["own", "other"])
@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_freeing_and_other_work_leave_someone_elses_capture_alone(dev, torch, thread, mode):
    sizes = [1000] * 40 + [8 << 20] * 40 + [200 << 20]
    plain = [dev.zeros(each, "uint8") for each in sizes]
    exported = [torch.from_dlpack(dev.zeros(each, "uint8")) for each in sizes]
    twice, side = dev.compile(DOUBLE, "twice"), torch.cuda.Stream()
    dev.synchronize()

    def disturb():
        plain.clear()
        exported.clear()
        with torch.cuda.stream(side):
            twice.launch(1, 4, dev.asarray(np.ones(4, "int32")), b := dev.zeros(4, "int32"))
            assert b.numpy().tolist() == [2] * 4

    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph, capture_error_mode=mode):
        counter += 1
        disturb() if thread == "own" else pool.submit(disturb).result()
        counter += 1
    graph.replay()
    assert counter.item() == 2


def test_a_launch_on_the_default_stream_does_not_spoil_cupys_capture(dev, torch):
    cupy = pytest.importorskip("cupy")
    twice, a = dev.compile(DOUBLE, "twice"), dev.asarray(np.ones(4, "int32"))
    b, stream = dev.zeros(4, "int32"), cupy.cuda.Stream()
    stream.begin_capture()
    with pytest.raises(ws.DeviceError, match="pass the capturing stream"):
        twice.launch(1, 4, a, b)
    twice.launch(1, 4, a, b, stream=stream)
    stream.end_capture().launch(stream)
    stream.synchronize()
    assert b.numpy().tolist() == [2] * 4


def test_a_graph_with_a_closed_container_writes_no_other(dev, cache, path, tmp_path):
    source = """#include <warpstore.cuh>
      __global__ void both(ws::Log log, ws::Array<int> y) { y.store(0, log.append(1) ? 1 : -1); }"""
    both, y = dev.compile(source, "both"), cache.create(path, 1, "int32")
    with ws.Log.create(tmp_path / "log", partitions=1, device=dev) as log, capturing(dev) as graph:
        both.launch(1, 1, log, y)
    graph.replay()
    with pytest.raises(ws.KernelError, match="had been closed"):
        dev.synchronize()
    assert y[0].numpy() == 0
    with contextlib.suppress(ws.StorageError):  # which says that a write was lost
        y.close()


def test_an_array_that_is_dropped_or_closed_during_a_capture_is_flushed(dev, cache, tmp_path):
    data = saved(tmp_path / "x.npy", 10)
    x, indices = cache.open(tmp_path / "x.npy"), dev.asarray(np.array([3]))
    y, z = (cache.create(tmp_path / f"{name}.npy", 4, "int32") for name in "yz")
    y[:] = z[:] = 7
    with capturing(dev) as graph:
        x[indices]
        del y
        z.close()
        rows = x[indices]
    gc.collect()
    graph.replay()
    assert rows.numpy() == data[3]
    assert all(np.load(tmp_path / f"{name}.npy").tolist() == [7] * 4 for name in "yz")


def test_a_buffer_that_the_collector_frees_keeps_its_event_out_of_a_capture(dev, torch):
    twice, a, b = dev.compile(DOUBLE, "twice"), dev.zeros(4, "int32"), dev.zeros(4, "int32")
    cycle = [dev.zeros(4, "int32") for _ in range(8)]
    cycle.append(cycle)
    dev.synchronize()
    del cycle
    with capturing(dev) as graph:  # which collects the cycle first
        for _ in range(32):
            twice.launch(1, 4, a, b)
    graph.replay()
    dev.synchronize()
    assert b.numpy().tolist() == [0] * 4
