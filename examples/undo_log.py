"""Batches of updates to an array in a file, each of which a crash leaves whole or undone.

    python examples/undo_log.py FOLDER [BATCHES]

Kill it at any moment and run it again. A batch moves money between accounts, so half of one would
change their total.
"""

import sys
from pathlib import Path

import numpy as np

import warpstore as ws

ACCOUNTS = 1 << 16  # one more element counts the batches
BLOCKS, BLOCK_THREADS = 4, 128
THREADS = BLOCKS * BLOCK_THREADS

SOURCE = """
#include <warpstore.cuh>

struct Undo {
  long long index, old;
};

extern "C" __global__ void transfer(ws::Array<long long> accounts, ws::Log log,
                                    const long long* payers, const long long* payees) {
  int thread = blockIdx.x * blockDim.x + threadIdx.x;
  long long indices[] = {payers[thread], payees[thread], (long long)accounts.size() - 1};
  long long changes[] = {-thread, thread, 1};
  int count = thread == 0 ? 3 : 2;

  for (int k = 0; k < count; ++k) {
    if (!log.append(Undo{indices[k], accounts[indices[k]]})) return;
  }
  // A changed page can reach the file at any time, so the old values must be there first.
  if (!log.commit()) return;
  for (int k = 0; k < count; ++k) accounts.store(indices[k], accounts[indices[k]] + changes[k]);
}

// It leaves the log as it is, so that after any failure in here a retry has all of it.
extern "C" __global__ void roll_back(ws::Array<long long> accounts, ws::Log log) {
  Undo undos[3];
  int count = log.size() / sizeof(Undo);
  if (!log.peek(undos, count * sizeof(Undo))) return;
  while (count--) accounts.store(undos[count].index, undos[count].old);
}
"""


def parties(batch: int) -> np.ndarray:
    """Return the payers and the payees. No account is in a batch twice."""
    return np.random.default_rng(batch).choice(ACCOUNTS, (2, THREADS), replace=False)


def main(folder: Path, batches: int) -> None:
    folder.mkdir(exist_ok=True)
    array_path, log_path = folder / "accounts.npy", folder / "undo.log"
    dev = ws.device()
    transfer, roll_back = dev.compile(SOURCE, "transfer"), dev.compile(SOURCE, "roll_back")
    if not log_path.exists():
        with ws.Cache("64KiB") as cache:
            cache.create(array_path, ACCOUNTS + 1, "int64", overwrite=True)
        ws.Log.create(log_path, partitions=THREADS, capacity=48, durability="on_commit").close()

    with ws.Log.open(log_path) as log, ws.Cache("64KiB") as cache:
        accounts = cache.open(array_path, mode="r+")
        if log.sizes().any():
            roll_back.launch(BLOCKS, BLOCK_THREADS, accounts, log)
            accounts.flush()
            log.clear()
            print("rolled back an unfinished batch", flush=True)

        for batch in range(int(accounts[-1].numpy()), batches):
            transfer.launch(BLOCKS, BLOCK_THREADS, accounts, log, *map(dev.asarray, parties(batch)))
            accounts.flush()
            log.clear()  # this commits the batch
            print(f"batches done: {batch + 1}", flush=True)
        print(f"total: {accounts[:ACCOUNTS].numpy().sum()}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 1000)
