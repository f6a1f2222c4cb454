import contextlib

import pytest

import warpstore as ws


@pytest.fixture
def numba_device(dev, monkeypatch):
    """Makes `dev` the default. On the CPU, Numba needs a check, so one selects no kernel."""
    monkeypatch.setenv("WARPSTORE_DEVICE", dev.name)
    idle = ws.check(kernels="no_kernel", raises=False)
    with idle if dev.name == "cpu" else contextlib.nullcontext():
        yield
