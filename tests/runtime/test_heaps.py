"""GPU memory where the driver has no memory pools."""

import itertools
from types import SimpleNamespace

import pytest
from cuda.bindings.driver import CUresult
from support import run_script

import warpstore as ws
from warpstore.backends.cuda import allocators, driver

KEPT, TOTAL = 1 << 20, 8 << 20
OK = CUresult.CUDA_SUCCESS


class Gpu:
    """A driver whose kernels run until `finish`, and which counts the calls that wait for them."""

    CUresult = CUresult

    def __init__(self):
        self.blocks, self.events, self.running, self.waits = {}, {}, False, 0
        self._numbers = itertools.count(1)

    def finish(self):
        self.running, self.events = False, dict.fromkeys(self.events, True)

    def cuCtxSynchronize(self):
        self.waits += self.running
        self.finish()
        return (OK,)

    def cuMemAlloc(self, size):
        if sum(self.blocks.values()) + size > TOTAL:
            return CUresult.CUDA_ERROR_OUT_OF_MEMORY, 0
        self.blocks[address := next(self._numbers)] = size
        return OK, address

    def cuMemFree(self, address):
        del self.blocks[address]
        return self.cuCtxSynchronize()

    def record_all_streams(self):
        self.events[number := next(self._numbers)] = not self.running
        return SimpleNamespace(done=lambda: self.events[number])

    def cuGetErrorString(self, status):
        return OK, status.name.encode()


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(allocators, "cu", fake := Gpu())
    monkeypatch.setattr(driver, "cu", fake)
    return fake


@pytest.fixture
def heap(gpu):
    return allocators.BlockCache(gpu.record_all_streams, KEPT)


def test_a_block_is_used_again_only_after_the_work_on_it(gpu, heap):
    first = heap.allocate(5000, 0)
    gpu.running = True
    heap.free(first, 5000, gpu.record_all_streams())
    second = heap.allocate(5000, 0)
    assert second != first
    heap.free(second, 5000, None)
    assert heap.allocate(5100, 0) == second
    gpu.finish()
    assert heap.allocate(5000, 0) == first


@pytest.mark.parametrize("nbytes", [0, 1, 513, 4097, 70_001, KEPT - 1, KEPT, KEPT + 1, TOTAL])
def test_a_block_is_large_enough_and_wastes_little(gpu, heap, nbytes):
    assert max(nbytes, 1) <= gpu.blocks[heap.allocate(nbytes, 0)] <= nbytes * 9 // 8 + 512


@pytest.mark.parametrize("busy", [False, True])
def test_memory_goes_back_once_the_gpu_is_idle_and_no_free_waits(gpu, heap, busy):
    heap.free(heap.allocate(2 * KEPT, 0), 2 * KEPT, gpu.record_all_streams() if busy else None)
    assert not gpu.blocks
    gpu.running = True
    heap.free(heap.allocate(2 * KEPT, 0), 2 * KEPT, gpu.record_all_streams() if busy else None)
    small = heap.allocate(1, 0)
    assert len(gpu.blocks) == 2
    gpu.finish()
    heap.free(small, 1, None)
    assert list(gpu.blocks) == [small]
    assert not gpu.waits


def test_a_full_gpu_gets_back_all_that_was_freed(gpu, heap):
    gpu.running = True
    heap.free(heap.allocate(KEPT, 0), KEPT, gpu.record_all_streams())
    whole = heap.allocate(TOTAL, 0)
    assert gpu.blocks == {whole: TOTAL}
    with pytest.raises(ws.CapacityError):
        heap.allocate(1, 0)


def test_the_collector_may_free_during_an_allocation(gpu, heap):
    held, dropped = heap.allocate(1, 0), heap.allocate(4096, 0)
    gpu.running = True
    event = SimpleNamespace(done=lambda: False)
    heap.free(held, 1, event)

    def collect_and_query():
        event.done = lambda: False
        heap.free(dropped, 4096, None)
        return False

    event.done = collect_and_query
    heap.allocate(1, 0)
    assert heap.allocate(4096, 0) == dropped


@pytest.mark.no_memcheck("a stream must stay busy for longer than the calls take")
def test_a_real_gpu_works_without_pools(dev, path):
    if dev.name == "cpu":
        pytest.skip("needs a GPU")
    pytest.importorskip("torch")
    script = """
import sys, numpy as np, torch, warpstore as ws
from blocking import blocked
from warpstore.backends.cuda import memory
memory.gpu_attribute = lambda ordinal, name: 0
memory._KEPT_SHARE = 1 / 4096
del memory.cu.cuMemPoolCreate
dev = ws.device()
np.save(sys.argv[1], np.arange(100_000))
with ws.Cache("64KiB") as cache:
    x = cache.open(sys.argv[1])
    x[[1, 2]].numpy()
    with blocked(dev, torch.cuda.Stream()):
        for count in range(1000, 100_000, 9000):
            assert (x[np.arange(count)].numpy() == np.arange(count)).all()
            dev.empty(count << 8, "f4")
dev.synchronize()
assert dev._runtime.backend._allocator.heap._held <= dev._runtime.backend._allocator.heap._kept"""
    done = run_script(script, dev, path)
    assert done.returncode == 0, done.stderr
