"""Run every probe on the GPU and keep its answers.

PYTHONPATH=tests python -m instructions.record
"""

from instructions import answers, checksums
from instructions.kernels import KERNELS

import warpstore as ws


def main():
    dev = ws.device("cuda")
    answers.save(str(dev), ((kernel, kernel.run(dev)) for kernel in KERNELS))
    checksums.save(dev)
    for path in (answers.PATH, checksums.PATH):
        print(f"{path}: {path.stat().st_size:,} bytes from {dev}")


if __name__ == "__main__":
    main()
