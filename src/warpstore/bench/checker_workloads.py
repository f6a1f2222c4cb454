"""The workloads of `warpstore bench check`. Every sum in them is exact."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warpstore import scratch
from warpstore.bench.graphs import reference_depths
from warpstore.bench.timing import require
from warpstore.graph.algorithms.bfs import bfs
from warpstore.graph.sources import load
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.device import Device
from warpstore.runtime.kernel import own_kernel

_SOURCE = Path(__file__).with_suffix(".cu")
_BLOCK_THREADS = 256
_RADIUS = 3
_TILE = 16
_BINS = 256


class Sizes(NamedTuple):
    threads: int
    matrix_side: int
    graph_scale: int
    lock_blocks: int
    # How many runs are queued together, so that the wait does not dominate a short kernel's time.
    repeats: int


ON_GPU = Sizes(1 << 24, 2048, 22, 4096, 8)
TINY = Sizes(1 << 12, 32, 8, 16, 2)


class Workload(NamedTuple):
    work: str
    launches: int
    # Prepares a run, times it inside the context, and checks its result.
    trial: Callable[[AbstractContextManager[object]], float]


def sizes_for(device: Device) -> Sizes:
    return TINY if device.name == "cpu" else ON_GPU


def saxpy(device: Device, sizes: Sizes) -> Workload:
    x = _digits(sizes.threads, np.float32)
    given, launch = device.asarray(x), _launcher(device, "saxpy", sizes.threads)
    work = f"saxpy, {sizes.threads:,} threads"
    return _workload(
        device, sizes, work, np.ones_like(x), 2 * x + 1, lambda y: launch(2.0, given, y)
    )


def stencil(device: Device, sizes: Sizes) -> Workload:
    x = _digits(sizes.threads + 2 * _RADIUS, np.float32)
    sums = np.sum([x[k : k + sizes.threads] for k in range(2 * _RADIUS + 1)], axis=0)
    given, launch = device.asarray(x), _launcher(device, "stencil", sizes.threads)
    work = f"stencil, {sizes.threads:,} threads"
    return _workload(device, sizes, work, np.zeros_like(sums), sums, lambda out: launch(given, out))


def matmul(device: Device, sizes: Sizes) -> Workload:
    n = sizes.matrix_side
    a, b = _digits(2 * n * n, np.float32).reshape(2, n, n)
    kernel, given = own_kernel(device, _SOURCE, "matmul"), (device.asarray(a), device.asarray(b))

    def run(c: Buffer) -> None:
        kernel.launch((n // _TILE, n // _TILE), (_TILE, _TILE), *given, c, n)

    return _workload(device, sizes, f"tiled matmul, {n} x {n}", np.zeros_like(a), a @ b, run)


def reduction(device: Device, sizes: Sizes) -> Workload:
    x = _digits(sizes.threads, np.float32)
    sums = x.reshape(-1, _BLOCK_THREADS).sum(axis=1)
    given, launch = device.asarray(x), _launcher(device, "reduce", sizes.threads)
    work = f"reduction, {sizes.threads:,} threads"
    return _workload(device, sizes, work, np.zeros_like(sums), sums, lambda out: launch(given, out))


def histogram(device: Device, sizes: Sizes) -> Workload:
    x = np.random.default_rng(0).integers(_BINS, size=sizes.threads, dtype=np.uint8)
    counts = np.bincount(x, minlength=_BINS).astype(np.uint32)
    given, launch = device.asarray(x), _launcher(device, "histogram", sizes.threads)
    work = f"histogram, {sizes.threads:,} threads"
    return _workload(
        device, sizes, work, np.zeros_like(counts), counts, lambda out: launch(given, out)
    )


def scan(device: Device, sizes: Sizes) -> Workload:
    x = _digits(sizes.threads, np.uint32)
    lengths = [sizes.threads]
    while lengths[-1] > 1:
        lengths.append(_blocks(lengths[-1]))
    totals = [device.empty(length, np.uint32) for length in lengths[1:]]
    up, down = (own_kernel(device, _SOURCE, name) for name in ("scan_blocks", "add_totals"))

    def run(data: Buffer) -> None:
        levels = list(zip([data, *totals], totals, strict=False))
        for kernel, order in ((up, levels), (down, levels[-2::-1])):
            for level, above in order:
                kernel.launch(len(above), _BLOCK_THREADS, level, above, len(level))

    launches = 2 * len(totals) - 1
    work = f"scan, {sizes.threads:,} threads, {launches} launches"
    workload = _workload(device, sizes, work, x, x.cumsum(dtype=np.uint32), run)
    return workload._replace(launches=launches * sizes.repeats)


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
    launch = _launcher(device, "count_under_lock", blocks * _BLOCK_THREADS)
    before, after = np.array([[0], [blocks]], np.int32)
    work = f"spin lock, {blocks:,} blocks"
    return _workload(device, sizes, work, before, after, lambda count: launch(lock, count))


WORKLOADS: dict[str, Callable[[Device, Sizes], Workload]] = {
    "saxpy": saxpy,
    "stencil": stencil,
    "matmul": matmul,
    "reduction": reduction,
    "histogram": histogram,
    "scan": scan,
    "bfs": search,
    "spin lock": spin_lock,
}


def _workload(
    device: Device,
    sizes: Sizes,
    work: str,
    before: NDArray[Any],
    after: NDArray[Any],
    run: Callable[[Buffer], None],
) -> Workload:
    def trial(context: AbstractContextManager[object]) -> float:
        outs = [device.asarray(before) for _ in range(sizes.repeats)]
        device.synchronize()
        start = time.perf_counter()
        with context:
            for out in outs:
                run(out)
            device.synchronize()
        seconds = time.perf_counter() - start
        require(all(np.array_equal(out.numpy(), after) for out in outs), work)
        return seconds / sizes.repeats

    return Workload(work, sizes.repeats, trial)


def _launcher(device: Device, name: str, threads: int) -> Callable[..., None]:
    kernel = own_kernel(device, _SOURCE, name)
    return lambda *arguments: kernel.launch(_blocks(threads), _BLOCK_THREADS, *arguments)


def _blocks(threads: int) -> int:
    return -(-threads // _BLOCK_THREADS)


def _digits(count: int, dtype: DTypeLike) -> NDArray[Any]:
    return np.random.default_rng(0).integers(1, 10, count, dtype=np.uint8).astype(dtype)
