"""An Array and a SkipList in a CuPy kernel. It needs a GPU.

python examples/cupy_view.py
"""

import sys
import tempfile
from pathlib import Path

import cupy
import numpy as np

import warpstore as ws

SOURCE = """
#include <warpstore.cuh>

extern "C" __global__ void collect(ws::Array<const unsigned> tokens, ws::SkipList<unsigned> seen) {
  unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x;
  for (; i < tokens.size(); i += gridDim.x * blockDim.x) {
    seen.insert(tokens[i]);
  }
}
"""
collect = cupy.RawKernel(SOURCE, "collect", options=("-std=c++17", f"-I{ws.include_dir()}"))


def main() -> int:
    with tempfile.TemporaryDirectory() as folder, ws.Cache("1MiB", device="cuda") as cache:
        data = np.random.default_rng(0).zipf(1.5, 1_000_000).clip(max=50_000).astype("uint32")
        np.save(path := Path(folder, "tokens.npy"), data)
        tokens = cache.open(path)
        seen = ws.SkipList(key="uint32", value=None, capacity=50_000, device="cuda")
        with (
            cupy.cuda.Stream() as stream,
            tokens.view(stream=stream) as tokens_view,
            seen.view(stream=stream) as seen_view,
        ):
            collect((64,), (128,), (tokens_view, seen_view))
        print(len(seen), "different tokens")  # this waits for the kernel, and raises its errors
        return 0 if np.array_equal(seen.range()[0].numpy(), np.unique(data)) else 1


if __name__ == "__main__":
    sys.exit(main())
