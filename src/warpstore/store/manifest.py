"""The manifest in a store's log: which slots are live, and the blocks' checksums."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from warpstore.log.wal import Bytes, Change
from warpstore.native.decorators import jit
from warpstore.native.intrinsics import widen
from warpstore.store import tags
from warpstore.store.format import ENTRY, LOG, NOWHERE, Geometry, Partition, damage

Entries = NDArray[np.void]
Slots = NDArray[np.uint32]

# The changes are replaced by a snapshot once they are so many times its size, and so many bytes.
_CHANGES_PER_SNAPSHOT = 3
FEWEST_CHANGE_BYTES = 64 << 10

_HEAD, _COMMITS = struct.Struct("<2I"), struct.Struct("<Q")
_WORD = np.dtype("<u4")
_COUNTS = 3  # the words that open a record


class Tail(NamedTuple):
    """The segment that is being filled. Its entries are in the log until it is full."""

    segment: int = NOWHERE
    parts: tuple[Entries, ...] = ()
    filled: int = 0  # slots

    def entries(self, first_part: int = 0) -> Entries:
        # As bytes, since NumPy copies a structured dtype field by field.
        return np.frombuffer(b"".join(each.tobytes() for each in self.parts[first_part:]), ENTRY)


class Edit(NamedTuple):
    """One batch's changes to the manifest."""

    sealed: Sequence[tuple[int, int]]  # a segment, and the checksum of its entries
    filled: Sequence[range]
    freed: Sequence[Slots]
    tail: Tail
    tag: bytes


class Manifest:
    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.commits = self._commits_at = 0  # their count follows the description
        self.tail, self.tag = Tail(), b""
        self.counts = np.zeros(0, np.int64)  # of each segment's live slots
        self.size = 0  # their sum
        self.sums = np.zeros(0, _WORD)
        self._bits = self._bit_storage = np.zeros(0, np.uint8)
        self._change_bytes = 0

    @staticmethod
    def first_contents(geometry: Geometry, commits: int) -> list[bytes]:
        return [geometry.encode() + _COMMITS.pack(commits), _HEAD.pack(0, NOWHERE), b"", b"", b""]

    @classmethod
    def decode(cls, contents: Sequence[Bytes], path: str) -> Self:
        description = contents[Partition.DESCRIPTION].tobytes()
        geometry, length = Geometry.decode(description, path)
        manifest = cls(geometry)
        manifest.commits = int.from_bytes(description[length:][: _COMMITS.size], "little")
        manifest._commits_at = length
        try:
            manifest._read(*contents[Partition.HEAD :])
        except (ValueError, TypeError, struct.error):
            raise damage(path, LOG, 0, "its record of the live rows makes no sense") from None
        return manifest

    def used(self) -> NDArray[np.bool_]:
        """Return a mask of the segments that are not free."""
        used: NDArray[np.bool_] = self.counts > 0
        if self.tail.segment != NOWHERE:
            used[self.tail.segment] = True
        return used

    def live(self, segment: int) -> NDArray[np.intp]:
        """Return a segment's live slots, counted from its first."""
        nbytes = self.geometry.slots // 8
        bits = np.unpackbits(self._bits[segment * nbytes :][:nbytes], bitorder="little")
        return np.flatnonzero(bits.view(bool))

    def ends(self) -> tuple[int, int]:
        """Return how many slots the file of rows must hold, and how many blocks that of keys."""
        if not len(held := np.flatnonzero(self.counts)):
            return 0, 0
        slots = held[-1] * self.geometry.slots + self.live(held[-1])[-1] + 1
        return int(slots), int(held[held != self.tail.segment].max(initial=-1)) + 1

    def apply(self, edit: Edit, *, snapshot: bool = False) -> dict[int, Change]:
        """Apply an edit, and return the changes that the log must commit to match."""
        sealed, filled, freed, tail, tag = edit
        last = max((run[-1] // self.geometry.slots for run in filled), default=-1)
        self._resize(max(len(self.counts), last + 1))
        pairs = [*sealed, *((run.start, len(run)) for run in filled)]
        counts = len(sealed), len(filled), sum(map(len, freed))
        record = np.concatenate([np.array(counts, _WORD), np.array(pairs, _WORD).ravel(), *freed])
        if not self._replay(record):
            raise AssertionError("the store's index and its log disagree")

        old = self.tail
        is_same_tail = tail.segment == old.segment
        entries = tail.entries(len(old.parts) if is_same_tail else 0)
        changes: dict[int, Change] = {Partition.TAIL: Change(entries.tobytes(), not is_same_tail)}
        self.tail, self.tag = tail, tag
        self._change_bytes += record.nbytes
        most = max(_CHANGES_PER_SNAPSHOT * self._bits.nbytes, FEWEST_CHANGE_BYTES)
        if snapshot or self._change_bytes > most:
            self._resize(int(np.flatnonzero(self.used()).max(initial=-1)) + 1)
            changes[Partition.SNAPSHOT] = Change(self.sums.tobytes() + self._bits.tobytes(), True)
            changes[Partition.CHANGES], self._change_bytes = Change(b"", True), 0
        else:
            changes[Partition.CHANGES] = Change(record.tobytes())
        changes[Partition.HEAD] = Change(_HEAD.pack(len(self.counts), tail.segment) + tag, True)
        self.commits += 1
        changes[Partition.DESCRIPTION] = Change(_COMMITS.pack(self.commits), True, self._commits_at)
        return changes

    def _read(self, head: Bytes, tail: Bytes, snapshot: Bytes, changes: Bytes) -> None:
        (segments, last), slots = _HEAD.unpack_from(head.tobytes()), self.geometry.slots
        self.tag, entries = head[_HEAD.size :].tobytes(), tail.view(ENTRY)
        tags.decode(self.tag)
        known, spare = divmod(len(snapshot), _WORD.itemsize + slots // 8)
        _require(known <= segments <= self.geometry.most_segments and not spare)
        _require(not len(entries) if last == NOWHERE else last < segments and len(entries) < slots)
        self._resize(segments)
        sums, bits = np.split(snapshot, [known * _WORD.itemsize])
        self.sums[:known], self._bits[: len(bits)] = sums.view(_WORD), bits
        self.counts[:known] = np.bitwise_count(bits.reshape(known, slots // 8)).sum(axis=1)
        _require(self._replay(changes.view(_WORD)))
        self.tail, self._change_bytes = Tail(last, (entries.copy(),), len(entries)), len(changes)
        _require(last == NOWHERE or bool((self.live(last) < len(entries)).all()))

    def _replay(self, words: Slots) -> bool:
        shift = self.geometry.slots.bit_length() - 1
        is_sound = _replay_records(words, self._bits, self.counts, self.sums, shift)
        self.size = int(self.counts.sum())
        return is_sound

    def _resize(self, segments: int) -> None:
        if segments == len(self.counts):
            return
        added = max(segments - len(self.counts), 0)
        self.counts = np.pad(self.counts[:segments], (0, added))
        self.sums = np.pad(self.sums[:segments], (0, added))
        if (nbytes := segments * self.geometry.slots // 8) > len(self._bit_storage):
            self._bit_storage = np.zeros(2 * nbytes, np.uint8)
            self._bit_storage[: len(self._bits)] = self._bits
        self._bits = self._bit_storage[:nbytes]


def _require(sensible: bool) -> None:
    if not sensible:
        raise ValueError


@jit
def _replay_records(words: Slots, bits: Bytes, counts: Any, sums: Slots, shift: int) -> bool:
    """Apply a sequence of records. Return False if one contradicts those before it."""
    at, limit = 0, 8 * len(bits)
    while at < len(words):
        if at + _COUNTS > len(words):
            return False
        filled = at + _COUNTS + 2 * widen(words[at])
        freed = filled + 2 * widen(words[at + 1])
        end = freed + widen(words[at + 2])
        if end > len(words):
            return False
        for pair in range(at + _COUNTS, filled, 2):
            if words[pair] >= len(sums):
                return False
            sums[words[pair]] = words[pair + 1]
        for pair in range(filled, freed, 2):
            slot, stop = widen(words[pair]), widen(words[pair]) + widen(words[pair + 1])
            while slot < stop:
                count = min(8 - (slot & 7), stop - slot)  # those in this byte
                mask = ((1 << count) - 1) << (slot & 7)
                if slot >= limit or bits[slot >> 3] & mask:
                    return False
                bits[slot >> 3] |= mask
                counts[slot >> shift] += count
                slot += count
        for index in range(freed, end):
            slot = widen(words[index])
            if slot >= limit or not bits[slot >> 3] >> (slot & 7) & 1:
                return False
            bits[slot >> 3] ^= 1 << (slot & 7)
            counts[slot >> shift] -= 1
        at = end
    return True
