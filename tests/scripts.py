"""Scripts for the kernel `play` of arrays/writers.cu."""

import enum
from pathlib import Path

import numpy as np

from warpstore.runtime.kernel import own_kernel

WRITERS = Path(__file__).with_name("arrays") / "writers.cu"
WHOLE_WARP = 0xFFFFFFFF
STEP = np.dtype([(name, "u4") for name in ("call", "way", "index", "value", "other", "mask")])

Call = enum.IntEnum(
    "Call",
    "NOTHING LOAD STORE ADD MIN MAX EXCHANGE REPLACE READ WRITE FLUSH PREFETCH BARRIER",
    start=0,
)
Way = enum.IntEnum("Way", "ARRAY CURSOR PIN TLB", start=0)


def step(call, index=0, value=0, *, way=Way.ARRAY, other=0, mask=0):
    """One call by each thread. The arguments broadcast against each other."""
    columns = np.broadcast_arrays(*map(np.atleast_1d, (call, way, index, value, other, mask)))
    steps = np.empty(columns[0].shape, STEP)
    for name, column in zip(STEP.names, columns, strict=True):
        steps[name] = column
    return steps


def player(dev):
    return own_kernel(dev, WRITERS, "play")


def play(y, *steps, memory=None, kernel=None):
    """The Buffer of what each call gave, by step and thread. Errors are left for the next call."""
    dev = y._page_cache.device
    script = np.vstack(np.broadcast_arrays(*steps))
    threads = script.shape[1]
    block = min(threads, 64)
    assert threads % block == 0
    out = dev.zeros(script.shape, "uint32")
    (kernel or player(dev)).launch(
        threads // block, block, y, dev.asarray(script.view("uint32")), script.size, memory, out
    )
    return out
