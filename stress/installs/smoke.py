"""A smoke test of each compiler, with PyTorch imported `before`, `after` or `never`."""

import ctypes
import importlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from warpstore.runtime.kernel import loaded

_SOURCE = """
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cub/block/block_reduce.cuh>
#include <cuda/atomic>
#include <warpstore.cuh>
namespace cg = cooperative_groups;

__global__ void sums(ws::Array<const float> x, float* out) {
  using Reduce = cub::BlockReduce<float, 64>;
  __shared__ Reduce::TempStorage storage;
  float value = __half2float(__float2half(x[threadIdx.x]));
  float total = Reduce(storage).Sum(value);
  if (threadIdx.x == 0) out[0] = total;
  auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  total = cg::reduce(warp, __bfloat162float(__float2bfloat16(value)), cg::plus<float>());
  if (warp.thread_rank() == 0) cuda::atomic_ref<float>(out[1]).fetch_add(total);
}"""
_RACY = "__global__ void racy(int* out) { out[threadIdx.x / 32 % 1] = threadIdx.x; }"


def main(order: str) -> None:
    if order == "before":
        importlib.import_module("torch")
    with tempfile.TemporaryDirectory() as folder:
        # Code from an earlier run would hide a compiler that does not work.
        os.environ["WARPSTORE_CACHE_DIR"] = folder
        use_warpstore(Path(folder))
        if order != "never":
            use_torch(importlib.import_module("torch"))


def use_warpstore(folder: Path) -> None:
    import warpstore as ws
    from warpstore.backends.cuda.assembler import assemble

    dev, cuda = ws.device(), importlib.import_module("numba.cuda")

    @ws.jit
    def roots(x: Any, out: Any) -> None:
        i = cuda.grid(1)
        out[i] = x[i] ** 0.5 + np.float16(1)

    np.save(folder / "x.npy", np.arange(64, dtype="float32"))
    sums, totals, out = dev.compile(_SOURCE, "sums"), dev.zeros(2, "f4"), dev.zeros(64, "f4")
    with ws.Cache("1MiB") as cache:
        x = cache.open(folder / "x.npy")
        sums.launch(1, 64, x, totals)
        roots.launch(1, 64, x, out)
    assert totals.numpy().tolist() == [2016, 2016]
    assert np.allclose(out.numpy(), np.sqrt(np.arange(64)) + 1)
    assert assemble(loaded(sums).compiled.ptx, 90).startswith(b"\x7fELF")  # as a GPU would need it

    racy = dev.compile(_RACY, "racy")
    with ws.check(raises=False) as report:
        racy.launch(1, 64, dev.zeros(1, "int32"))
    assert report.findings


def use_torch(torch: Any) -> None:
    import warpstore as ws

    dev = ws.device()
    where = dev.name if torch.cuda.is_available() else "cpu"
    ones = torch.ones(8, 8, device=where)
    assert dev.asarray(ones @ ones).numpy().sum() == 512
    if torch.version.cuda:
        major = torch.version.cuda.partition(".")[0]
        scope, version = ctypes.CDLL(None), (ctypes.c_int(), ctypes.c_int())
        for library in (ctypes.CDLL(f"libnvrtc.so.{major}"), scope):
            if hasattr(library, "nvrtcVersion"):
                library.nvrtcVersion(*map(ctypes.byref, version))
                assert version[0].value == int(major), "our NVRTC has taken the place of PyTorch's"


if __name__ == "__main__":
    main(sys.argv[1])
