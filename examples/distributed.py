"""Data-parallel training, where each rank has its own cache over the same read-only files.

    torchrun --nproc-per-node 2 examples/distributed.py FOLDER

It takes a GPU for each rank, and without that many it runs on the CPU device.
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import warpstore as ws
from warpstore.interop import Loader

ROWS, WIDTH, BATCH, EPOCHS = 1001, 32, 50, 3


def make_files(folder: Path) -> None:
    features = np.random.default_rng(0).standard_normal((ROWS, WIDTH), "float32")
    np.save(folder / "features.npy", features)
    np.save(folder / "targets.npy", features.sum(axis=1, keepdims=True))


def train(folder: Path, device: str) -> None:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(WIDTH, 1, device=device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with ws.Cache("32KiB", device=device) as cache:
        arrays = [cache.open(folder / name) for name in ("features.npy", "targets.npy")]
        loader = Loader(arrays, BATCH)  # its shard is that of this rank
        for epoch in range(EPOCHS):
            rows = 0
            for features, targets in loader:
                loss = torch.nn.functional.mse_loss(model(features), targets)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                rows += len(features)
            report = f"rank {dist.get_rank()}, epoch {epoch}: {rows} rows, loss {loss.item():.4f}\n"
            print(report, end="", flush=True)  # in one write, since the ranks share a terminal


def main(folder: Path) -> None:
    local_rank, local_ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    wants_gpus = os.environ.get("WARPSTORE_DEVICE") != "cpu"
    if wants_gpus and torch.cuda.device_count() >= local_ranks:
        torch.cuda.set_device(device := f"cuda:{local_rank}")
        dist.init_process_group("nccl", device_id=torch.device(device))
    else:
        device = "cpu"
        dist.init_process_group("gloo")
    if dist.get_rank() == 0 and not (folder / "targets.npy").exists():
        make_files(folder)
    dist.barrier()
    train(folder, device)
    dist.barrier()  # or a gloo thread may still need the interpreter while it exits
    dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
