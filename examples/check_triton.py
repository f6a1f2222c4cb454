"""Plain Triton kernels under the race checker. With no GPU they run on the CPU device.

warpstore check examples/check_triton.py              # clean
warpstore check examples/check_triton.py -- --racy    # a race in each of the four
"""

import sys

import torch
import triton
import triton.language as tl

RACY = "--racy" in sys.argv
DEVICE = triton.runtime.driver.active.get_active_torch_device()


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr, RACY: tl.constexpr):
    """The race: each program starts on the last element of the one before."""
    at = tl.program_id(0) * (BLOCK - 1 if RACY else BLOCK) + tl.arange(0, BLOCK)
    total = tl.load(x + at, at < n) + tl.load(y + at, at < n)
    tl.store(out + at, total, at < n)  # RACE


@triton.jit
def softmax(x, out, rows, columns, BLOCK: tl.constexpr, RACY: tl.constexpr):
    """The race: the store stops at the end of the tensor, and not at the end of its row."""
    at = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    in_row = tl.arange(0, BLOCK) < columns
    row = tl.load(x + at, in_row, other=-float("inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(out + at, powers / tl.sum(powers), at < rows * columns if RACY else in_row)  # RACE


@triton.jit
def tile_product(a, b, rows, columns, n, k, first_step, steps, DEPTH: tl.constexpr):
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for step in range(first_step, first_step + steps):
        inner = step * DEPTH + tl.arange(0, DEPTH)
        left = tl.load(a + rows[:, None] * k + inner[None, :])
        right = tl.load(b + inner[:, None] * n + columns[None, :])
        total = tl.dot(left, right, total)
    return total


@triton.jit
def matmul(a, b, c, n, k, TILE: tl.constexpr, DEPTH: tl.constexpr, RACY: tl.constexpr):
    """The race: the rows of `c` are taken to be as long as those of `a`, so tiles overlap."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tile_product(a, b, rows, columns, n, k, 0, k // DEPTH, DEPTH)
    tl.store(c + rows[:, None] * (k if RACY else n) + columns[None, :], total)  # RACE


@triton.jit
def split_k(a, b, c, locks, n, k, TILE: tl.constexpr, DEPTH: tl.constexpr, RACY: tl.constexpr):
    """The race: the unlock is relaxed, so the next holder may not see this program's stores."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    steps = k // DEPTH // tl.num_programs(2)
    part = tile_product(a, b, rows, columns, n, k, tl.program_id(2) * steps, steps, DEPTH)
    tile = c + rows[:, None] * n + columns[None, :]
    lock = locks + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(tile, tl.load(tile) + part)  # RACE
    tl.debug_barrier()  # one thread unlocks, and the others may not have stored yet
    tl.atomic_xchg(lock, 0, sem="relaxed" if RACY else "acq_rel")


def expect(got, wanted):
    if not RACY:
        torch.testing.assert_close(got.cpu(), wanted, atol=1e-3, rtol=1e-3)


torch.manual_seed(0)
x, y = torch.randn(2, 100, 1000)
out = torch.empty(100, 1000, device=DEVICE)
add[(triton.cdiv(x.numel(), 1024),)](x.to(DEVICE), y.to(DEVICE), out, x.numel(), 1024, RACY)
expect(out, x + y)
softmax[(100,)](x.to(DEVICE), out, 100, 1000, 1024, RACY)
expect(out, x.softmax(1))

m, n, k = 512, 512, 256
a, b = torch.randn(m, k).half(), torch.randn(k, n).half()
c = torch.empty(m, n, device=DEVICE)
matmul[m // 128, n // 128](a.to(DEVICE), b.to(DEVICE), c, n, k, 128, 64, RACY, num_warps=8)
expect(c, a.float() @ b.float())
locks = torch.zeros(m // 64, n // 64, dtype=torch.int32, device=DEVICE)
split_k[m // 64, n // 64, 4](a.to(DEVICE), b.to(DEVICE), c.zero_(), locks, n, k, 64, 32, RACY)
expect(c, a.float() @ b.float())
