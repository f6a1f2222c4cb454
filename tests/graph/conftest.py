import numpy as np
import pytest

from warpstore.graph.sources import load


@pytest.fixture
def edges_of():
    """Return a CSR's edges in its own ids, in stored order."""

    def edges_of(csr):
        ids = np.arange(csr.vertices) if csr.ids is None else csr.ids
        sources = np.repeat(ids, np.diff(csr.offsets))
        return list(zip(sources.tolist(), ids[csr.neighbours.read()].tolist(), strict=True))

    return edges_of


@pytest.fixture
def read(tmp_path):
    """Return a function that loads text or bytes as a graph file."""

    def read(content, name="graph.txt", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load(str(path), tmp_path, **options)

    return read


@pytest.fixture
def write_bel(tmp_path):
    """Return a function that writes a .bel set and returns its name."""

    def write_bel(offsets, neighbours, weights=None):
        arrays = {"col": np.asarray(offsets, "<u8"), "dst": np.asarray(neighbours, "<u8")}
        for suffix, values in (arrays | ({} if weights is None else {"val": weights})).items():
            header = np.array([len(values), 0xABCD], "<u8")
            (tmp_path / f"g.bel.{suffix}").write_bytes(header.tobytes() + values.tobytes())
        return str(tmp_path / "g.bel")

    return write_bel
