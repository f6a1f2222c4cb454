"""What a workload of `warpstore bench check` is, and how its runs are timed and verified."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.bench.timing import require
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.device import Device
from warpstore.runtime.kernel import own_kernel

KERNELS = Path(__file__).with_name("checker_kernels")

_OUTPUTS = KERNELS / "outputs.cu"
_BLOCK_THREADS = 256
_MOST_BLOCKS = 512

Run = Callable[[], None]


class Sizes(NamedTuple):
    threads: int
    matrix_side: int
    graph_scale: int
    lock_blocks: int
    half_matrix_side: int
    heads: int
    sequence: int
    keys: int
    # How many runs are queued together, so that the wait does not dominate a short kernel's time.
    repeats: int


class Workload(NamedTuple):
    work: str
    launches: int
    # Prepares a run, times it inside the context, and checks its result.
    trial: Callable[[AbstractContextManager[object]], float]


def repeated(
    device: Device,
    sizes: Sizes,
    work: str,
    after: NDArray[Any],
    prepare: Callable[[Buffer], Run],
    *,
    before: NDArray[Any] | None = None,
    launches: int = 1,
    tolerance: float = 0.0,
) -> Workload:
    """Return a workload whose trial queues several runs, and gives the seconds of one.

    `prepare` returns a run of `launches` launches that turns an output from `before`, or zeros,
    into `after`. Each run must write only memory of its own, so that no launch repeats another.
    Results in fp16 may be off by `tolerance`, and others have 32 bits that must be equal.
    """
    initial, expected = None if before is None else device.asarray(before), device.asarray(after)
    blocks = min(-(-after.size // _BLOCK_THREADS), _MOST_BLOCKS)
    word = "unsigned short" if after.dtype == np.float16 else "unsigned"
    compare = own_kernel(device, _OUTPUTS, f"compare<{word}>")[blocks, _BLOCK_THREADS]

    def new_output() -> Buffer:
        out = device.zeros(after.shape, after.dtype)
        if initial is not None:
            copy = own_kernel(device, _OUTPUTS, "copy_words")
            copy.launch(blocks, _BLOCK_THREADS, initial, out, after.nbytes // 4)
        return out

    def trial(context: AbstractContextManager[object]) -> float:
        outs = [new_output() for _ in range(sizes.repeats)]
        runs, wrong = [prepare(out) for out in outs], device.zeros(1, np.uint32)
        device.synchronize()
        start = time.perf_counter()
        with context:
            for run in runs:
                run()
            device.synchronize()
        seconds = time.perf_counter() - start
        for out in outs:
            compare(out, expected, after.size, tolerance, wrong)
        require(not wrong.numpy().any(), work)
        return seconds / sizes.repeats

    return Workload(work, launches * sizes.repeats, trial)
