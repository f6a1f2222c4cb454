"""warpstore.interop.FeatureStore, alone and through PyTorch Geometric's loaders."""

import numpy as np
import pytest

import warpstore as ws

pyg = pytest.importorskip("torch_geometric")

import torch  # noqa: E402
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, SamplerOutput  # noqa: E402

from warpstore.interop import FeatureStore  # noqa: E402

PAPERS = np.random.default_rng(0).random((40, 50), "f4")
AUTHORS = np.arange(60, dtype="f2").reshape(20, 3)
WROTE = ("author", "wrote", "paper")


class Halves(BaseSampler):
    """Paper n has one neighbour, n // 2: a paper, or an author if the graph has types."""

    def sample_from_nodes(self, seeds):
        papers, edges = seeds.node, torch.arange(len(seeds.node))
        metadata = seeds.input_id, seeds.time
        if seeds.input_type is None:
            nodes = torch.cat([papers, papers // 2])
            return SamplerOutput(nodes, edges + len(edges), edges, None, metadata=metadata)
        nodes = {"paper": papers, "author": papers // 2}
        return HeteroSamplerOutput(nodes, {WROTE: edges}, {WROTE: edges}, None, metadata=metadata)

    sample_from_edges = None


@pytest.fixture
def store_of(cache, tmp_path):
    def store_of(groups, mode="r"):
        store = FeatureStore()
        for group, data in groups.items():
            np.save(tmp_path / f"{group}.npy", data)
            store[group, "x", None] = cache.open(tmp_path / f"{group}.npy", mode=mode)
        return store

    return store_of


def authorship():
    graph = pyg.data.HeteroData()
    edges = torch.arange(40) // 2, torch.arange(40)
    graph.put_edge_index(edges, edge_type=WROTE, layout="coo", size=(20, 40))
    return graph


def check_typed(batches):
    assert sorted(torch.cat([each["paper"].n_id for each in batches]).tolist()) == list(range(40))
    for batch in batches:
        papers, authors, (source, target) = batch["paper"], batch["author"], batch[WROTE].edge_index
        assert np.array_equal(papers.x.cpu(), PAPERS[papers.n_id])
        assert np.array_equal(authors.x.cpu()[source], AUTHORS[papers.n_id[target] // 2])


def plain_loader(store, **options):
    data = store, pyg.data.Data()
    return pyg.loader.NodeLoader(data, Halves(), torch.arange(40), batch_size=16, **options)


def check_plain(batches, dev):
    assert [batch.batch_size for batch in batches] == [16, 16, 8]
    for batch in batches:
        assert str(batch.x.device) == dev.name
        assert np.array_equal(batch.x.cpu(), PAPERS[batch.n_id])


def test_a_homogeneous_graph(dev, store_of):
    check_plain(list(plain_loader(store_of({None: PAPERS}), shuffle=True)), dev)


def test_a_heterogeneous_graph(store_of):
    data = store_of({"paper": PAPERS, "author": AUTHORS}), authorship()
    check_typed(list(pyg.loader.NodeLoader(data, Halves(), "paper", batch_size=16, shuffle=True)))


@pytest.mark.skipif(not pyg.typing.WITH_PYG_LIB, reason="NeighborLoader samples with pyg-lib")
def test_neighbor_loader(store_of):
    data = store_of({"paper": PAPERS, "author": AUTHORS}), authorship()
    check_typed(list(pyg.loader.NeighborLoader(data, [2], input_nodes="paper", batch_size=16)))


def test_forked_workers_work_or_say_what_would(dev, store_of):
    store = store_of({None: PAPERS})
    workers = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    check_plain(list(plain_loader(store, filter_per_worker=False, **workers)), dev)
    if dev.name == "cpu":
        check_plain(list(plain_loader(store, **workers)), dev)
    else:
        with pytest.raises(ws.DeviceError, match="filter_per_worker=False"):
            list(plain_loader(store, **workers))


def test_indices_and_views(dev, store_of):
    store, some = store_of({"paper": PAPERS}), np.array([7, -1, 7])
    for index in (None, 3, slice(2, 30, 5), some, some[:0], PAPERS[:, 0] > 0.5):
        expected = PAPERS if index is None else PAPERS[index]
        tensors = [torch.tensor(index, device=dev.name)] if isinstance(index, np.ndarray) else []
        for form in (index, *tensors):
            assert np.array_equal(store["paper", "x", form].cpu(), expected)
            assert store.get_tensor_size("paper", "x", form) == expected.shape
    assert np.array_equal(store["paper"].x[some].cpu(), PAPERS[some])
    assert np.array_equal(store.view("paper", "x")().cpu(), PAPERS)
    assert isinstance(store.get_tensor("paper", "x", some, convert_type=True), np.ndarray)


def test_putting_and_removing(store_of, cache, tmp_path):
    store = store_of({"paper": PAPERS, "author": AUTHORS}, mode="r+")
    store["author", "x", torch.tensor([4, 2])] = torch.ones(2, 3)
    assert store.update_tensor(np.full(3, 9), "author", "x", 0)
    cache.flush()
    assert np.load(tmp_path / "author.npy")[:5, 0].tolist() == [9, 3, 1, 9, 1]
    assert store.update_tensor(cache.open(tmp_path / "author.npy"), "paper", "x", None)
    assert store.get_tensor_size("paper", "x") == (20, 3)
    del store["author", "x"]
    assert not store.remove_tensor("author", "x", None)
    assert store.get_tensor_size("author", "x") is None
    assert store.get_all_tensor_attrs() == [pyg.data.TensorAttr("paper", "x")]


def test_mistakes(store_of):
    store = store_of({"paper": PAPERS})
    with pytest.raises(KeyError, match=r"no \('paper', 'y'\); it has \[\('paper', 'x'\)\]"):
        store["paper", "y", 0]
    with pytest.raises(IndexError, match="40 is out of range"):
        store["paper", "x", torch.tensor([0, 40]).numpy()]
    with pytest.raises(TypeError, match="put an Array with the index None"):
        store["paper", "x", None] = torch.zeros(40, 50)
    with pytest.raises(ValueError, match="read-only"):
        store["paper", "x", 0] = torch.zeros(50)
    with pytest.raises(ValueError, match="whole Array"):
        store.remove_tensor("paper", "x", 3)
    with pytest.raises(TypeError, match="a tensor cannot hold"):
        store_of({"venue": np.array(["a", "b"])})
    assert np.array_equal(store["paper", "x", None].cpu(), PAPERS)
