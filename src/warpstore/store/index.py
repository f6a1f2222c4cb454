"""The index from keys to places. A place is a row's slot and its checksum, in one word."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.compiler.parameters import Parameter
from warpstore.io.parallel import overlapped
from warpstore.limits import usable_cores
from warpstore.runtime import container
from warpstore.runtime.arguments import Address, Arguments
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.caller import Caller
from warpstore.runtime.container import Container, Lease
from warpstore.runtime.queue import Queue
from warpstore.runtime.resource import Resource
from warpstore.skiplist.skiplist import SkipList, list_within, state_of
from warpstore.store.folder import Folder
from warpstore.store.format import ENTRY, KEYS, NOWHERE, damage
from warpstore.store.manifest import Entries

Words = NDArray[np.uint64]

_KEYS_AT_ONCE = 1 << 25  # on the host, while loading
_MOST_READERS = 8


class Step(NamedTuple):
    """One call's change to the index."""

    keys: Buffer  # distinct
    places: Buffer | None  # None erases them
    only_replaces: bool = False  # whether all the keys are in the index already


class IndexArgument(Container):
    """The index as a kernel's argument. The kernel may replace values, but not change the keys."""

    def __init__(self, index: SkipList) -> None:
        self._state = state_of(index)
        self._lock = self._state.lock

    def __repr__(self) -> str:
        return "a store's index"

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease:
        return self._state.lease(arguments.caller, changes=False)

    def _renew(self, parameter: Parameter, caller: Caller) -> Lease:
        return self._state.lease(caller, changes=False)


class Pending:
    """What a batch will do to the index. Only the batch's own reads see it."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._overlay: SkipList | None = None  # a batch of one call never needs it
        self._overlaid = 0

    @property
    def only_replaces(self) -> bool:
        return False not in {each.only_replaces for each in self.steps}

    @property
    def erasures(self) -> int:
        return sum(len(keys) for keys, places, _ in self.steps if places is None)

    def overlay(self, queue: Queue) -> SkipList | None:
        """Return the changes as a list, in which an erased key's place is NOWHERE."""
        for keys, places, _ in self.steps[self._overlaid :]:
            if self._overlay is None:
                self._overlay = SkipList(device=queue.device)
            self._overlay.assign(keys, NOWHERE if places is None else places, stream=queue.stream)
            _finish(queue, self._overlay)
            self._overlaid += 1
        return self._overlay


def load(owner: Resource, folder: Folder) -> SkipList:
    """Build the index from the entries of the segments with live rows. It reads no row."""
    index, queue = list_within(owner), owner.queue
    for keys, places in _live(folder):
        index.assign(keys, places, stream=queue.stream)
        _finish(queue, index)
    if repeated := folder.manifest.size - len(index):
        raise damage(folder.path, KEYS, 0, f"{repeated:,} of its keys are there twice")
    return index


def key_type(keys: Buffer) -> int:
    """Return the description of the keys' dtype that read.cu takes."""
    dtype = keys.dtype
    return 2 * dtype.itemsize + (dtype.kind == "i")


def find_slots(
    queue: Queue, index: SkipList, pending: Pending | None, keys: Buffer, status: Address | None
) -> tuple[Buffer, Buffer]:
    """Start finding the keys' slots and checksums. A missing key's slot is NOWHERE.

    Keys that may be negative need a `status`. Nothing is found while an error is on record, so the
    caller raises errors afterwards.
    """
    overlay = None if pending is None else pending.overlay(queue)
    newer = (None, None) if overlay is None else overlay.find(keys, stream=queue.stream)
    count = math.prod(keys.shape)
    slots, sums = queue.empty(count, np.uint32), queue.empty(count, np.uint32)
    given = IndexArgument(index), keys, key_type(keys), count, *newer
    queue.run("store/read.find_slots", count, *given, slots, sums, status)
    return slots, sums


def keys_between(
    queue: Queue, index: SkipList, pending: Pending | None, lo: Any, hi: Any, limit: int | None
) -> Buffer:
    """Return the first keys with `lo <= key < hi`, as an open batch would leave them."""
    overlay = None if pending is None else pending.overlay(queue)
    if pending is None or overlay is None:
        return index.range(lo, hi, limit=limit, stream=queue.stream)[0]
    enough = None if limit is None else limit + pending.erasures
    old, _ = index.range(lo, hi, limit=enough, stream=queue.stream)
    new, places = overlay.range(lo, hi, limit=enough, stream=queue.stream)
    assert places is not None
    new_keys = queue.read(new)
    keys = np.setdiff1d(
        np.union1d(queue.read(old), new_keys), new_keys[queue.read(places) == NOWHERE]
    )
    return queue.upload(keys[:limit])


def entries_in(queue: Queue, index: SkipList, segment: int, slots: int) -> Entries:
    """Rebuild one segment's live entries, in slot order, by scanning the whole index."""
    found, lo = [np.empty((2, 0), np.uint64)], 0
    while len((pair := index.range(lo, limit=_KEYS_AT_ONCE, stream=queue.stream))[0]):
        both = np.stack([queue.read(each) for each in pair if each is not None])
        found.append(both[:, both[1].astype(np.uint32) // slots == segment])
        lo = int(both[0, -1]) + 1
    keys, places = np.concatenate(found, axis=1)
    order, entries = np.argsort(places.astype(np.uint32)), np.empty(len(keys), ENTRY)
    entries["key"], entries["sum"] = keys[order], places[order] >> np.uint64(32)
    return entries


def apply(queue: Queue, index: SkipList, pending: Pending) -> None:
    """Make a batch's changes to the index, which no kernel may be using, and wait for them."""
    for keys, places, only_replaces in pending.steps:
        if places is None:
            index.erase(keys, stream=queue.stream)
        elif only_replaces:
            given = IndexArgument(index), keys, places, len(keys)
            queue.run("store/rows.replace_places", len(keys), *given)
        else:
            index.assign(keys, places, stream=queue.stream)
    _finish(queue, index)


def _finish(queue: Queue, index: SkipList) -> None:
    """Wait for changes to a list, raise if an error has stopped them, and compact it if due.

    Compacting it now means that no read changes its view.
    """
    queue.wait()
    state_of(index).raise_errors()
    container.prepare(index, queue)


def _live(folder: Folder) -> Iterator[tuple[Words, Words]]:
    """Yield the live keys and their places, in parts."""
    counts, slots = folder.manifest.counts, folder.geometry.slots
    segments = np.flatnonzero(counts)
    parts = np.cumsum(counts[segments]) // _KEYS_AT_ONCE

    def read(segment: int, keys: Words, places: Words) -> None:
        entries, live = folder.entries(segment), folder.manifest.live(segment)
        keys[:] = entries["key"][live]
        halves = places.view(np.uint32).reshape(-1, 2)
        halves[:, 0], halves[:, 1] = live + segment * slots, entries["sum"][live]

    for part in np.split(segments, np.flatnonzero(np.diff(parts)) + 1) if len(segments) else ():
        ends = np.cumsum(counts[part])
        keys, places = np.empty((2, ends[-1]), np.uint64)
        shares = zip(part.tolist(), np.split(keys, ends), np.split(places, ends), strict=False)
        readers = min(len(part), 2 * usable_cores(), _MOST_READERS)
        reads = (functools.partial(read, *each) for each in shares)
        with contextlib.closing(overlapped(reads, readers)) as done:
            list(done)
        yield keys, places
