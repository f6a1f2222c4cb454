import pytest
from stores import create, shrink_segments


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def small_segments(monkeypatch):
    shrink_segments(monkeypatch.setattr)


@pytest.fixture
def store(dev, path, small_segments):
    """Rows of 16 uint32, and 256 of them to a segment."""
    with create(path, dev) as store:
        yield store
