"""The workloads of `warpstore bench check`, and its textbook kernels, whose sums are exact."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warpstore import scratch
from warpstore.bench import checker_real_workloads
from warpstore.bench.checker_trials import KERNELS, Run, Sizes, Workload, repeated
from warpstore.bench.graphs import reference_depths
from warpstore.bench.timing import require
from warpstore.graph.algorithms.bfs import bfs
from warpstore.graph.sources import load
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.device import Device
from warpstore.runtime.kernel import own_kernel

_SOURCE = KERNELS / "textbook.cu"
_BLOCK_THREADS = 256
_RADIUS = 3
_TILE = 16
_BINS = 256

ON_GPU = Sizes(1 << 24, 2048, 22, 4096, 4096, 16, 4096, 1 << 24, 8)
TINY = Sizes(1 << 12, 32, 8, 16, 256, 2, 128, 1 << 14, 2)


def sizes_for(device: Device) -> Sizes:
    return TINY if device.name == "cpu" else ON_GPU


def saxpy(device: Device, sizes: Sizes) -> Workload:
    x = _digits(sizes.threads, np.float32)
    prepare = _one_launch(device, "saxpy", sizes.threads, 2.0, device.asarray(x))
    work = f"saxpy, {sizes.threads:,} threads"
    return repeated(device, sizes, work, 2 * x + 1, prepare, before=np.ones_like(x))


def stencil(device: Device, sizes: Sizes) -> Workload:
    x = _digits(sizes.threads + 2 * _RADIUS, np.float32)
    sums = np.sum([x[k : k + sizes.threads] for k in range(2 * _RADIUS + 1)], axis=0)
    prepare = _one_launch(device, "stencil", sizes.threads, device.asarray(x))
    return repeated(device, sizes, f"stencil, {sizes.threads:,} threads", sums, prepare)


def matmul(device: Device, sizes: Sizes) -> Workload:
    n = sizes.matrix_side
    a, b = _digits(2 * n * n, np.float32).reshape(2, n, n)
    kernel, given = own_kernel(device, _SOURCE, "matmul"), (device.asarray(a), device.asarray(b))

    def prepare(c: Buffer) -> Run:
        return lambda: kernel.launch((n // _TILE, n // _TILE), (_TILE, _TILE), *given, c, n)

    return repeated(device, sizes, f"tiled matmul, {n} x {n}", a @ b, prepare)


def reduction(device: Device, sizes: Sizes) -> Workload:
    x = _digits(sizes.threads, np.float32)
    sums = x.reshape(-1, _BLOCK_THREADS).sum(axis=1)
    prepare = _one_launch(device, "reduce", sizes.threads, device.asarray(x))
    return repeated(device, sizes, f"reduction, {sizes.threads:,} threads", sums, prepare)


def histogram(device: Device, sizes: Sizes) -> Workload:
    x = np.random.default_rng(0).integers(_BINS, size=sizes.threads, dtype=np.uint8)
    counts = np.bincount(x, minlength=_BINS).astype(np.uint32)
    prepare = _one_launch(device, "histogram", sizes.threads, device.asarray(x))
    return repeated(device, sizes, f"histogram, {sizes.threads:,} threads", counts, prepare)


def scan(device: Device, sizes: Sizes) -> Workload:
    x = _digits(sizes.threads, np.uint32)
    lengths = [sizes.threads]
    while lengths[-1] > 1:
        lengths.append(_blocks(lengths[-1]))
    up, down = (own_kernel(device, _SOURCE, name) for name in ("scan_blocks", "add_totals"))

    def prepare(data: Buffer) -> Run:
        totals = [device.empty(length, np.uint32) for length in lengths[1:]]
        levels = list(zip([data, *totals], totals, strict=False))

        def run() -> None:
            for kernel, order in ((up, levels), (down, levels[-2::-1])):
                for level, above in order:
                    kernel.launch(len(above), _BLOCK_THREADS, level, above, len(level))

        return run

    launches, sums = 2 * len(lengths) - 3, x.cumsum(dtype=np.uint32)
    work = f"scan, {sizes.threads:,} threads, {launches} launches"
    return repeated(device, sizes, work, sums, prepare, before=x, launches=launches)


def search(device: Device, sizes: Sizes) -> Workload:
    with scratch.folder() as folder:
        graph = load(f"rmat:{sizes.graph_scale}", Path(folder), undirected=True)
        edges = graph.neighbours.read()
    source = graph.first_with_edges()
    expected = reference_depths(graph.offsets, edges, source)
    neighbours = device.asarray(edges)

    def trial(context: AbstractContextManager[object]) -> float:
        start = time.perf_counter()
        with context:
            entered = time.perf_counter()
            found = bfs(graph.offsets, neighbours, source, device)
            # Copying the vertices in and out is not a launch, and would understate the slowdown.
            copying = time.perf_counter() - entered - found.seconds
        seconds = time.perf_counter() - start - copying
        require(np.array_equal(found.values, expected), "the depths of a BFS")
        return seconds

    launches = int(expected.max()) + 1
    return Workload(f"BFS, rmat:{sizes.graph_scale}, {launches} launches", launches, trial)


def spin_lock(device: Device, sizes: Sizes) -> Workload:
    blocks, lock = sizes.lock_blocks, device.zeros(1, np.int32)
    prepare = _one_launch(device, "count_under_lock", blocks * _BLOCK_THREADS, lock)
    count = np.array([blocks], np.int32)
    return repeated(device, sizes, f"spin lock, {blocks:,} blocks", count, prepare)


TEXTBOOK: dict[str, Callable[[Device, Sizes], Workload]] = {
    "saxpy": saxpy,
    "stencil": stencil,
    "matmul": matmul,
    "reduction": reduction,
    "histogram": histogram,
    "scan": scan,
    "bfs": search,
    "spin lock": spin_lock,
}
WORKLOADS = TEXTBOOK | checker_real_workloads.WORKLOADS


def _one_launch(
    device: Device, name: str, threads: int, *arguments: object
) -> Callable[[Buffer], Run]:
    """Return what prepares a run of a kernel whose last parameter is its output."""
    kernel, blocks = own_kernel(device, _SOURCE, name), _blocks(threads)
    return lambda out: lambda: kernel.launch(blocks, _BLOCK_THREADS, *arguments, out)


def _blocks(threads: int) -> int:
    return -(-threads // _BLOCK_THREADS)


def _digits(count: int, dtype: DTypeLike) -> NDArray[Any]:
    return np.random.default_rng(0).integers(1, 10, count, dtype=np.uint8).astype(dtype)
