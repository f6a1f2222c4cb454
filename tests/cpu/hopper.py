"""Builds a kernel around a body, with the PTX of hopper.cuh."""

from pathlib import Path

import numpy as np

GIVEN = np.arange(1, 1025, dtype=np.int32)


def kernel(dev, body, *, cluster=None, options=()):
    """The body sees GIVEN as `in`, the zeros `out`, the number `n`, a `tile` and an mbarrier."""
    dimensions = f"__cluster_dims__({cluster})" if cluster else ""
    source = f"""#include "hopper.cuh"
    __global__ void {dimensions} k(int* in, int* out, int n) {{
      __shared__ __align__(128) int tile[256]; __shared__ long full;
      {body}
    }}"""
    options = ["-arch=compute_90a", *options]
    return dev.compile(source, "k", include_dirs=[Path(__file__).parent], options=options)


def run(dev, body, grid=1, block=128, n=0, **options):
    out = dev.zeros(len(GIVEN), "int32")
    kernel(dev, body, **options).launch(grid, block, dev.asarray(GIVEN), out, n)
    return out.numpy()
