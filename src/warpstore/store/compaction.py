"""Taking back the room of dead rows. Each round is a batch of its own, so a crash is harmless."""

import collections
import itertools
from collections.abc import Sequence

from warpstore.runtime.queue import Queue
from warpstore.store import compaction_policy
from warpstore.store.version import Version
from warpstore.store.write_batch import WriteBatch

_BATCHES_REMEMBERED = 16


class Compactor:
    def __init__(self) -> None:
        self._recent = collections.deque[int](maxlen=_BATCHES_REMEMBERED)

    def after(self, queue: Queue, batch: WriteBatch) -> None:
        """The files keep room for one more batch, or each would have to be moved off their end."""
        table, ledger = batch.table, batch.table.ledger
        if not table.has_begun:
            return
        self._recent.append(batch.segments_taken)
        room = min(max(self._recent), table.size // table.geometry.slots + 1)
        limit = compaction_policy.allowed_segments(ledger) + max(room - 1, 0)
        geometry, rounds = table.geometry, compaction_policy.most_rounds(ledger)
        while table.can_write:
            table.trim(geometry.rows_size(limit * geometry.slots), limit * geometry.block_bytes)
            segments = compaction_policy.to_reuse(ledger) or compaction_policy.to_shorten(
                ledger, limit
            )
            if not segments or (rounds := rounds - 1) < 0:
                break
            _empty_out(queue, table, segments)
        if table.can_write and table.folder.log.file_bytes > compaction_policy.allowed_log_bytes(
            ledger
        ):
            _shrink_log(queue, table)


def compact(queue: Queue, table: Version) -> bool:
    """False if the table must be opened again before it can go on."""
    table.begin_writing()
    table.trim()
    packing = compaction_policy.worth_packing(table.ledger)
    gaps = itertools.islice(
        iter(lambda: _past_a_gap(table), []), compaction_policy.most_rounds(table.ledger)
    )
    for segments in itertools.chain(packing, gaps):
        _empty_out(queue, table, segments)
        if not table.can_write:
            return False
        table.trim()
    _shrink_log(queue, table)
    return table.can_write


def _shrink_log(queue: Queue, table: Version) -> None:
    WriteBatch(table).commit(queue, snapshot=True)
    if table.can_write:
        table.folder.log.shrink()


def _past_a_gap(table: Version) -> list[int]:
    return compaction_policy.to_shorten(table.ledger, int(table.ledger.used().sum()))


def _empty_out(queue: Queue, table: Version, segments: Sequence[int]) -> None:
    batch = WriteBatch(table)
    try:
        batch.empty_out(queue, segments)
        batch.commit(queue)
    except BaseException:
        batch.abandon()
        raise
