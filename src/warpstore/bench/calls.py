"""Small calls, as a training step makes them, beside PyTorch's, CuPy's and the host's own.

Each is timed alone, from one synchronise to the next, with its indices on the device and its result
as a tensor.
"""

import contextlib
import functools
import itertools
import mmap
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from warpstore.arrays.array import Array
from warpstore.arrays.cache import Cache
from warpstore.bench.timing import Cost, require
from warpstore.extras import require as require_package
from warpstore.jit.kernel import jit
from warpstore.runtime.device import Device
from warpstore.store.store import Store

torch = require_package("torch", "bench", "the calls benchmark")

_WIDTH = 128  # float32s, so 512 B
_GATHERED, _KEYS = 4096, 1024
_BATCHES = 32  # of indices, which the calls take in turn
_ROUNDS = 10
_LOG_BYTES = 4096

_EMPTY_CPP = "#include <warpstore.cuh>\n__global__ void empty(ws::Array<const float> x) {}"
_EMPTY_CUPY = 'extern "C" __global__ void empty(const float* x) {}'

Call = Callable[[int], object]  # takes the number of a batch


@jit
def _empty_python(x: Any) -> None:
    pass


class _Workload:
    def __init__(self, device: Device, rows: int) -> None:
        self.device, self.is_gpu = device, device.name != "cpu"
        home = torch.device(device.name)
        generator = torch.Generator(home).manual_seed(0)
        self.table = torch.rand((rows, _WIDTH), generator=generator, device=home)
        self.batches = [
            torch.randint(rows, (_GATHERED,), generator=generator, device=home)
            for _ in range(_BATCHES)
        ]
        self.keys = [
            torch.randperm(rows, generator=generator, device=home)[:_KEYS].clone()
            for _ in range(_BATCHES)
        ]

    def microseconds(self, calls: Sequence[Call], each_round: int = 200) -> list[float]:
        """Return each call's median time. They take turns, and the first round is not counted."""
        synchronize = torch.cuda.synchronize if self.is_gpu else self.device.synchronize
        times: list[list[float]] = [[] for _ in calls]
        numbers = itertools.cycle(range(_BATCHES))
        for turn in range(1 + _ROUNDS if self.is_gpu else 2):
            for call, seen in zip(calls, times, strict=True):
                for number in itertools.islice(numbers, each_round if self.is_gpu else 2):
                    synchronize()
                    start = time.perf_counter()
                    call(number)
                    synchronize()
                    if turn:
                        seen.append(time.perf_counter() - start)
        self.device.synchronize()
        return [statistics.median(each) * 1e6 for each in times]


def measure(device: Device, folder: Path, rows: int) -> Iterator[Cost]:
    load = _Workload(device, rows)
    np.save(folder / "table.npy", load.table.cpu().numpy())
    with Cache(2 * load.table.nbytes, device=device) as cache:
        x = cache.open(folder / "table.npy")
        require(torch.equal(torch.from_dlpack(x[:]), load.table), "the whole array")
        yield from _gathers(load, x)
        if load.is_gpu:
            yield _replay(load, x)
        yield from _launches(load, x)
    options: dict[str, Any] = {"cache": 4 * load.table.nbytes, "staging": "1MiB", "device": device}
    with Store.create(folder / "store", dtype="float32", shape=_WIDTH, **options) as store:
        everything = torch.arange(rows, device=load.table.device)
        store.put(everything, load.table)
        store.get(everything)
        yield _get(load, store)
        yield _put(load, store, folder)


def _gathers(load: _Workload, x: Array) -> Iterator[Cost]:
    table, batches = load.table, load.batches
    out = torch.empty_like(table[batches[0]])
    calls: list[Call] = [
        lambda n: table[batches[n]],
        lambda n: torch.from_dlpack(x[batches[n]]),
        lambda n: x.take(batches[n], out=out),
    ]
    theirs, ours, into = load.microseconds(calls)
    for n, batch in enumerate(batches[: _BATCHES if load.is_gpu else 2]):
        calls[2](n)
        require(
            torch.equal(calls[1](n), table[batch]) and torch.equal(out, table[batch]), "a gather"
        )
    peer = "table[indices] in the device's memory"
    yield Cost(f"{_GATHERED:,} cached rows of 512 B", "µs", ours, 3 * theirs, peer, theirs)
    yield Cost("the same, with out=", "µs", into, 2 * theirs, peer, theirs)


def _replay(load: _Workload, x: Array) -> Cost:
    indices = load.batches[0].clone()
    their_graph, our_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(their_graph):
        wanted = load.table[indices]
    with torch.cuda.graph(our_graph):
        rows = torch.from_dlpack(x[indices])
    theirs, ours = load.microseconds([lambda n: their_graph.replay(), lambda n: our_graph.replay()])
    for batch in load.batches:
        indices.copy_(batch)
        their_graph.replay()
        our_graph.replay()
        require(torch.equal(rows, wanted) and torch.equal(rows, load.table[batch]), "a replay")
    return Cost("the same, in a CUDA graph", "µs", ours, 1.5 * theirs, "PyTorch's replay", theirs)


def _launches(load: _Workload, x: Array) -> Iterator[Cost]:
    kernel = load.device.compile(_EMPTY_CPP, "empty")
    calls: list[Call] = [
        lambda n: kernel.launch(1, 32, x),
        lambda n: _empty_python.launch(1, 32, x),
    ]
    if load.is_gpu:
        cupy = require_package("cupy", "bench", "the calls benchmark")
        raw, arguments = cupy.RawKernel(_EMPTY_CUPY, "empty"), (cupy.from_dlpack(load.table),)
        calls.append(lambda n: raw((1,), (32,), arguments))
    cpp, python, *theirs = load.microseconds(calls)
    peer = (2 * theirs[0], "a CuPy RawKernel", theirs[0]) if theirs else ()
    yield Cost("an empty C++ kernel on an Array", "µs", cpp, *peer)
    yield Cost("an empty Python kernel on an Array", "µs", python, *peer)


def _get(load: _Workload, store: Store) -> Cost:
    def get(number: int) -> Any:
        return torch.from_dlpack(store.get(load.keys[number])[0])

    theirs, ours = load.microseconds([lambda n: load.table[load.keys[n]], get], 100)
    for number, keys in enumerate(load.keys[: _BATCHES if load.is_gpu else 2]):
        require(torch.equal(get(number), load.table[keys]), "a store's get")
    work = f"store.get of {_KEYS:,} cached keys"
    return Cost(work, "µs", ours, 200, "table[indices] in the device's memory", theirs)


def _put(load: _Workload, store: Store, folder: Path) -> Cost:
    rows = [load.table[keys] + 1 for keys in load.keys]
    written = set[int]()

    def put(number: int) -> None:
        store.put(load.keys[number], rows[number])
        written.add(number)

    with contextlib.ExitStack() as stack:
        calls: list[Call] = [put]
        for flags in (0, os.O_DIRECT):
            with contextlib.suppress(OSError):  # the file system may have no O_DIRECT
                calls.append(stack.enter_context(_host_commits(folder, flags, rows[0].nbytes)))
        ours, *hosts = load.microseconds(calls, 20)
    for number in written:
        found = torch.from_dlpack(store.get(load.keys[number])[0])
        require(torch.equal(found, rows[number]), "a store's put")
    work, peer = f"a durable put of {_KEYS:,} rows", "the host's two writes and syncs"
    return Cost(work, "µs", ours, min(hosts) + 1000, peer, min(hosts))


@contextlib.contextmanager
def _host_commits(folder: Path, flags: int, row_bytes: int) -> Iterator[Call]:
    """Give a call that writes and syncs rows, and then a log's record, in files that have room."""
    with contextlib.ExitStack() as stack:
        steps = []
        for name, nbytes in (("rows", row_bytes), ("log", _LOG_BYTES)):
            data = stack.enter_context(mmap.mmap(-1, nbytes))
            data.write(os.urandom(nbytes))
            descriptor = os.open(folder / f"{name}-{flags}", os.O_CREAT | os.O_WRONLY | flags)
            stack.callback(os.close, descriptor)
            steps.append(functools.partial(_write_and_sync, descriptor, data))

        def commit(number: int) -> None:
            for step in steps:
                step(number)

        for number in range(_BATCHES):
            commit(number)
        yield commit


def _write_and_sync(descriptor: int, data: mmap.mmap, number: int) -> None:
    require(os.pwrite(descriptor, data, number * len(data)) == len(data), "the host's write")
    os.fdatasync(descriptor)
