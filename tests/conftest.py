import gc
import os
import tempfile
from pathlib import Path

import pytest

import warpstore as ws


def pytest_collection_finish():
    """Compiling makes millions of objects, and the collector would walk the modules each time."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    """Triton's bindings would report their frozen objects as leaks."""
    gc.unfreeze()


def present_devices():
    if chosen := os.environ.get("WARPSTORE_DEVICE"):
        return [chosen]
    return sorted({"cpu", ws.device().name})


@pytest.fixture(params=present_devices())
def dev(request):
    """Each device that is present. No test may leave an error behind."""
    device = ws.device(request.param)
    yield device
    device.synchronize()


@pytest.fixture
def gpu(dev):
    if dev.name == "cpu":
        pytest.skip("needs a GPU")
    return dev


@pytest.fixture
def cpu():
    if "cpu" not in present_devices():
        pytest.skip("WARPSTORE_DEVICE picks another device")
    return ws.device("cpu")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.npy"


@pytest.fixture
def folder_in_memory():
    """If it can be, for tests in which thousands of files come and go and the disk is a model."""
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=memory) as folder:
        yield Path(folder).resolve()


@pytest.fixture
def cache(dev):
    """The smallest there is, so that pages are evicted."""
    with ws.Cache(8 * 512, page_size=512, device=dev) as cache:
        yield cache


@pytest.fixture(params=["own", "threads"])
def served(request, dev, monkeypatch):
    """`dev`. On the CPU device, with the scheduler as the service and with a GPU's threads."""
    from warpstore.service import layout, service

    if request.param == "threads":
        threaded = service.Service(dev._runtime, layout.Geometry(2, 16, 8192), threaded=True)
        monkeypatch.setitem(service._services, dev._runtime, threaded)
    return dev


@pytest.fixture
def zero_copy(monkeypatch):
    """Small files are pinned, in several pieces, and small batches are sorted."""
    from support import pin_small_files

    pin_small_files(monkeypatch)


@pytest.fixture(params=["service", "zero_copy"])
def miss_path(request, monkeypatch):
    """Each path of a miss."""
    if request.param == "zero_copy":
        request.getfixturevalue("zero_copy")
    else:
        monkeypatch.setattr("warpstore.arrays.zero_copy.LEAST_BYTES", 2**63)
    return request.param


@pytest.fixture
def system(monkeypatch):
    """Replaces the system calls on data files until the test ends."""
    from system import System

    calls = System(monkeypatch)
    yield calls
    calls.restore()


@pytest.fixture
def disk(system, monkeypatch, tmp_path):
    """A disk that forgets whatever was not synced."""
    from system import Disk

    (tmp_path / "disk").mkdir()
    return Disk(system, monkeypatch, tmp_path / "disk")


@pytest.fixture
def triton_device(dev, monkeypatch):
    """`dev`, as the device of Triton's kernels, of their scratch memory and of new tensors."""
    import torch
    from triton.runtime import _allocation

    monkeypatch.setenv("WARPSTORE_DEVICE", dev.name)
    torch.manual_seed(0)
    allocator = _allocation._allocator.set(lambda size, *_: torch.empty(size, dtype=torch.int8))
    with torch.device(dev.name):
        yield dev
    _allocation._allocator.reset(allocator)


@pytest.fixture
def hopper(dev):
    if dev._runtime.backend.architecture != 90:
        pytest.skip("needs the cpu device or a Hopper GPU")
    return dev
