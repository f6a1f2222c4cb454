"""Taking back the room of dead rows. Each round is a batch of its own, so a crash is harmless."""

import collections
from collections.abc import Sequence

from warpstore.store import space
from warpstore.store.batch import Batch
from warpstore.store.table import Table
from warpstore.store.work import Work

_BATCHES_REMEMBERED = 16


class Cleaner:
    def __init__(self) -> None:
        self._recent = collections.deque[int](maxlen=_BATCHES_REMEMBERED)

    def after(self, work: Work, batch: Batch) -> None:
        """The files keep room for one more batch, or each would have to be moved off their end."""
        table, ledger = batch.table, batch.table.ledger
        self._recent.append(batch.segments_taken)
        room = min(max(self._recent), table.size // table.geometry.slots + 1)
        limit = space.allowed_segments(ledger) + max(room - 1, 0)
        while table.can_write:
            table.trim(limit)
            if not (segments := space.to_reuse(ledger) or space.to_shorten(ledger, limit)):
                break
            _empty_out(work, table, segments)


def compact(work: Work, table: Table) -> bool:
    """False if the table must be opened again before it can go on."""
    ledger = table.ledger
    table.trim()
    rounds = collections.deque(space.worth_packing(ledger))
    while segments := rounds.popleft() if rounds else _past_a_gap(table):
        _empty_out(work, table, segments)
        if not table.can_write:
            return False
        table.trim()
    Batch(table).commit(work, snapshot=True)
    if table.can_write:
        table.can_write = False
        table.folder.log.shrink()
        table.can_write = True
    return table.can_write


def _past_a_gap(table: Table) -> list[int]:
    return space.to_shorten(table.ledger, int(table.ledger.used().sum()))


def _empty_out(work: Work, table: Table, segments: Sequence[int]) -> None:
    batch = Batch(table)
    try:
        batch.empty_out(work, segments)
        batch.commit(work)
    except BaseException:
        batch.abandon()
        raise
