"""A Triton matrix product, and the program that times it on the CPU device beside NumPy's."""

import functools
import json
import statistics
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from warpstore.bench.timing import require, seconds_of
from warpstore.checker.session import check


@triton.jit  # type: ignore[untyped-decorator]
def product(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute one tile of `c = a @ b` for contiguous matrices, with sums in float32."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        across, down = inner[None, :], inner[:, None]
        left = tl.load(a + rows * k + across, (rows < m) & (across < k), other=0.0)
        right = tl.load(b + down * n + columns, (down < k) & (columns < n), other=0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


def multiply(a: Any, b: Any, c: Any, tile: tuple[int, int, int], **options: int) -> None:
    """Set `c` to `a @ b`. `tile` has a program's rows and columns, and the depth of one step."""
    (m, k), n = a.shape, b.shape[1]
    product[triton.cdiv(m, tile[0]), triton.cdiv(n, tile[1])](a, b, c, m, n, k, *tile, **options)


def main(size: int, trials: int) -> None:
    """Print, as JSON, the seconds of a first launch, and the medians of later ones and NumPy's."""
    a, b = np.random.default_rng(0).standard_normal((2, size, size)).astype(np.float16)
    wide_a, wide_b, expected = a.astype(np.float32), b.astype(np.float32), np.zeros(a.shape, "f4")
    by_numpy = functools.partial(np.matmul, wide_a, wide_b, out=expected)
    by_numpy()

    def trial(*, checked: bool = False) -> float:
        c = np.zeros_like(a)
        left, right, result = map(torch.from_numpy, (a, b, c))
        # Triton reaches the CPU device only in a check, which need not select the kernel.
        with check(kernels="product" if checked else "no kernel", raises=False) as report:
            seconds = seconds_of(lambda: multiply(left, right, result, (128, 128, 64)))
        require(np.allclose(c, expected, rtol=2e-3, atol=1e-2), "Triton's matrix product")
        require(not checked or (report.complete and not report.findings), str(report))
        return seconds

    first = trial()
    rounds = [(trial(), min(seconds_of(by_numpy) for _ in range(5))) for _ in range(trials)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    checked = statistics.median([trial(checked=True) for _ in range(1 + trials)][1:])
    print(json.dumps({"first": first, "ours": ours, "checked": checked, "numpy": theirs}))
