"""The real kernels of `warpstore bench check`: those that are written for speed today."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpstore.backends.tensor_map import TensorMap
from warpstore.bench.checker_trials import KERNELS, Run, Sizes, Workload, repeated
from warpstore.runtime.buffer import Buffer, address
from warpstore.runtime.device import Device
from warpstore.runtime.kernel import Kernel, loaded, own_kernel
from warpstore.runtime.queue import runtime_of

_AMPERE, _HOPPER = 80, 90
_FLOAT16, _SWIZZLE_128B, _L2_PROMOTION_128B = 6, 3, 2  # in the driver's enumerations
_HALF_BYTES, _MBARRIER_BYTES = 2, 8
_LOOK_BACK_THREADS, _LOOK_BACK_TILE = 256, 8192
# Other heads are copies of these, so that the host's reference is quick.
_DISTINCT_HEADS = 2


def tma_matmul(device: Device, sizes: Sizes) -> Workload:
    rows, columns, depth, stages, consumers, part = 128, 256, 64, 3, 2, 64
    halves = stages * (rows + columns) * depth + consumers * 2 * part * part
    threads, shared = 128 * (1 + consumers), halves * _HALF_BYTES + 2 * stages * _MBARRIER_BYTES
    kernel, n = _compile_for_hopper(device, "tma_matmul"), sizes.half_matrix_side
    tiles = n // rows * (n // columns)
    blocks = min(tiles, loaded(kernel).function.resident_blocks(threads, shared))
    a, b, product = _matrices(device, n)

    def prepare(c: Buffer) -> Run:
        boxes = (a, rows, depth), (b, columns, depth), (c, part, part)
        maps = [_tensor_map(device, *each) for each in boxes]
        return lambda: kernel.launch(blocks, threads, *maps, n, shared=shared)

    return repeated(device, sizes, f"TMA matmul, {n} x {n}", product, prepare)


def attention(device: Device, sizes: Sizes) -> Workload:
    threads, queries, keys, width = 128, 128, 64, 128
    heads, length = sizes.heads, sizes.sequence
    grid, shared = (length // queries, heads), (queries + 2 * keys) * width * _HALF_BYTES
    q, k, v = np.random.default_rng(0).uniform(-1, 1, (3, _DISTINCT_HEADS, length, width))
    # Large scores favour a few keys, so that the results stay well above the tolerance.
    inputs = [each.astype(np.float16) for each in (12 * q, k, v)]
    given = [device.asarray(np.resize(each, (heads, length, width))) for each in inputs]
    expected = np.resize(_attend(*inputs), (heads, length, width))
    kernel = own_kernel(device, KERNELS / "attention.cu", "attention")

    def prepare(out: Buffer) -> Run:
        return lambda: kernel.launch(grid, threads, *given, out, length, shared=shared)

    work = f"fused attention, {heads} heads of {length} x {width}"
    return repeated(device, sizes, work, expected, prepare, tolerance=2e-3)


def pipelined_matmul(device: Device, sizes: Sizes) -> Workload:
    threads, side, depth, stages = 128, 128, 32, 4
    n, shared = sizes.half_matrix_side, stages * 2 * side * depth * _HALF_BYTES
    kernel = own_kernel(device, KERNELS / "pipelined_matmul.cu", "pipelined_matmul")
    a, b, product = _matrices(device, n)

    def prepare(c: Buffer) -> Run:
        return lambda: kernel.launch((n // side) ** 2, threads, a, b, c, n, shared=shared)

    return repeated(device, sizes, f"cp.async matmul, {n} x {n}", product, prepare)


def radix_sort(device: Device, sizes: Sizes) -> Workload:
    digits, bins, threads, tiles = 4, 256, _LOOK_BACK_THREADS, sizes.keys // _LOOK_BACK_TILE
    count, place, sort = (
        own_kernel(device, KERNELS / "radix_sort.cu", name)
        for name in ("count_digits", "place_bins", "sort_by_digit")
    )
    keys = _words(sizes.keys)
    given = device.asarray(keys)

    def prepare(out: Buffer) -> Run:
        spare = device.empty(sizes.keys, np.uint32)
        path = given, spare, out, spare, out
        starts, tickets, statuses = (
            device.zeros(digits * each, np.uint32) for each in (bins, 1, tiles * bins)
        )

        def run() -> None:
            count.launch(tiles // 2, threads, given, starts)
            place.launch(digits, threads, starts)
            for digit in range(digits):
                source, target = path[digit : digit + 2]
                sort.launch(tiles, threads, source, target, starts, tickets, statuses, digit)

        return run

    work = f"radix sort, {sizes.keys:,} keys, {2 + digits} launches"
    return repeated(device, sizes, work, np.sort(keys), prepare, launches=2 + digits)


def single_pass_scan(device: Device, sizes: Sizes) -> Workload:
    x, tiles = _words(sizes.keys), sizes.keys // _LOOK_BACK_TILE
    kernel = own_kernel(device, KERNELS / "single_pass_scan.cu", "single_pass_scan")
    given = device.asarray(x)

    def prepare(out: Buffer) -> Run:
        tickets, statuses = device.zeros(1, np.uint32), device.zeros(tiles, np.uint64)
        return lambda: kernel.launch(tiles, _LOOK_BACK_THREADS, given, out, tickets, statuses)

    work = f"single-pass scan, {sizes.keys:,} elements"
    return repeated(device, sizes, work, x.cumsum(dtype=np.uint32), prepare)


WORKLOADS: dict[str, Callable[[Device, Sizes], Workload]] = {
    "tma matmul": tma_matmul,
    "attention": attention,
    "cp.async matmul": pipelined_matmul,
    "radix sort": radix_sort,
    "single-pass scan": single_pass_scan,
}


def left_out(device: Device) -> dict[str, str]:
    """Return the workloads whose instructions a device lacks, each with the reason."""
    architecture, reasons = runtime_of(device).backend.architecture, {}
    if architecture != _HOPPER:
        reasons["tma matmul"] = f"only sm_{_HOPPER} has wgmma"
    if architecture < _AMPERE:
        reasons["attention"] = reasons["cp.async matmul"] = f"cp.async needs sm_{_AMPERE}"
    return reasons


def _compile_for_hopper(device: Device, name: str) -> Kernel:
    source = (KERNELS / f"{name}.cu").read_text()
    return device.compile(source, name, include_dirs=[KERNELS], options=["-arch=compute_90a"])


def _tensor_map(device: Device, matrix: Buffer, rows: int, columns: int) -> bytes:
    tensor = TensorMap(
        _FLOAT16,
        address(matrix),
        sizes=matrix.shape[::-1],
        strides=[matrix.shape[1] * _HALF_BYTES],
        box=(columns, rows),
        element_strides=(1, 1),
        swizzle=_SWIZZLE_128B,
        l2_promotion=_L2_PROMOTION_128B,
    )
    return runtime_of(device).backend.encode_tensor_map(tensor)


def _matrices(device: Device, n: int) -> tuple[Buffer, Buffer, NDArray[Any]]:
    """Return A and B, which hold -1, 0 and 1, and A times B's transpose, which is exact."""
    picks = np.random.default_rng(0).integers(3, size=(2, n, n), dtype=np.uint8)
    a, b = np.array([-1, 0, 1], np.float16)[picks]
    wide = picks.astype(np.float32) - 1
    return device.asarray(a), device.asarray(b), (wide[0] @ wide[1].T).astype(np.float16)


def _attend(*inputs: NDArray[Any]) -> NDArray[Any]:
    q, k, v = (each.astype(np.float32) for each in inputs)
    scores = q @ k.swapaxes(1, 2) / math.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(weights @ v / weights.sum(axis=-1, keepdims=True), np.float16)


def _words(count: int) -> NDArray[np.uint32]:
    return np.random.default_rng(0).integers(1 << 32, size=count, dtype=np.uint32)
