"""Logs that kernels write, beside the best that the host does alone with the same disk."""

import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from warpstore.bench import host_io, timing
from warpstore.bench.host_streams import STREAMS, Stream, remove
from warpstore.bench.rows import BLOCK_THREADS, WORD
from warpstore.bench.timing import Cost, Figure, interleaved, require, seconds_of, shortlist, timed
from warpstore.log.log import Log, state_of
from warpstore.runtime.device import Device
from warpstore.runtime.kernel import own_kernel
from warpstore.sizes import format_size

_SOURCE = Path(__file__).with_suffix(".cu")
_BYTES_EACH = 1024
_RECORDS = 16, 64  # bytes
_THREADS_PER_SHARED_PARTITION = 1024
_DURABLE_APPENDS_EACH = 8
_BYTES_PER_ROUND = 1 << 19  # of the workload, for each round of the loop
_ALONE = [each for each in STREAMS if each.threads == 1]


@dataclass(frozen=True)
class _Run:
    """Threads that each append `bytes_each` in records of `record_bytes`."""

    device: Device
    path: Path
    threads: int
    bytes_each: int
    record_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.threads * self.bytes_each

    @property
    def _words_each(self) -> int:
        return self.bytes_each // WORD.itemsize

    def create(self, *, durability: str = "on_commit", shared: bool = False) -> Log:
        count = -(-self.threads // _THREADS_PER_SHARED_PARTITION) if shared else self.threads
        remove(self.path)
        return Log.create(
            self.path,
            partitions=count,
            capacity=self.total_bytes // count,
            kind="shared" if shared else "thread",
            durability=durability,
            device=self.device,
        )

    def append(self, log: Log, *, block: int = BLOCK_THREADS, commits: bool = False) -> float:
        name = f"append<{self.record_bytes // WORD.itemsize}, {str(commits).lower()}>"
        kernel, block = own_kernel(self.device, _SOURCE, name), min(block, self.threads)
        kernel.launch(1, 1, log, 0)  # a log's first launch starts its thread
        launch = functools.partial(
            kernel.launch, self.threads // block, block, log, self._words_each
        )
        return timed(launch, self.device.synchronize)

    def reopen(self) -> Log:
        return Log.open(self.path, device=self.device)

    def audit(self, log: Log) -> None:
        """Check every word of a thread log."""
        copy = self.device.empty(self.total_bytes // WORD.itemsize, WORD)
        right, block = self.device.zeros(1, WORD), min(BLOCK_THREADS, self.threads)
        kernel = own_kernel(self.device, _SOURCE, "audit")
        kernel.launch(self.threads // block, block, log, self._words_each, copy, right)
        require(right.numpy()[0] * WORD.itemsize == self.total_bytes, "a word of a log")

    def audit_file(self) -> None:
        with self.reopen() as log:
            self.audit(log)

    def compare(self, log: Log) -> None:
        """Check that each partition has its threads' records, whole, in any order."""
        words = self.record_bytes // WORD.itemsize
        offsets = np.arange(0, self._words_each, words)
        for partition in range(log.partitions):
            records = log.read(partition, WORD).reshape(-1, words)
            threads = np.arange(partition, self.threads, log.partitions)
            firsts = (threads[:, None] * self._words_each + offsets).ravel()
            whole = (records - records[:, :1] == np.arange(words, dtype=WORD)).all()
            require(whole and np.array_equal(np.sort(records[:, 0]), firsts), "a record of a log")


def measure(device: Device, folder: Path, nbytes: int) -> Iterator[Figure | Cost]:
    path, threads = folder / "bench.log", nbytes // _BYTES_EACH
    runs = [_Run(device, path, threads, _BYTES_EACH, each) for each in _RECORDS]
    yield from _commits(runs)
    yield from _reopening(runs[-1])
    yield from map(_kinds, runs)
    rounds = max(nbytes // _BYTES_PER_ROUND, 4)
    yield from _loops(device, path, rounds)
    durable = _Run(device, path, threads // 4, 16 * _DURABLE_APPENDS_EACH, 16)
    yield from _always(durable, rounds)


def _commits(runs: list[_Run]) -> Iterator[Figure]:
    nbytes = runs[0].total_bytes

    def ours(run: _Run) -> float:
        with run.create() as log:
            seconds = run.append(log) + seconds_of(log.commit)
        run.audit_file()
        return seconds

    def theirs(stream: Stream) -> float:
        return stream.write(runs[0].path, nbytes)

    trials = (functools.partial(ours, run) for run in runs)
    stream, best, medians = interleaved(timing.TRIALS, theirs, shortlist(theirs, STREAMS), *trials)
    for run, seconds in zip(runs, medians, strict=True):
        work = (
            f"{run.threads:,} threads append {format_size(nbytes)} "
            f"in {run.record_bytes} B records, one commit"
        )
        peer = f"the host writing and syncing, {stream}"
        yield Figure(work, "GB/s", nbytes / seconds / 1e9, peer, nbytes / best / 1e9, 0.95)


def _reopening(run: _Run) -> Iterator[Cost]:
    with run.create() as log:
        run.append(log)

    def prepare(cold: bool) -> None:
        if cold:
            host_io.drop_from_os_cache(run.path)
        else:
            Stream(4, direct=False).read(run.path)

    def ours(cold: bool) -> float:
        prepare(cold)
        start = time.perf_counter()
        with run.reopen() as log:
            seconds = time.perf_counter() - start
            run.audit(log)
        return seconds

    def theirs(cold: bool, stream: Stream) -> float:
        prepare(cold)
        return stream.read(run.path)

    for cold in (True, False):
        peer = functools.partial(theirs, cold)
        streams = shortlist(peer, [each for each in STREAMS if cold or not each.direct])
        stream, best, (seconds,) = interleaved(
            timing.TRIALS, peer, streams, functools.partial(ours, cold)
        )
        work = f"reopening {format_size(run.total_bytes)}, {'cold' if cold else 'in the OS cache'}"
        # A log is written past the OS cache, so it is cold unless another program has read it.
        bar = round(2e3 * best, 1) if cold else None
        yield Cost(work, "ms", seconds * 1e3, bar, f"reading it, {stream},", best * 1e3)


def _kinds(run: _Run) -> Figure:
    def rate(shared: bool) -> tuple[float, int]:
        with run.create(shared=shared) as log:

            def trial() -> float:
                log.clear()
                seconds = run.append(log)
                require((log.sizes() == log.capacity).all(), "the size of a partition")
                return seconds

            seconds = timing.median_seconds(trial)
            (run.compare if shared else run.audit)(log)
            log.clear()
        return run.total_bytes / seconds / 1e9, log.partitions

    (ours, _), (theirs, partitions) = rate(False), rate(True)
    work = f"appends of {run.record_bytes} B before the commit, thread log"
    return Figure(work, "GB/s", ours, f"a shared log of {partitions:,} partitions", theirs, 6)


def _loops(device: Device, path: Path, rounds: int) -> Iterator[Cost]:
    def ours(threads: int) -> float:
        run = _Run(device, path, threads, 16 * rounds, 16)
        with run.create() as log:
            seconds = run.append(log, block=threads, commits=True)
            state_of(log).discard()  # with no commit, so that only the kernel's count
        run.audit_file()
        return seconds / rounds

    def theirs(stream: Stream) -> float:
        return stream.sync_a_page(path, rounds)

    blocks = 32, 256, 1024
    trials = (functools.partial(ours, threads) for threads in blocks)
    stream, best, medians = interleaved(timing.TRIALS, theirs, shortlist(theirs, _ALONE), *trials)
    bar = round(1.5e6 * best, 1)
    for threads, seconds in zip(blocks, medians, strict=True):
        work = f"one block of {threads:,} appends 16 B each and commits, in a loop"
        peer = f"a 4 KiB write and fdatasync, {stream},"
        yield Cost(
            work, "µs", seconds * 1e6, bar if threads <= BLOCK_THREADS else None, peer, best * 1e6
        )


def _always(run: _Run, rounds: int) -> Iterator[Figure]:
    appends, syncs = run.threads * _DURABLE_APPENDS_EACH, []

    def ours() -> float:
        with run.create(durability="always") as log:
            seconds = run.append(log)
            ring = state_of(log).ring
            assert ring
            syncs.append(ring.batches)
            state_of(log).discard()
        run.audit_file()
        return seconds

    def theirs(stream: Stream) -> float:
        return stream.sync_a_page(run.path, rounds)

    _, best, (seconds,) = interleaved(timing.TRIALS, theirs, shortlist(theirs, _ALONE), ours)
    work, peer = f"{run.threads:,} threads append 16 B, each durably", "a sync for each"
    yield Figure(work, "M appends/s", appends / seconds / 1e6, peer, 1 / best / 1e6)
    yield Figure("the same", "appends a sync", appends / float(np.median(syncs)), peer, 1)
