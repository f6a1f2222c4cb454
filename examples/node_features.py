"""Training a graph network whose node features stay on disk, with PyTorch Geometric.

    python examples/node_features.py FOLDER

With pyg-lib installed and the edges in a GraphStore, NeighborLoader takes the same FeatureStore.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader
from torch_geometric.nn import SAGEConv
from torch_geometric.sampler import BaseSampler, NodeSamplerInput, SamplerOutput

import warpstore as ws
from warpstore.interop import FeatureStore

NODES, WIDTH, DEGREE, EPOCHS = 512, 16, 3, 4


class OneHop(BaseSampler):
    """A sampler that returns the seeds, followed by the neighbours of each."""

    def __init__(self, neighbours: torch.Tensor) -> None:
        self.neighbours = neighbours

    def sample_from_nodes(self, seeds: NodeSamplerInput) -> SamplerOutput:
        sources, count = self.neighbours[seeds.node].flatten(), len(seeds.node)
        edges = torch.arange(len(sources))
        nodes, metadata = torch.cat([seeds.node, sources]), (seeds.input_id, seeds.time)
        return SamplerOutput(nodes, count + edges, edges // DEGREE, None, metadata=metadata)

    def sample_from_edges(self, *edges: object) -> SamplerOutput:
        raise NotImplementedError("this sampler starts from nodes")


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    neighbours = random.integers(0, NODES, (NODES, DEGREE))
    features = random.standard_normal((NODES, WIDTH), "float32")
    np.save(folder / "x.npy", features)
    np.save(folder / "y.npy", features[neighbours, :2].sum(axis=1).argmax(axis=1))

    device = ws.device().name
    model = SAGEConv(WIDTH, 2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    with ws.Cache("32KiB") as cache:
        store = FeatureStore()
        for name in ("x", "y"):
            store[None, name, None] = cache.open(folder / f"{name}.npy")
        sampler, seeds = OneHop(torch.from_numpy(neighbours)), torch.arange(NODES)
        loader = NodeLoader((store, Data()), sampler, seeds, batch_size=64, shuffle=True)
        for epoch in range(EPOCHS):
            right = 0
            for batch in loader:
                scores = model(batch.x, batch.edge_index.to(device))[: batch.batch_size]
                labels = batch.y[: batch.batch_size]
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(scores, labels).backward()
                optimizer.step()
                right += (scores.argmax(dim=1) == labels).sum()
            print(f"epoch {epoch}: accuracy {right / NODES:.2f}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
