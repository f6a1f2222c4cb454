"""Plain Numba kernels under the race checker.

warpstore check examples/check_numba.py              # clean
warpstore check examples/check_numba.py -- --racy    # a missing barrier, and a lost update
"""

import sys

import numpy as np
from numba import cuda

RACY = "--racy" in sys.argv
BLOCKS, THREADS = 128, 256


@cuda.jit
def reverse_blocks(x):
    staged = cuda.shared.array(THREADS, np.float32)
    staged[cuda.threadIdx.x] = x[cuda.grid(1)]  # RACE
    if not RACY:
        cuda.syncthreads()
    x[cuda.grid(1)] = staged[THREADS - 1 - cuda.threadIdx.x]  # RACE


@cuda.jit(device=True)
def count(counts, index):
    if RACY:
        counts[index] += 1  # RACE
    else:
        cuda.atomic.add(counts, index, 1)


@cuda.jit
def histogram(values, counts):
    count(counts, values[cuda.grid(1)])


values = np.random.default_rng(0).integers(0, 100, BLOCKS * THREADS)
x, counts = cuda.to_device(values.astype("float32")), cuda.to_device(np.zeros(100, "int32"))
reverse_blocks[BLOCKS, THREADS](x)
histogram[BLOCKS, THREADS](cuda.to_device(values), counts)

if not RACY:
    assert np.array_equal(x.copy_to_host().reshape(BLOCKS, -1)[:, ::-1].ravel(), values)
    assert np.array_equal(counts.copy_to_host(), np.bincount(values))
