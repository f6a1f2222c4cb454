"""A cache's volumes, and keeping those that share bytes coherent.

Arrays over just the same bytes are one volume, with one table. Where volumes only overlap, as a
shard does with a concatenation, one at a time may have dirty pages, and they hand over between
launches.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from warpstore.arrays.paged_file import Holds, PagedFile
from warpstore.arrays.slots import Slots
from warpstore.arrays.stats import Tally
from warpstore.compiler.parameters import Parameter
from warpstore.io.datafile import DataFile, Identity
from warpstore.io.volume import Segment
from warpstore.io.watch import Change, rewritten
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.container import Container, Lease
from warpstore.runtime.resource import Resource

_BLOCK_THREADS = 128


class Volumes:
    """Every method is called with the runtime's lock held."""

    def __init__(self, resource: Resource, slots: Slots) -> None:
        self._resource, self._runtime, self._queue = resource, resource.runtime, resource.queue
        self._slots = slots
        self._by_segments: dict[tuple[Segment, ...], PagedFile] = {}
        self._spans: dict[Identity, list[tuple[int, int, PagedFile]]] = defaultdict(list)
        self.to_forget: set[PagedFile] = set()
        self.closed = Tally()  # of the volumes that have been removed

    def __iter__(self) -> Iterator[PagedFile]:
        return iter(self._by_segments.values())

    def find(self, segments: Sequence[Segment]) -> PagedFile | None:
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
        for other in paged.overlaps - {paged}:
            other.overlaps.remove(paged)
        for identity in {file.identity for file in paged.volume.files}:
            self._spans[identity] = [each for each in self._spans[identity] if each[2] is not paged]
            if not self._spans[identity]:
                del self._spans[identity]
        try:
            self.forget(paged)
        finally:
            self.closed += paged.tally()

    def admit(self, paged: PagedFile, *, writes: bool) -> None:
        """Before a launch that may read the volume, or write it."""
        self._finish_forgetting()
        if paged.holds is Holds.DIRTY_PAGES or (paged.holds is Holds.CLEAN_PAGES and not writes):
            return
        self.write_back(paged.overlaps)
        if paged.holds is Holds.STALE_PAGES:
            self.forget(paged)
        if writes and (
            others := [each for each in paged.overlaps if each.holds is Holds.CLEAN_PAGES]
        ):
            self._resource.wait_for_launches()
            for other in others:
                other.holds = Holds.STALE_PAGES
        paged.begin_use(writes=writes)

    def drop_stale_pages(
        self, paged: PagedFile, require_same_arrays: Callable[[set[DataFile]], None]
    ) -> None:
        """Forget a volume's pages if someone else has changed its files."""
        if (change := paged.watch.look()) is Change.NONE:
            return
        if paged.holds is not Holds.NOTHING:
            if self._resource.has_open_view:
                if change is Change.POSSIBLE:
                    return
                raise rewritten(paged.volume.files[0], "end the cache's views to read it afresh")
            self._resource.wait_for_launches()
            self._runtime.raise_errors([paged.record])
            if paged.holds is not Holds.DIRTY_PAGES:
                self.forget(paged)
        paged.watch.renew(require_same_arrays)

    def prepare_upkeep(self) -> None:
        """Compile now what a flush needs, which may come while Python is exiting."""
        for name in ("write_dirty_pages", "forget"):
            self._queue.kernel(f"arrays/writeback.{name}")

    def write_back(self, volumes: Iterable[PagedFile]) -> None:
        """Give their dirty pages to the host. Those that it refuses stay dirty."""
        self._finish_forgetting()
        dirty = {each for each in volumes if each.holds is Holds.DIRTY_PAGES}
        if not dirty:
            return
        self._resource.wait_for_launches()
        # For several, one launch writes those of the whole cache.
        first = next(iter(dirty))
        self._run("write_dirty_pages", _AsItIs(first, self._resource), len(dirty) > 1)
        self._runtime.raise_errors([first.record])
        for paged in dirty:
            paged.holds = Holds.CLEAN_PAGES

    def forget(self, paged: PagedFile) -> None:
        """A kernel on any of the cache's arrays may evict this one's pages, so it waits for all."""
        if paged.holds is not Holds.NOTHING:
            self._resource.wait_for_views()
            self.to_forget.add(paged)
            self._finish_forgetting()

    def forget_pages(self, paged: PagedFile, ranges: Sequence[tuple[int, int]]) -> None:
        """Of a volume that kernels only read and never prefetch, whose file is about to change."""
        self._resource.wait_for_launches()
        if paged.holds is not Holds.NOTHING:
            pairs = self._queue.upload(np.array(ranges, np.uint64))
            launch = self._queue.prepare(
                "arrays/writeback.forget_ranges", len(ranges), _BLOCK_THREADS
            )
            launch((_AsItIs(paged, self._resource), pairs))
            self._queue.wait()

    def _finish_forgetting(self) -> None:
        """Any launch can raise, so this also comes before each use of the cache.

        A slot that still named a closed volume would write its page to that number's next owner.
        """
        for paged in list(self.to_forget):
            self._resource.wait_for_launches()
            self._slots.drop_prefetches()
            self._run("forget", self._slots.headers.address, self._slots.count, paged.state.address)
            paged.holds = Holds.NOTHING
            self.to_forget.remove(paged)

    def _run(self, name: str, *arguments: object) -> None:
        """A thread for each slot."""
        blocks = -(-self._slots.count // _BLOCK_THREADS)
        self._queue.prepare(f"arrays/writeback.{name}", blocks, _BLOCK_THREADS)(arguments)
        self._queue.wait()


class _AsItIs(Container):
    """A volume for a kernel that is itself part of handing over."""

    def __init__(self, paged: PagedFile, resource: Resource) -> None:
        self._paged, self._resource = paged, resource

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease:
        paged = self._paged
        return Lease(paged.view(), (self._resource,), (paged.record,), False, paged)

    def __repr__(self) -> str:
        return f"Array({self._paged.name})"
