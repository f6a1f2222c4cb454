import os

import pytest

import warpstore as ws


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
def cpu():
    if "cpu" not in present_devices():
        pytest.skip("WARPSTORE_DEVICE picks another device")
    return ws.device("cpu")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.npy"
