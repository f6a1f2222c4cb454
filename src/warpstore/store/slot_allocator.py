"""The slots that a batch takes and frees, before it is committed. Needs no device."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from warpstore.errors import CapacityError
from warpstore.store.folder import Folder
from warpstore.store.format import ENTRY, NOWHERE
from warpstore.store.manifest import Edit, Entries, Manifest, Slots, Tail


class SlotAllocator:
    """It takes only pages that hold no committed row, so there is nothing to undo."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._geometry = folder, folder.geometry
        self._tail = folder.manifest.tail
        self._free_segments = _free_segments(folder.manifest)
        self._sealed: list[tuple[int, int]] = []
        self._filled: list[range] = []
        self._freed: list[Slots] = []

    @property
    def segments_taken(self) -> int:
        """The room for its rows, rounded up to whole segments."""
        return -(-sum(map(len, self._filled)) // self._geometry.slots)

    def peek(self) -> range:
        """Return the slots that `allocate` would start from, up to the end of their segment."""
        slots, (segment, _, filled) = self._geometry.slots, self._tail
        if segment == NOWHERE:
            segment = self._take_segment()
            self._free_segments = itertools.chain([segment], self._free_segments)
        return range(self._geometry.fresh_slot(segment * slots + filled), (segment + 1) * slots)

    def allocate(self, count: int) -> list[range]:
        """Return runs of slots for so many rows. Call `fill` on them before allocating again."""
        runs, slots, (segment, _, filled) = [], self._geometry.slots, self._tail
        while count:
            if segment == NOWHERE:
                segment, filled = self._take_segment(), 0
            first, end = self._geometry.fresh_slot(segment * slots + filled), (segment + 1) * slots
            if run := range(first, min(first + count, end)):
                runs.append(run)
            count, segment = count - len(run), NOWHERE
        return runs

    def fill(self, runs: Sequence[range], entries: Entries) -> None:
        """Record the runs' entries, and write those of each segment that becomes full."""
        slots = self._geometry.slots
        for run in runs:
            segment, first = divmod(run.start, slots)
            if segment != self._tail.segment:
                self._seal()
                self._tail = Tail(segment)
            own, entries = entries[: len(run)], entries[len(run) :]
            if first + len(run) < slots:  # the tail keeps them, and the caller may reuse the array
                own = np.frombuffer(own.tobytes(), ENTRY)
            self._extend(first, own)
            if self._tail.filled == slots:
                self._seal()
        self._filled += runs

    def free(self, slots: Slots) -> None:
        self._freed.append(slots)

    def drop_tail(self) -> None:
        """Stop filling the tail segment. All of its live slots must be freed too."""
        self._tail = Tail()

    def edit(self, tag: bytes) -> Edit:
        return Edit(self._sealed, self._filled, self._freed, self._tail, tag)

    def _extend(self, first: int, entries: Entries) -> None:
        segment, parts, filled = self._tail
        skipped = np.zeros(first - filled, ENTRY)
        self._tail = Tail(segment, (*parts, skipped, entries), first + len(entries))

    def _seal(self) -> None:
        if (segment := self._tail.segment) != NOWHERE:
            self._extend(self._geometry.slots, np.empty(0, ENTRY))
            self._sealed.append((segment, self._folder.seal(segment, self._tail.parts)))
            self._tail = Tail()

    def _take_segment(self) -> int:
        if (segment := next(self._free_segments, None)) is None:
            raise CapacityError(
                f"the store {self._folder.path!r} has no slot left: it has 2**32 for its rows, old "
                "and new; use smaller batches, or compact() it"
            )
        return segment


def _free_segments(manifest: Manifest) -> Iterator[int]:
    """Yield the lowest first, which keeps the files short."""
    used = manifest.used()
    yield from np.flatnonzero(~used).tolist()
    yield from range(len(used), manifest.geometry.most_segments)
