"""Two kernels in Python: one scans a file, and one keeps what it finds in a log and a map.

    python examples/python_kernels.py

It needs the `jit` extra, and runs with or without a GPU.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from numba import cuda

import warpstore as ws

ROWS, WIDTH, THREADS = 256, 96, 32
FIND = np.dtype([("row", "i8"), ("score", "f4")], align=True)


@ws.jit
def score(vectors, query, scores):
    """Score one row in each block."""
    parts = cuda.shared.array(THREADS, np.float32)
    row, t = cuda.blockIdx.x, cuda.threadIdx.x
    parts[t] = 0
    for k in range(t, vectors.shape[1], THREADS):
        parts[t] += vectors[row, k] * query[k]  # a miss reads the page from the file
    cuda.syncthreads()
    if t == 0:
        scores[row] = parts.sum()


@ws.jit
def keep_the_best(scores, least, log, ranking):
    row = cuda.grid(1)
    if row < len(scores) and scores[row] >= least:
        if not log.append((row, scores[row])):  # it is on the disk when this returns
            raise RuntimeError("the log is full")
        ranking.insert(-scores[row], row)


def main() -> int:
    data = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype("float32")
    dev = ws.device()
    with tempfile.TemporaryDirectory() as folder, ws.Cache("64KiB") as cache:
        np.save(path := Path(folder, "vectors.npy"), data)
        scores = dev.zeros(ROWS, "float32")
        score[ROWS, THREADS](cache.open(path), dev.asarray(data[7]), scores)

        ranking = ws.SkipList(key="float32", value="int64", capacity=ROWS)
        with ws.Log.create(Path(folder, "finds.log"), partitions=1, kind="shared") as log:
            keep_the_best[ROWS // THREADS, THREADS](scores, 20.0, log, ranking)
            logged = log.read(0, FIND)["row"]
        nearest = ranking.range()[1].numpy()
    print("the rows nearest to row 7:", nearest.tolist())
    expected = np.argsort(-data @ data[7])[: np.sum(data @ data[7] >= 20)]
    return 0 if nearest.tolist() == expected.tolist() and set(logged) == set(expected) else 1


if __name__ == "__main__":
    sys.exit(main())
