"""The benchmarks by name, each at the size that suits the device."""

import contextlib
import dataclasses
import errno
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from warpstore import scratch
from warpstore.bench import (
    cache_overhead,
    checker_overhead,
    cpu_device,
    disk,
    gathers,
    graphs,
    logs,
    skiplists,
    startup,
    stores,
)
from warpstore.bench.timing import Cost, Figure
from warpstore.errors import StorageError
from warpstore.graph.algorithms import tiles
from warpstore.runtime.device import Device
from warpstore.sizes import format_size


class Workload(NamedTuple):
    file_bytes: int
    graph_scale: int
    simulated_threads: int
    keys: int
    matrix_size: int = 512


ON_GPU = Workload(8 << 30, 24, 1 << 14, 1 << 24)
ON_CPU = Workload(16 << 20, 14, 1 << 14, 1 << 15)


def workload(device: Device) -> Workload:
    return ON_CPU if device.name == "cpu" else ON_GPU


def conditions(name: str, device: Device) -> str:
    """Describe the hardware and the sizes under which a benchmark runs."""
    cores = len(os.sched_getaffinity(0))
    if name == "cpu":
        return "one core"
    if name == "check":
        return checker_overhead.conditions(device)
    if name == "start":
        return f"{device}, which this process has open; warm code caches, a .npy in the OS cache"
    if name == "calls":
        return f"{device}, {cores} cores; medians, from one synchronise to the next"
    if name == "skiplist":
        return f"{device}; {workload(device).keys:,} keys, which are on the device"
    file_bytes = workload(device).file_bytes // (2 if name == "feed" else 1)
    if name == "graph":
        return f"{device}, {cores} cores; edges in the OS cache, pages of {tiles.PAGE_SIZE} B"
    if name in ("disk", "log", "store"):
        place = scratch.directory()
        keys = f"; {workload(device).keys:,} keys in 16 batches" * (name == "store")
        return f"{device}, {cores} cores; {scratch.file_system(place)} at {place}{keys}"
    return (
        f"{device}, {cores} cores; a .npy of {format_size(file_bytes)} in the OS cache, a cache of "
        f"{format_size(file_bytes // 8)}, pages of {format_size(gathers.PAGE_SIZE)}"
    )


def _array(device: Device) -> Iterator[Figure | Cost]:
    sizes = workload(device)
    with _scratch_folder(sizes.file_bytes) as folder:
        yield from _drop_bars_on_cpu(gathers.measure(device, folder, sizes.file_bytes), device)
        yield from cache_overhead.measure(device, folder, sizes.file_bytes // 8)


def _loader(device: Device) -> Iterator[Figure | Cost]:
    from warpstore.bench import loaders

    file_bytes = workload(device).file_bytes
    with _scratch_folder(file_bytes) as folder:
        yield from _drop_bars_on_cpu(loaders.measure(device, folder, file_bytes), device)


def _feed(device: Device) -> Iterator[Figure | Cost]:
    from warpstore.bench import feed

    file_bytes = workload(device).file_bytes // 2
    with _scratch_folder(file_bytes) as folder:
        yield from _drop_bars_on_cpu(feed.measure(device, folder, file_bytes), device)


def _jit(device: Device) -> Iterator[Figure | Cost]:
    from warpstore.bench import python_kernels

    file_bytes = workload(device).file_bytes
    with _scratch_folder(file_bytes) as folder:
        yield from _drop_bars_on_cpu(python_kernels.measure(device, folder, file_bytes), device)


def _calls(device: Device) -> Iterator[Figure | Cost]:
    from warpstore.bench import calls

    nbytes = workload(device).file_bytes // 32
    with _scratch_folder(4 * nbytes) as folder:
        yield from _drop_bars_on_cpu(
            calls.measure(device, folder, max(nbytes // 512, 1024)), device
        )


def _graph(device: Device) -> Iterator[Figure | Cost]:
    sizes = workload(device)
    with _scratch_folder(sizes.file_bytes) as folder:
        yield from _drop_bars_on_cpu(graphs.measure(device, folder, sizes.graph_scale), device)


def _disk(device: Device) -> Iterator[Figure | Cost]:
    sizes = workload(device)
    with _scratch_folder(sizes.file_bytes) as folder:
        yield from _drop_bars_on_cpu(disk.measure(device, folder, sizes.file_bytes), device)


def _log(device: Device) -> Iterator[Figure | Cost]:
    nbytes = workload(device).file_bytes // 8
    with _scratch_folder(nbytes) as folder:
        yield from _drop_bars_on_cpu(logs.measure(device, folder, nbytes), device)


def skiplist(device: Device, mixes: skiplists.Mixes | None = None) -> Iterator[Figure | Cost]:
    return _drop_bars_on_cpu(
        skiplists.measure(device, workload(device).keys, mixes or skiplists.Mixes()), device
    )


def _store(device: Device) -> Iterator[Figure | Cost]:
    keys = workload(device).keys
    with _scratch_folder(2 * keys * stores.LARGEST_ROW) as folder:
        yield from _drop_bars_on_cpu(stores.measure(device, folder, keys), device)


@contextlib.contextmanager
def _scratch_folder(file_bytes: int) -> Iterator[Path]:
    """Yield a temporary folder, or raise StorageError if its disk lacks room for the files."""
    place = scratch.directory()
    if shutil.disk_usage(place).free < (needed := file_bytes * 5 // 4):
        reason = f"the benchmark needs {format_size(needed)}; set TMPDIR to a place with room"
        raise StorageError(errno.ENOSPC, reason, str(place))
    with scratch.folder() as folder:
        yield Path(folder)


def _drop_bars_on_cpu(figures: Iterator[Figure | Cost], device: Device) -> Iterator[Figure | Cost]:
    """Remove the targets on the CPU device, since they are set for a GPU and its bus."""
    for figure in figures:
        if device.name != "cpu":
            yield figure
        elif isinstance(figure, Figure):
            yield dataclasses.replace(figure, bar=None, least=None)
        else:
            yield dataclasses.replace(figure, bar=None)


def _cpu(device: Device) -> Iterator[Figure | Cost]:
    yield from cpu_device.measure(workload(device).simulated_threads)
    with scratch.folder() as folder:
        yield from cpu_device.measure_matmul(workload(device).matrix_size, Path(folder))


def _start(device: Device) -> Iterator[Cost]:
    with scratch.folder() as folder:
        yield from startup.measure(device, Path(folder))


BENCHMARKS: dict[str, Callable[[Device], Iterator[Figure | Cost]]] = {
    "calls": _calls,
    "feed": _feed,
    "array": _array,
    "graph": _graph,
    "disk": _disk,
    "log": _log,
    "skiplist": skiplist,
    "store": _store,
    "jit": _jit,
    "loader": _loader,
    "cpu": _cpu,
    "check": checker_overhead.measure,
    "start": _start,
}
