"""One long kernel that resumes from where it was killed.

    python examples/resume.py FILE [ROUNDS]

Each thread throws darts at a square to estimate pi, and saves its state after each round.
"""

import sys
from pathlib import Path

import numpy as np

import warpstore as ws

BLOCKS, BLOCK_THREADS = 2, 128
DARTS_A_ROUND, MOST_ROUNDS = 100, 50_000
STATE = np.dtype([("rounds", "u8"), ("hits", "u8"), ("random", "u8")])

SOURCE = """
#include <warpstore.cuh>

struct State {
  unsigned long long rounds, hits, random;
};

extern "C" __global__ void throw_darts(ws::Log log, unsigned long long rounds) {
  State state;
  if (!log.peek(state)) state = {0, 0, blockIdx.x * blockDim.x + threadIdx.x};
  while (state.rounds < rounds) {
    for (int dart = 0; dart < DARTS_A_ROUND; ++dart) {
      state.random = state.random * 6364136223846793005 + 1442695040888963407;
      unsigned long long x = state.random >> 44, y = state.random >> 24 & 0xfffff;
      state.hits += x * x + y * y < 1ull << 40;
    }
    ++state.rounds;
    if (!log.append(state)) return;  // it is on the disk when this returns
  }
}
"""


def latest_states(log: ws.Log) -> np.ndarray:
    return np.concatenate([log.read(thread, STATE)[-1:] for thread in range(log.partitions)])


def main(path: Path, rounds: int) -> None:
    kernel = ws.device().compile(SOURCE, "throw_darts", defines={"DARTS_A_ROUND": DARTS_A_ROUND})
    if not path.exists():
        capacity = MOST_ROUNDS * STATE.itemsize
        ws.Log.create(path, partitions=BLOCKS * BLOCK_THREADS, capacity=capacity).close()
    with ws.Log.open(path) as log:
        print(f"rounds done before: {latest_states(log)['rounds'].sum()}", flush=True)
        kernel.launch(BLOCKS, BLOCK_THREADS, log, min(rounds, MOST_ROUNDS))
        final = latest_states(log)
    hits, darts = final["hits"].sum(), final["rounds"].sum() * DARTS_A_ROUND
    print(f"{hits} hits of {darts}: pi is about {4 * hits / darts:.5f}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else MOST_ROUNDS)
