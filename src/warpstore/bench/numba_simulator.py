"""The CPU device's baseline. It runs as a program, since Numba picks its simulator at import."""

import os
import sys
import time
from typing import Any

import numpy as np

BLOCK_THREADS = 256


def main(work: str, count: int) -> None:
    """Print the seconds that one launch takes."""
    # Its Python threads share the GIL, and pass it fastest on one core.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    # numba-cuda, if it is installed, still uses this name.
    vars(np).setdefault("row_stack", np.vstack)
    global cuda  # the simulator replaces it in a kernel's globals
    from numba import cuda

    def saxpy(a: float, x: Any, y: Any) -> None:
        i = cuda.grid(1)
        if i < count:
            y[i] = a * x[i] + y[i]

    def reduce(x: Any, sums: Any) -> None:
        partial = cuda.shared.array(BLOCK_THREADS, np.float32)
        t = cuda.threadIdx.x
        partial[t] = x[cuda.grid(1)]
        cuda.syncthreads()
        half = BLOCK_THREADS // 2
        while half:
            if t < half:
                partial[t] += partial[t + half]
            cuda.syncthreads()
            half //= 2
        if t == 0:
            sums[cuda.blockIdx.x] = partial[0]

    x, out, expected = inputs(work, count)
    kernel, arguments = (saxpy, (2.0, x, out)) if work == "saxpy" else (reduce, (x, out))
    launch = cuda.jit(kernel)[count // BLOCK_THREADS, BLOCK_THREADS]
    start = time.perf_counter()
    launch(*arguments)
    seconds = time.perf_counter() - start
    if not np.array_equal(out, expected):
        sys.exit("the simulator's result is wrong")
    print(seconds)


def inputs(work: str, count: int) -> tuple[np.ndarray[Any, Any], ...]:
    """Return the input, the initial output and the expected output. All sums are exact."""
    x = np.random.default_rng(0).integers(1, 100, count).astype(np.float32)
    if work == "saxpy":
        return x, np.ones(count, np.float32), 2 * x + 1
    sums = x.reshape(-1, BLOCK_THREADS).sum(axis=1)
    return x, np.zeros_like(sums), sums


cuda: Any = None

if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
