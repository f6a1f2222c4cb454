import pytest

from warpstore.log import writer
from warpstore.service import ring


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.log"


@pytest.fixture(params=["own", "thread"])
def ring_dev(request, dev, monkeypatch):
    """`dev`. On the CPU device, with the scheduler as the ring's consumer and with a thread."""
    if request.param == "thread":
        if dev.name != "cpu":
            pytest.skip("a GPU always uses the thread")
        monkeypatch.setattr(ring, "needs_thread", lambda backend: True)
    return dev


@pytest.fixture
def little_slack(monkeypatch):
    """A compaction comes after a few commits."""
    monkeypatch.setattr(writer, "SLACK", 4 * 4096)
