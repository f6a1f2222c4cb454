"""A cache's volumes, and the coherence of those that share bytes.

Arrays over exactly the same bytes are one volume, with one page table. Of volumes that only
overlap, as a shard does with a concatenation, one at a time may have dirty pages. Between launches
the host writes those back, and invalidates the others' pages. It cannot do that between the replays
of a CUDA graph, so a volume that a graph uses must not be written through another.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np

from warpstore.arrays.paged_file import PagedFile, PageState
from warpstore.arrays.slots import Slots
from warpstore.arrays.stats import Counts
from warpstore.compiler.parameters import Parameter
from warpstore.errors import DeviceError
from warpstore.io.datafile import DataFile, Identity
from warpstore.io.volume import Segment
from warpstore.io.watch import Change, rewritten
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.container import Container, Lease
from warpstore.runtime.resource import Resource

_BLOCK_THREADS = 128


class Volumes:
    """Callers hold the cache's lock, and to add or remove a volume its I/O lock too."""

    def __init__(self, resource: Resource, slots: Slots) -> None:
        self._resource, self._runtime, self._queue = resource, resource.runtime, resource.queue
        self._slots = slots
        self._by_segments: dict[tuple[Segment, ...], PagedFile] = {}
        self._spans: dict[Identity, list[tuple[int, int, PagedFile]]] = defaultdict(list)
        self._is_capturing = False  # while a launch that is being captured is admitted
        self._row_caches = 0  # of all the volumes, since each gather by host indices asks
        self.to_invalidate: set[PagedFile] = set()
        self.closed = Counts()  # of the volumes that have been removed

    def __iter__(self) -> Iterator[PagedFile]:
        return iter(self._by_segments.values())

    def find(self, segments: Sequence[Segment]) -> PagedFile | None:
        """Return the volume over exactly these bytes. Either lock is enough."""
        return self._by_segments.get(tuple(segments))

    def add(self, paged: PagedFile) -> None:
        self._by_segments[paged.volume.segments] = paged
        for segment in paged.volume.segments:
            begin, end = segment.start, segment.start + segment.nbytes
            for file in segment.files:
                spans = self._spans[file.identity]
                paged.overlaps.update(each for b, e, each in spans if max(b, begin) < min(e, end))
                spans.append((begin, end, paged))
        for other in paged.overlaps:
            other.overlaps.add(paged)

    def remove(self, paged: PagedFile) -> None:
        del self._by_segments[paged.volume.segments]
        self._row_caches -= len(paged.row_caches)
        for other in paged.overlaps - {paged}:
            other.overlaps.remove(paged)
        for identity in {file.identity for file in paged.volume.files}:
            self._spans[identity] = [each for each in self._spans[identity] if each[2] is not paged]
            if not self._spans[identity]:
                del self._spans[identity]
        try:
            self.invalidate(paged)
        finally:
            self.closed += paged.counts()

    def admit(
        self,
        paged: PagedFile,
        require_same_arrays: Callable[[set[DataFile]], None],
        *,
        writes: bool,
        is_captured: bool,
    ) -> None:
        """Make a volume's pages current, for a launch that reads it or may write it."""
        refuse_graph_conflicts(paged, writes=writes, is_captured=is_captured)
        try:
            self._is_capturing = is_captured
            self._follow_file_changes(paged, require_same_arrays)
            if writes and paged.page_state is not PageState.DIRTY:
                for file in paged.volume.files:
                    file.has_been_written = True
            self._finish_invalidating()
            self._make_coherent(paged, writes=writes)
        finally:
            self._is_capturing = False

    def row_cache(self, paged: PagedFile, row_bytes: int) -> tuple[bytes, bool]:
        """Describe a volume's row cache, which has an equal share of the slots, or else none.

        Also return whether it is new, so that the others' shares have shrunk.
        """
        is_new = row_bytes not in paged.row_caches
        share = max(self._slots.count // (self._row_caches + is_new), 1)
        if found := paged.row_cache(row_bytes, share):
            self._row_caches += is_new
            return found.describe(share), is_new
        return b"", False

    def compile_kernels(self) -> None:
        """Compile now what a flush needs, which may come while Python is exiting."""
        for name in ("write_dirty_pages", "invalidate"):
            self._queue.kernel(f"arrays/writeback.{name}")

    def write_back(self, volumes: Iterable[PagedFile]) -> None:
        """Write their dirty pages to the files, with no sync. Pages that fail stay dirty."""
        self._finish_invalidating()
        dirty = [each for each in volumes if each.page_state is PageState.DIRTY]
        if not dirty:
            return
        # Before the wait, which then covers the last replay of a graph that has been destroyed.
        cleaned = [each for each in dirty if not each.is_written_by_graph]
        self._wait()
        # For several, one launch writes those of the whole cache.
        self._run("write_dirty_pages", _RawVolume(dirty, self._resource), len(dirty) > 1)
        self._runtime.raise_errors([each.record for each in dirty])
        for paged in cleaned:
            paged.page_state = PageState.CLEAN

    def invalidate(self, paged: PagedFile) -> None:
        """Drop all of a volume's pages. It waits for the whole cache, whose kernels evict them."""
        if paged.page_state is not PageState.EMPTY:
            self._resource.wait_for_views()
            self.to_invalidate.add(paged)
            self._finish_invalidating()

    def invalidate_ranges(self, paged: PagedFile, ranges: Sequence[tuple[int, int]]) -> None:
        """Drop ranges of pages, of a volume that kernels neither write nor prefetch."""
        self._wait()
        if paged.page_state is not PageState.EMPTY:
            pairs = self._queue.upload(np.array(ranges, np.uint64))
            name = "arrays/writeback.invalidate_ranges"
            launch = self._queue.prepare(name, len(ranges), _BLOCK_THREADS)
            launch((_RawVolume([paged], self._resource), pairs))
            self._queue.wait()

    def _follow_file_changes(
        self, paged: PagedFile, require_same_arrays: Callable[[set[DataFile]], None]
    ) -> None:
        """Invalidate a volume's pages if someone else has changed its files."""
        zero_copy = paged.zero_copy
        is_cut = zero_copy.cut_file or not zero_copy.is_intact()
        if (change := Change.WRITTEN if is_cut else paged.watch.poll()) is Change.NONE:
            if not zero_copy.has_stale_copy():
                return
            change = Change.POSSIBLE
        if paged.page_state is PageState.EMPTY:
            zero_copy.stop()
            self._runtime.raise_errors([paged.record])  # its last launches may be unverified
        else:
            if self._resource.has_open_view:
                if change is Change.POSSIBLE:
                    return
                raise rewritten(paged.volume.files[0], "end the cache's views to read it afresh")
            zero_copy.stop()  # first, so that the wait covers every replay that read pinned pages
            self._wait()
            self._runtime.raise_errors([paged.record])
            if paged.page_state is not PageState.DIRTY:
                self.invalidate(paged)
            elif zero_copy.cut_file:
                paged.drop_clean_pages()
        zero_copy.end_guard()
        paged.watch.renew(require_same_arrays)

    def _make_coherent(self, paged: PagedFile, *, writes: bool) -> None:
        state = paged.page_state
        if state is PageState.DIRTY or (state is PageState.CLEAN and not writes):
            return
        self.write_back(paged.overlaps)
        if state is PageState.STALE:
            self.invalidate(paged)
        if writes and (
            others := [each for each in paged.overlaps if each.page_state is PageState.CLEAN]
        ):
            self._wait()
            for other in others:
                other.page_state = PageState.STALE
        paged.begin_use(writes=writes)

    def _finish_invalidating(self) -> None:
        """Run the invalidations that are due. A launch can raise, so each use of the cache retries.

        A slot that still named a closed volume would write its page to that number's next owner.
        """
        for paged in list(self.to_invalidate):
            state = PageState.CLEAN if paged.is_in_graph else PageState.EMPTY
            if paged.is_written_by_graph:
                state = PageState.DIRTY
            self._wait()
            slots = self._slots
            slots.drop_prefetches()
            self._run("invalidate", slots.headers.address, slots.count, paged.state.address)
            paged.page_state = state
            self.to_invalidate.remove(paged)

    def _wait(self) -> None:
        """Wait for the cache's launches, and for replays too unless this thread is capturing."""
        if self._is_capturing:
            self._resource.wait_for_views()
            self._runtime.wait(self._resource.launches())
        else:
            self._resource.wait_for_launches()

    def _run(self, name: str, *arguments: object) -> None:
        """Run a kernel with a thread for each slot, and wait for it."""
        blocks = -(-self._slots.count // _BLOCK_THREADS)
        self._queue.prepare(f"arrays/writeback.{name}", blocks, _BLOCK_THREADS)(arguments)
        self._queue.wait()


def refuse_graph_conflicts(paged: PagedFile, *, writes: bool, is_captured: bool) -> None:
    """Raise if a launch on a volume would let replays miss writes to an overlapping one."""
    for other in paged.overlaps:
        if writes and other.is_in_graph:
            refused, use = "written", "uses"
        elif is_captured and other.is_written_by_graph:
            refused, use = "captured", "writes"
        else:
            continue
        raise DeviceError(
            f"the array {paged.name} cannot be {refused} while a CUDA graph {use} {other.name}, "
            "an array that shares only some of its bytes; use one of the two, or destroy the graph"
        )


class _RawVolume(Container):
    """The first of some volumes, as an argument that skips `admit`. It has all their records."""

    def __init__(self, volumes: Collection[PagedFile], resource: Resource) -> None:
        self._paged, self._resource = next(iter(volumes)), resource
        self._records = [each.record for each in volumes]

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease:
        return Lease(self._paged.view(), (self._resource,), self._records, False, self._paged)

    def __repr__(self) -> str:
        return f"Array({self._paged.name})"
