import numpy as np
import pytest

from warpstore.graph.load import load


@pytest.fixture
def edges_of():
    """A CSR's edges in its own ids, in the order stored."""

    def edges_of(csr):
        ids = np.arange(csr.vertices) if csr.ids is None else csr.ids
        sources = np.repeat(ids, np.diff(csr.offsets))
        return list(zip(sources.tolist(), ids[np.load(csr.neighbours)].tolist(), strict=True))

    return edges_of


@pytest.fixture
def read(tmp_path):
    """Loads text or bytes as a file."""

    def read(content, name="graph.txt", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load(str(path), tmp_path, **options)

    return read
