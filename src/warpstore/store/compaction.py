"""Compaction: moving the live rows out of sparse segments, so that the folder keeps to its bound.

The bound is 2 x live x (row + 32 B) + 64 MiB + one batch. Segments may take 2 x live x (row + 24 B)
+ SLACK of it, and the log takes the rest. At that size at least half of all slots are dead, so
emptying the segments with the fewest live rows moves less than it frees.

Each round is a batch of its own, so a crash is harmless.
"""

import collections
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warpstore.runtime.queue import Queue
from warpstore.store.format import NOWHERE
from warpstore.store.manifest import Manifest
from warpstore.store.version import Version
from warpstore.store.write_batch import WriteBatch

SLACK, LOG_SLACK = 40 << 20, 20 << 20

_BATCHES_REMEMBERED = 16
_BYTES_BESIDE_A_ROW = 24
_FEWEST_SEGMENTS = 4
_MOST_ROUND_BYTES = 256 << 20
_SPARE_SHARE = 16  # one slot in so many is kept for new batches
_NEARLY_FULL = 63 / 64


class Compactor:
    """The automatic compaction that follows each batch."""

    def __init__(self) -> None:
        self._recent = collections.deque[int](maxlen=_BATCHES_REMEMBERED)

    def run_after(self, queue: Queue, batch: WriteBatch) -> None:
        """Bring the folder back within its bound.

        The files keep room for one more batch, or each batch would have to be moved off their end.
        """
        version, manifest = batch.version, batch.version.manifest
        if not version.has_begun:
            return
        geometry, rounds = version.geometry, _most_rounds(manifest)
        self._recent.append(batch.segments_taken)
        room = min(max(self._recent), version.size // geometry.slots + 1)
        allowed = allowed_segments(manifest)
        limit = allowed + max(room - 1, 0)
        while version.can_write:
            version.trim(geometry.rows_size(limit * geometry.slots), limit * geometry.block_bytes)
            segments = _sparsest(manifest, allowed) or _beyond(manifest, limit)
            if not segments or (rounds := rounds - 1) < 0:
                break
            _evacuate(queue, version, segments)
        if version.can_write and version.folder.log.file_bytes > allowed_log_bytes(manifest):
            _shrink_log(queue, version)


def compact(queue: Queue, version: Version) -> bool:
    """Compact everything. Return False if the files must be reopened before it can go on."""
    version.begin_writing()
    version.trim()
    manifest = version.manifest
    packing = _packing_rounds(manifest)
    past_gaps = iter(lambda: _beyond(manifest, int(manifest.used().sum())), [])
    for segments in itertools.chain(packing, itertools.islice(past_gaps, _most_rounds(manifest))):
        _evacuate(queue, version, segments)
        if not version.can_write:
            return False
        version.trim()
    _shrink_log(queue, version)
    return version.can_write


def _shrink_log(queue: Queue, version: Version) -> None:
    WriteBatch(version).commit(queue, snapshot=True)
    if version.can_write:
        version.folder.log.shrink()


def _evacuate(queue: Queue, version: Version, segments: Sequence[int]) -> None:
    batch = WriteBatch(version)
    try:
        batch.evacuate(queue, segments)
        batch.commit(queue)
    except BaseException:
        batch.abandon()
        raise


def allowed_segments(manifest: Manifest) -> int:
    geometry = manifest.geometry
    nbytes = 2 * manifest.size * (geometry.row_bytes + _BYTES_BESIDE_A_ROW) + SLACK
    most = geometry.most_segments - geometry.most_segments // _SPARE_SHARE
    return min(max(nbytes // geometry.segment_bytes, _FEWEST_SEGMENTS), most)


def allowed_log_bytes(manifest: Manifest) -> int:
    """Return the log's share of the bound, which it passes only after the store has shrunk."""
    return 2 * manifest.size * (32 - _BYTES_BESIDE_A_ROW) + LOG_SLACK


def _most_rounds(manifest: Manifest) -> int:
    """Return a limit that is reached only if tiny segments lose all they gain to padding."""
    return 2 * len(manifest.counts) + 4


def _sparsest(manifest: Manifest, allowed: int) -> list[int]:
    """Return the next round of segments to evacuate to make room for the coming batches."""
    # Moving rows takes room before it gives any.
    most = allowed - _round_segments(manifest, allowed) - 1
    if len(manifest.counts) <= most:
        return []
    used, slots = manifest.used(), manifest.geometry.slots
    if (excess := int(np.count_nonzero(used)) - most) <= 0:
        return []
    candidates = _sealed(manifest, used & (manifest.counts <= slots * 5 // 8))
    candidates = candidates[np.argsort(manifest.counts[candidates], kind="stable")]
    enough = np.searchsorted(np.cumsum(slots - manifest.counts[candidates]), excess * slots) + 1
    return _one_round(manifest, candidates[:enough])


def _beyond(manifest: Manifest, segments: int) -> list[int]:
    """Return the next round of segments past the first `segments`, if their rows fit before."""
    if len(manifest.counts) <= segments or (used := manifest.used()).sum() > segments:
        return []
    beyond = np.flatnonzero(used[segments:])[::-1] + segments
    if manifest.tail.segment in beyond:  # first, or the rows would be moved into it
        beyond = np.array([manifest.tail.segment, *beyond[beyond != manifest.tail.segment]])
    return _one_round(manifest, beyond)


def _packing_rounds(manifest: Manifest) -> list[list[int]]:
    """Return rounds that evacuate every segment with dead rows, starting with the tail."""
    geometry, (tail, _, filled) = manifest.geometry, manifest.tail
    unusable = geometry.fresh_slot(1) + 1
    loose = _sealed(
        manifest, manifest.used() & (manifest.counts < geometry.slots * _NEARLY_FULL - unusable)
    )
    if tail != NOWHERE and (len(loose) or manifest.counts[tail] < max(filled - unusable, 1)):
        loose = np.array([tail, *loose])
    rounds = []
    while len(loose):
        rounds.append(_one_round(manifest, loose))
        loose = loose[len(rounds[-1]) :]
    return rounds


def _round_segments(manifest: Manifest, allowed: int) -> int:
    most = _MOST_ROUND_BYTES // manifest.geometry.segment_bytes
    return max(min(allowed // 16, most), 1)


def _one_round(manifest: Manifest, segments: NDArray[np.intp]) -> list[int]:
    rows = _round_segments(manifest, allowed_segments(manifest)) * manifest.geometry.slots
    return list(map(int, segments[np.cumsum(manifest.counts[segments]) <= rows]))


def _sealed(manifest: Manifest, chosen: NDArray[np.bool_]) -> NDArray[np.intp]:
    segments = np.flatnonzero(chosen)
    return np.setdiff1d(segments, [manifest.tail.segment], assume_unique=True)
