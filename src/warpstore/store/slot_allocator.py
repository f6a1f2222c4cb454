"""The slots that a batch takes and gives up, before the log knows of them. Needs no device."""

import itertools
from collections.abc import Sequence

import numpy as np

from warpstore.errors import CapacityError
from warpstore.store.folder import Folder
from warpstore.store.format import ENTRY, NOWHERE
from warpstore.store.manifest import Entries, Outcome, Slots, Tail


class SlotAllocator:
    """It takes only pages that hold no committed row, so dropping it undoes it."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._geometry = folder, folder.geometry
        self._tail = folder.manifest.tail
        used = folder.manifest.used()
        beyond = range(len(used), self._geometry.most_segments)
        # The lowest first, which keeps the files short.
        self._free = itertools.chain(map(int, np.flatnonzero(~used)), beyond)
        self._sealed: list[tuple[int, int]] = []
        self._born: list[range] = []
        self._dead: list[Slots] = []

    @property
    def segments_taken(self) -> int:
        """The room for its rows, to the next whole segment."""
        return -(-sum(map(len, self._born)) // self._geometry.slots)

    def allot(self, count: int) -> list[range]:
        """Runs of slots for so many rows. `fill` comes next."""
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
        slots = self._geometry.slots
        for run in runs:
            segment, first = divmod(run.start, slots)
            if segment != self._tail.segment:
                self._seal()
                self._tail = Tail(segment)
            own, entries = entries[: len(run)], entries[len(run) :]
            self._extend(first, own if first + len(run) == slots else own.copy())
            if self._tail.filled == slots:
                self._seal()
        self._born += runs

    def drop(self, slots: Slots) -> None:
        self._dead.append(slots)

    def give_up_tail(self) -> None:
        """All of its live rows must be dropped too."""
        self._tail = Tail()

    def outcome(self, tag: bytes) -> Outcome:
        return Outcome(self._sealed, self._born, self._dead, self._tail, tag)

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
        if (segment := next(self._free, None)) is None:
            raise CapacityError(
                f"the store {self._folder.path!r} has no slot left: it has 2**32 for its rows, old "
                "and new; use smaller batches, or compact() it"
            )
        return segment
