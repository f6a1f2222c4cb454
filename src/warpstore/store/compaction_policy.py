"""Which segments to empty, so that the folder keeps to its bound. Needs no device.

The bound is 2 x live x (row + 32 B) + 64 MiB + one batch. Segments may take 2 x live x (row + 24 B)
+ SLACK of it, and the rest is the log's. At that size at least half of all slots are dead, so
emptying the segments with the fewest live rows moves less than it frees.
"""

import numpy as np
from numpy.typing import NDArray

from warpstore.store.format import NOWHERE
from warpstore.store.manifest import Manifest

SLACK, LOG_SLACK = 40 << 20, 20 << 20

_BYTES_BESIDE_A_ROW = 24
_FEWEST_SEGMENTS = 4
_MOST_ROUND_BYTES = 256 << 20
_SPARE_SHARE = 16  # one part in so many of all slots is kept for batches
_NEARLY_FULL = 63 / 64


def allowed_segments(ledger: Manifest) -> int:
    geometry = ledger.geometry
    nbytes = 2 * ledger.size * (geometry.row_bytes + _BYTES_BESIDE_A_ROW) + SLACK
    most = geometry.most_segments - geometry.most_segments // _SPARE_SHARE
    return min(max(nbytes // geometry.segment_bytes, _FEWEST_SEGMENTS), most)


def allowed_log_bytes(ledger: Manifest) -> int:
    """It passes this only when the store has shrunk, and the log is still of its old size."""
    return 2 * ledger.size * (32 - _BYTES_BESIDE_A_ROW) + LOG_SLACK


def most_rounds(ledger: Manifest) -> int:
    """More than cleaning takes, unless segments are so small that padding eats what it gains."""
    return 2 * len(ledger.counts) + 4


def to_reuse(ledger: Manifest) -> list[int]:
    """The next round of those whose room the coming batches need."""
    allowed, used, slots = allowed_segments(ledger), ledger.used(), ledger.geometry.slots
    # Moving rows takes room before it gives any.
    excess = int(used.sum()) - (allowed - _round_segments(ledger) - 1)
    if excess <= 0:
        return []
    candidates = _sealed(ledger, used & (ledger.counts <= slots * 5 // 8))
    candidates = candidates[np.argsort(ledger.counts[candidates], kind="stable")]
    enough = np.searchsorted(np.cumsum(slots - ledger.counts[candidates]), excess * slots) + 1
    return _one_round(ledger, candidates[:enough])


def to_shorten(ledger: Manifest, segments: int) -> list[int]:
    """The next round of those that lie past the first `segments`, if there is room before."""
    used = ledger.used()
    if used.sum() > segments:
        return []
    beyond = np.flatnonzero(used[segments:])[::-1] + segments
    if ledger.tail.segment in beyond:  # first, or the rows would be moved into it
        beyond = np.array([ledger.tail.segment, *beyond[beyond != ledger.tail.segment]])
    return _one_round(ledger, beyond)


def worth_packing(ledger: Manifest) -> list[list[int]]:
    """Rounds that empty each segment with dead rows. The tail is in the first."""
    geometry, (tail, _, filled) = ledger.geometry, ledger.tail
    unusable = geometry.fresh_slot(1) + 1
    loose = _sealed(
        ledger, ledger.used() & (ledger.counts < geometry.slots * _NEARLY_FULL - unusable)
    )
    if tail != NOWHERE and (len(loose) or ledger.counts[tail] < max(filled - unusable, 1)):
        loose = np.array([tail, *loose])
    rounds = []
    while len(loose):
        rounds.append(_one_round(ledger, loose))
        loose = loose[len(rounds[-1]) :]
    return rounds


def _round_segments(ledger: Manifest) -> int:
    most = _MOST_ROUND_BYTES // ledger.geometry.segment_bytes
    return max(min(allowed_segments(ledger) // 16, most), 1)


def _one_round(ledger: Manifest, segments: NDArray[np.intp]) -> list[int]:
    rows = _round_segments(ledger) * ledger.geometry.slots
    return list(map(int, segments[np.cumsum(ledger.counts[segments]) <= rows]))


def _sealed(ledger: Manifest, chosen: NDArray[np.bool_]) -> NDArray[np.intp]:
    segments = np.flatnonzero(chosen)
    return np.setdiff1d(segments, [ledger.tail.segment], assume_unique=True)
