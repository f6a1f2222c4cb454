"""Containers in other libraries' kernels, through `view`."""

import ctypes
import runpy
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from support import run_script, saved

import warpstore as ws
from warpstore.runtime import view_lease
from warpstore.runtime.kernel import loaded

EXAMPLES = Path(__file__).parents[2] / "examples"
SOURCE = """
#include <warpstore.cuh>
using Key = unsigned long long;
extern "C" __global__ void use(ws::Array<unsigned> y, ws::Log log, ws::SkipList<Key, Key> index,
                               ws::Store<unsigned> store, Key first) {
  Key i = first + threadIdx.x;
  unsigned value = y[i] + 1;
  y.store(i, value);
  if (log.append(value) && store.put(i, &value)) index.insert(i, value);
}"""


@pytest.fixture
def containers(dev, cache, path):
    saved(path, 4000)
    small = {"cache": "1MiB", "staging": "1MiB"}
    with (
        ws.Log.create(path.with_name("log"), partitions=32, device=dev) as log,
        ws.Store.create(path.with_name("store"), dtype="uint32", device=dev, **small) as store,
    ):
        yield cache.open(path, mode="r+"), log, ws.SkipList(capacity=64, device=dev), store


@pytest.fixture(params=["bytes", "cupy"])
def launch(request, dev):
    """A kernel whose containers warpstore does not know."""
    if request.param == "bytes":
        kernel = dev.load_ptx(loaded(dev.compile(SOURCE, "use")).compiled.ptx, "use")
        return lambda *views, first: kernel[1, 32](*map(bytes, views), first)
    if dev.name == "cpu":
        pytest.skip("CuPy needs a GPU")
    options = ("-std=c++17", f"-I{ws.include_dir()}")
    kernel = pytest.importorskip("cupy").RawKernel(SOURCE, "use", options)
    return lambda *views, first: kernel((1,), (32,), (*views, np.uint64(first)))


def test_each_container_keeps_what_the_kernel_did_and_its_errors_arrive(containers, launch, path):
    y, log, index, store = containers
    expected = np.load(path)[1000:1032] + 1
    with y.view() as a, log.view() as b, index.view() as c, store.view() as d:
        launch(a, b, c, d, first=1000)
    y.flush()
    store.commit()
    assert (np.load(path)[1000:1032] == expected).all()
    assert [log.read(p, "uint32")[0] for p in range(32)] == expected.tolist()
    assert (index.range()[1].numpy() == expected).all()
    assert (store.get(np.arange(1000, 1032))[0].numpy() == expected).all()

    with y.view() as a, log.view() as b, index.view() as c, store.view() as d:
        launch(a, b, c, d, first=4000)
    with pytest.raises(IndexError, match="out of range for 4000 elements"):
        y.flush()
    with pytest.raises(ws.KernelError):
        store.commit()
    assert len(index) == len(store) == 32


def test_what_would_spoil_an_open_view_is_refused_and_nothing_is_lost(containers, cache, dev):
    y, log, index, store = containers
    index.insert([1], [2])
    store.put([1], [2])
    y[0] = 2
    for container, calls in [
        (y, [y.close, y.flush, cache.close]),
        (log, [log.close, log.clear]),
        (index, [lambda: index.reserve(10_000), lambda: index.insert(range(999), range(999))]),
        (store, [store.close, store.compact, lambda: store.put([1], [3])]),
    ]:
        with container.view():
            for call in calls:
                with pytest.raises(ValueError, match="a view of that is open"):
                    call()
            assert dev.zeros(1, "int8").numpy() == 0
    store.put([5], [6])
    assert store.get([1, 5])[0].numpy().tolist() == [2, 6]
    assert (len(index), y[0].numpy(), log.sizes().sum()) == (1, 2, 0)


def test_another_thread_waits_for_the_block_but_not_for_ever(cache, path, dev, monkeypatch):
    saved(path, 8)
    x, outcomes = cache.open(path), []

    def close():
        try:
            outcomes.append(x.close())
        except ValueError as error:
            outcomes.append(error)

    with x.view():
        with monkeypatch.context() as patch:
            patch.setattr(view_lease, "_PATIENCE_SECONDS", 0.01)
            (hasty := threading.Thread(target=close)).start()
            hasty.join()
        (patient := threading.Thread(target=close)).start()
        patient.join(0.1)
        assert patient.is_alive()
        assert x[:].numpy().all()
    patient.join()
    assert [type(each) for each in outcomes] == [ValueError, type(None)]
    with pytest.raises(ValueError, match="is closed"), x.view():
        pass


@pytest.mark.no_memcheck("a stream must stay busy for longer than the calls take")
def test_the_lease_lasts_until_the_stream_is_done(cache, path, dev):
    if dev.name == "cpu":
        pytest.skip("needs streams")
    torch = pytest.importorskip("torch")
    saved(path, 8)
    x, side = cache.open(path), torch.cuda.Stream()
    with torch.cuda.stream(side), x.view():
        torch.cuda._sleep(10**9)
    assert not side.query()
    x.close()
    assert side.query()


def test_a_view_left_open_does_not_cost_the_flush_at_exit(dev, path):
    script = """
import sys, warpstore as ws
y = ws.Cache("1MiB").create(sys.argv[1], 4, "int32")
y[1] = 7
view = y.view()
view.__enter__()
"""
    done = run_script(script, dev, path)
    assert (done.returncode, done.stderr, np.load(path)[1]) == (0, "", 7)


def test_the_cupy_example(dev, tmp_path, monkeypatch):
    if dev.name == "cpu":
        pytest.skip("CuPy needs a GPU")
    pytest.importorskip("cupy")
    monkeypatch.chdir(tmp_path)
    assert runpy.run_path(str(EXAMPLES / "cupy_view.py"))["main"]() == 0


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_nvcc_example(dev, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(EXAMPLES / "extension" / "run.py"))
    if dev.name == "cpu":  # it can only be built
        assert isinstance(example["build"](tmp_path, "sm_90"), ctypes.CDLL)
    else:
        assert example["main"]() == 0
        assert "out of range" in capsys.readouterr().out
