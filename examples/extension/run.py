"""An Array in a library that nvcc builds. It needs a GPU, nvcc and PyTorch.

python examples/extension/run.py
"""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import warpstore as ws


def build(folder: Path, architecture: str = "native") -> ctypes.CDLL:
    source, library = Path(__file__).with_name("row_sums.cu"), folder / "row_sums.so"
    flags = ["-std=c++17", f"-arch={architecture}", "-shared", "-Xcompiler=-fPIC"]
    subprocess.run(["nvcc", *flags, "-I", ws.include_dir(), source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


def row_sums(library: ctypes.CDLL, x: ws.Array, rows: torch.Tensor) -> torch.Tensor:
    sums = torch.empty(len(rows), device="cuda")
    with x.view() as view:  # for PyTorch's current stream
        status = library.row_sums(
            bytes(view),
            ctypes.c_size_t(view.nbytes),
            ctypes.c_void_p(rows.data_ptr()),
            len(rows),
            ctypes.c_void_p(sums.data_ptr()),
            ctypes.c_void_p(torch.cuda.current_stream().cuda_stream),
        )
    if status:
        raise RuntimeError(f"the launch failed with CUDA error {status}")
    return sums


def main() -> int:
    with tempfile.TemporaryDirectory() as folder, ws.Cache("1MiB", device="cuda") as cache:
        library, path = build(Path(folder)), Path(folder, "x.npy")
        np.save(path, data := np.random.default_rng(0).random((50_000, 64), "float32"))
        x, rows = cache.open(path), torch.randint(50_000, (4096,), device="cuda")
        right = np.allclose(row_sums(library, x, rows).cpu(), data[rows.cpu()].sum(1))
        print("the sums are", "right" if right else "wrong")
        row_sums(library, x, rows + 50_000)
        try:
            ws.device("cuda").synchronize()
        except IndexError as error:
            print("the kernel's error reached Python:", error)
            return 0 if right else 1
    return 1


if __name__ == "__main__":
    sys.exit(main())
