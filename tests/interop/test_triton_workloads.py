"""Kernels of the kinds that models use, against PyTorch, on each device."""

import pytest
from checking import assert_clean

import warpstore as ws

pytest.importorskip("triton")
import torch
import triton
import triton.language as tl
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

from warpstore.bench.triton_matmul import multiply

pytestmark = pytest.mark.usefixtures("triton_device")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_close(got, wanted, tolerance):
    torch.testing.assert_close(got.double(), wanted, atol=tolerance, rtol=tolerance)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("dtype", "shape", "tile", "tolerance"),
    [
        (torch.float16, (100, 80, 112), (64, 64, 32), 1e-4),
        slow(torch.float16, (33, 19, 50), (16, 16, 16), 1e-4),
        slow(torch.bfloat16, (130, 144, 208), (128, 128, 64), 1e-4),
        slow(torch.float32, (70, 48, 80), (64, 32, 32), 5e-2),  # the operands are cut to tf32
        slow(torch.float8_e4m3fn, (64, 64, 160), (64, 64, 64), 2e-2),  # and these sums are narrow
    ],
    ids=str,
)
def test_a_matrix_product(dtype, shape, tile, tolerance):
    m, n, k = shape
    a, b, c = torch.randn(m, k).to(dtype), torch.randn(k, n).to(dtype), torch.zeros(m, n)
    with ws.check() as report:
        multiply(a, b, c, tile)
    assert_clean(report)
    assert_close(c, a.double() @ b.double(), tolerance)


@triton.jit
def square_in_steps(x, out):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tile = tl.load(x + at)
    tl.store(out + at, tl.dot(tile, tile.T, max_num_imprecise_acc=32))


@pytest.mark.usefixtures("hopper")
def test_partial_sums_of_fp8_are_read_before_their_products_are_committed():
    x, out = torch.randn(64, 64).to(torch.float8_e4m3fn), torch.zeros(64, 64)
    with ws.check():
        square_in_steps[(1,)](x, out)
    assert_close(out, x.double() @ x.double().T, 2e-2)


@triton.jit
def standardized(x, width, WIDTH: tl.constexpr):
    """Return this program's row with a mean of 0 and a variance of 1, and the factor for that."""
    inside = tl.arange(0, WIDTH) < width
    row = tl.load(x + tl.program_id(0) * width + tl.arange(0, WIDTH), inside, other=0.0)
    centered = tl.where(inside, row - tl.sum(row) / width, 0.0)
    factor = tl.rsqrt(tl.sum(centered * centered) / width + 1e-5)
    return centered * factor, factor


@triton.jit
def norm_forward(x, weight, bias, y, width, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)
    inside = column < width
    row, _ = standardized(x, width, WIDTH)
    scaled = row * tl.load(weight + column, inside) + tl.load(bias + column, inside)
    tl.store(y + tl.program_id(0) * width + column, scaled, inside)


@triton.jit
def norm_backward(x, weight, dy, dx, dweight, dbias, width, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)
    inside, at = column < width, tl.program_id(0) * width + column
    row, factor = standardized(x, width, WIDTH)
    gradient = tl.load(dy + at, inside, other=0.0)
    weighted = gradient * tl.load(weight + column, inside, other=0.0)
    shared = (tl.sum(weighted) + row * tl.sum(weighted * row)) / width
    tl.store(dx + at, (weighted - shared) * factor, inside)
    tl.atomic_add(dweight + column, gradient * row, inside, sem="relaxed")
    tl.atomic_add(dbias + column, gradient, inside, sem="relaxed")


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, bias):
        context.save_for_backward(x, weight)
        (rows, width), y = x.shape, torch.empty_like(x)
        norm_forward[(rows,)](x, weight, bias, y, width, triton.next_power_of_2(width))
        return y

    @staticmethod
    def backward(context, dy):
        x, weight = context.saved_tensors
        (rows, width), gradients = x.shape, tuple(map(torch.zeros_like, (x, weight, weight)))
        norm_backward[(rows,)](x, weight, dy, *gradients, width, triton.next_power_of_2(width))
        return gradients


@pytest.mark.parametrize("width", [200, slow(24), slow(2048)])
def test_a_layer_norm_and_its_gradients(width):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((12, width), width, width)]
    dy = torch.randn(12, width)
    with ws.check() as report:
        y = LayerNorm.apply(*inputs)
        gradients = torch.autograd.grad(y, inputs, dy)
    assert_clean(report)
    assert report.launches == 2
    x, weight, bias = exact = [each.double() for each in inputs]
    expected = functional.layer_norm(x, (width,), weight, bias)
    wanted = expected, *torch.autograd.grad(expected, exact, dy.double())
    for ours, theirs in zip((y, *gradients), wanted, strict=True):
        assert_close(ours, theirs, 1e-4)


@triton.jit
def attend(q, k, v, out, length, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CAUSAL: tl.constexpr):
    """Attend from one block of a head's queries, with a softmax that is rescaled as it goes."""
    head = tl.program_id(1) * length * WIDTH + tl.arange(0, WIDTH)[None, :]
    asking = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    queries = tl.load(q + head + asking * WIDTH, asking < length, other=0.0)
    peak, mass = tl.full((BLOCK, 1), -float("inf"), tl.float32), tl.zeros((BLOCK, 1), tl.float32)
    mixed = tl.zeros((BLOCK, WIDTH), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK if CAUSAL else length, BLOCK):
        asked = start + tl.arange(0, BLOCK)
        at, inside = head + asked[:, None] * WIDTH, asked[:, None] < length
        scores = tl.dot(queries, tl.load(k + at, inside, other=0.0).T) * WIDTH**-0.5
        visible = asked[None, :] < (tl.minimum(asking + 1, length) if CAUSAL else length)
        scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp(scores - higher), tl.exp(peak - higher)
        peak, mass = higher, mass * decay + tl.sum(weights, 1, keep_dims=True)
        values = tl.load(v + at, inside, other=0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay)
    tl.store(out + head + asking * WIDTH, mixed / mass, asking < length)


@pytest.mark.parametrize(
    ("dtype", "width", "block", "causal"),
    [(torch.float16, 32, 64, True), slow(torch.bfloat16, 64, 32, False)],
    ids=str,
)
def test_fused_attention(dtype, width, block, causal):
    heads, length = 2, 150
    q, k, v, out = torch.randn(4, heads, length, width).to(dtype)
    with ws.check() as report:
        attend[triton.cdiv(length, block), heads](q, k, v, out, length, width, block, causal)
    assert_clean(report)
    exact = (each.double() for each in (q, k, v))
    wanted = functional.scaled_dot_product_attention(*exact, is_causal=causal)
    assert_close(out, wanted, 2 * torch.finfo(dtype).eps)


@triton.jit
def multiply_tiles(a, b, c, m, n, k, TILE: tl.constexpr, DEPTH: tl.constexpr):
    """Compute `c = a @ b.T` through descriptors. Each program takes its share of the tiles."""
    across = tl.cdiv(n, TILE)
    tiles = tl.cdiv(m, TILE) * across
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = tile // across * TILE, tile % across * TILE
        total = tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, k, DEPTH):
            total = tl.dot(a.load([row, start]), b.load([column, start]).T, total)
        c.store([row, column], total.to(tl.float16))


@triton.jit
def describe_and_multiply(a, b, c, m, n, k, TILE: tl.constexpr, DEPTH: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [TILE, DEPTH])
    right = tl.make_tensor_descriptor(b, [n, k], [k, 1], [TILE, DEPTH])
    result = tl.make_tensor_descriptor(c, [m, n], [n, 1], [TILE, TILE])
    multiply_tiles(left, right, result, m, n, k, TILE, DEPTH)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("described_by", "tile", "cluster"),
    [("host", 64, 1), slow("kernel", 64, 1), slow("host", 128, 2)],
)
def test_a_persistent_product_with_tensor_copies(described_by, tile, cluster):
    (m, n, k), depth = (200, 136, 168), 32
    a, b, c = torch.randn(m, k).half(), torch.randn(n, k).half(), torch.zeros(m, n).half()
    kernel, matrices = describe_and_multiply, (a, b, c)
    if described_by == "host":
        blocks = [tile, depth], [tile, depth], [tile, tile]
        kernel, matrices = multiply_tiles, map(TensorDescriptor.from_tensor, matrices, blocks)
    with ws.check() as report:
        kernel[(3,)](*matrices, m, n, k, tile, depth, num_ctas=cluster)
    assert_clean(report)
    assert_close(c, a.double() @ b.double().T, 1e-3)
