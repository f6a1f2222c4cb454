"""Training an embedding table four times the size of its cache, which resumes if it is killed.

    python examples/embeddings.py FOLDER [STEPS]

Users and items have sparse 64-bit ids, and the dot product of their rows learns a rating. Each step
is one batch that carries its own number, so a run that was killed ends with the very same table.
"""

import sys
from pathlib import Path

import numpy as np

import warpstore as ws

IDS, WIDTH, PAIRS, RATE = 2048, 16, 256, 0.3
CACHE_BYTES = IDS * WIDTH * 4 // 4

SOURCE = """
#include <warpstore.cuh>

// A thread for each id. Its partner is the other of its pair.
extern "C" __global__ void gradients(ws::Store<const float> table, const unsigned long long* ids,
                                     const float* ratings, float* steps, float* errors) {
  unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
  float own[WIDTH], other[WIDTH], error = ratings[at / 2];
  if (!table.get(ids[at], own) || !table.get(ids[at ^ 1], other)) return;
  for (int i = 0; i < WIDTH; ++i) error -= own[i] * other[i];
  for (int i = 0; i < WIDTH; ++i) steps[at * WIDTH + i] = RATE * error * other[i];
  errors[at] = error;
}
"""

world = np.random.default_rng(0)
ALL_IDS = world.integers(0, 2**64, IDS, dtype="uint64")
TASTES = world.uniform(0.5, 1.5, IDS).astype("float32")


def examples_of(step: int) -> tuple[np.ndarray, np.ndarray]:
    pairs = np.random.default_rng(step).integers(0, IDS // 2, (PAIRS, 2)) * 2 + [0, 1]
    return ALL_IDS[pairs], TASTES[pairs].prod(axis=1)


def open_table(path: Path) -> ws.Store:
    try:
        table = ws.Store.create(path, dtype="float32", shape=WIDTH, cache=CACHE_BYTES)
    except FileExistsError:
        table = ws.Store.open(path, cache=CACHE_BYTES)
    if table.tag is None:
        with table.batch(tag=0):
            table.put(ALL_IDS, np.random.default_rng(0).uniform(0, 0.1, (IDS, WIDTH)))
    return table


def main(path: Path, last_step: int) -> None:
    dev = ws.device()
    kernel = dev.compile(SOURCE, "gradients", defines={"WIDTH": WIDTH, "RATE": RATE})
    steps, errors = dev.zeros((PAIRS, 2, WIDTH), "float32"), dev.zeros((PAIRS, 2), "float32")
    with open_table(path) as table:
        done = table.tag
        assert isinstance(done, int)
        print(f"steps done before: {done}", flush=True)
        for step in range(done + 1, last_step + 1):
            ids, ratings = map(dev.asarray, examples_of(step))
            kernel.launch(2 * PAIRS // 128, 128, table, ids, ratings, steps, errors)
            with table.batch(tag=step):
                table.add_at(ids, steps)
            print(f"step {step}: mean squared error {np.mean(errors.numpy() ** 2):.4f}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 200)
