"""Launches that repeat an earlier one skip most checks, and must still notice every change."""

import os
import time

import numpy as np
import pytest
from support import kernel, pick, saved

import warpstore as ws
from warpstore.runtime.launch import PreparedLaunch
from warpstore.service import layout, service

SCALE = """
__global__ void scale(const float* a, float* b, int n, float factor, const int* none) {
  if (threadIdx.x < n && !none) b[threadIdx.x] = a[threadIdx.x] * factor;
}"""


@pytest.fixture
def full(dev, monkeypatch):
    """The launches that were checked in full. The CPU device poses as a GPU, with its threads."""
    if dev.name == "cpu":
        threaded = service.Service(dev._runtime, layout.Geometry(2, 16, 8192), threaded=True)
        monkeypatch.setitem(service._services, dev._runtime, threaded)
        monkeypatch.setattr(dev._runtime.backend, "is_emulated", False)
    seen, real = [], PreparedLaunch.launch
    monkeypatch.setattr(PreparedLaunch, "launch", lambda *args: seen.append(1) or real(*args))
    monkeypatch.setattr("warpstore.arrays.page_cache._ADMITTED_SECONDS", 1000)
    return seen


@pytest.fixture
def cache(dev, full):
    with ws.Cache("64KiB", device=dev) as cache:
        yield cache


def test_new_arguments_are_packed_and_wrong_ones_refused(dev, full):
    scale = dev.compile(SCALE, "scale")
    for n in (1, 2, 3):
        a, b = dev.asarray(np.arange(1, 5, dtype="float32")), dev.zeros(4, "float32")
        scale.launch(1, 4, a, b, n, n / 2, None)
        assert b.numpy().tolist() == [n / 2 * (k + 1) * (k < n) for k in range(4)]
    assert len(full) == 1
    with pytest.raises(TypeError, match=r"argument 2 .* holds int32"):
        scale.launch(1, 4, a, dev.zeros(4, "int32"), 1, 1.0, None)
    with pytest.raises(ValueError, match=r"argument 3 .* does not fit"):
        scale.launch(1, 4, a, b, 2**31, 1.0, None)
    with pytest.raises(TypeError, match="argument 3"):
        scale.launch(1, 4, a, b, 1.0, 1.0, None)
    with pytest.raises(TypeError, match="takes 5 arguments"):
        scale.launch(1, 4, a, b)


def test_an_error_a_close_and_an_observer_are_noticed(dev, full, cache, path):
    data = saved(path, 100)
    x = cache.open(path)
    assert [pick(x, [k]).numpy() for k in range(5)] == data[:5].tolist()
    assert len(full) == 1
    with pytest.raises(IndexError, match="index 100"):
        pick(x, [100]).numpy()
    assert pick(x, [7]).numpy() == data[7]
    with ws.check() as report:
        pick(x, [7])
    assert report.launches == 1
    x.close()
    with pytest.raises(ValueError, match="closed"):
        pick(x, [7])


def test_a_write_after_a_flush_is_flushed_too(dev, full, cache, path):
    y = cache.create(path, 8, "uint32")
    for value in (1, 2, 3):
        y[:] = value
        y[:] = 10 * value
        y.flush()
        assert np.load(path).tolist() == [10 * value] * 8


def test_a_rewritten_file_is_read_afresh(dev, full, cache, path):
    saved(path, 100)
    x, indices, out = cache.open(path), dev.zeros(1, "int64"), dev.zeros(1, "uint32")
    for _ in range(3):
        kernel(dev, "pick<unsigned>").launch(1, 1, x, indices, 1, out)
    dev.synchronize()
    with path.open("r+b") as file:
        file.seek(-400, os.SEEK_END)
        file.write(np.uint32(77).tobytes())
    os.utime(path, ns=(1, 1))
    time.sleep(0.6)
    kernel(dev, "pick<unsigned>").launch(1, 1, x, indices, 1, out)
    assert out.numpy() == 77


def test_a_gather_by_a_tensor_repeats_and_refuses_what_it_should(dev, full, cache, path):
    torch = pytest.importorskip("torch")
    if dev.name == "cpu":
        pytest.skip("only a GPU's tensors are read directly")
    table = torch.from_numpy(saved(path, (100, 4), "int32")).cuda()
    x, out = cache.open(path), torch.empty((2, 3, 4), dtype=torch.int32, device="cuda")
    for _ in range(4):
        indices = torch.randint(-100, 100, (2, 3), device="cuda")
        assert torch.equal(torch.from_dlpack(x[indices]), table[indices])
        assert torch.equal(torch.from_dlpack(x.take(indices, out=out)), table[indices])
        assert torch.equal(out, table[indices])
    assert len(full) == 1
    with pytest.raises(TypeError, match="out holds"):
        x.take(indices, out=out.float())
    with pytest.raises(ValueError, match="out has the shape"):
        x.take(indices, out=out[:1])
    with pytest.raises(IndexError, match="index 100"):
        x[torch.full_like(indices, 100)].numpy()
    x.close()
    with pytest.raises(ValueError, match="closed"):
        x[indices]
