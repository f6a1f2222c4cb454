"""Finding the failed reads that no kernel can notice, such as those of a truncated pinned file.

Such a read stops no write. So the host stops the callers when it finds one, and marks all that
their launches may have written. Until then io/truncation.py keeps kernels from committing.

Invariants
- A launch is visible here, as starting, in flight or in a graph, before it is counted.
- The counts are read first, then what may still run, and then the files. So a launch that is
  counted as verified had ended before its files were checked.
- Threads are stopped before their launches are listed, so a launch that the list misses writes
  nothing. A graph cannot be stopped so, but all that it writes is marked.
- The marks are made before the verified count is stored.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from warpstore.runtime.container import STARTED, VERIFIED, Lease, Verifiable

if TYPE_CHECKING:
    from warpstore.runtime.caller import Caller
    from warpstore.runtime.capture import Capture
    from warpstore.runtime.in_flight import Work
    from warpstore.runtime.runtime import Runtime

_NEVER_EQUAL = -1


def verify(runtime: Runtime, finished: Sequence[Work]) -> None:
    """Queue the errors of finished launches and of graphs' replays. The caller is reaping.

    Unfinished launches and open views are checked too, since the others may have used their reads.
    If Ctrl-C cuts it short, it is called again.
    """
    captures = runtime.captures
    ended = {lease.verifiable for work in finished for lease in work.leases if lease.verifiable}
    replayed = _sources(list(captures.by_id.values()))
    started = [(each, each.launch_counts[STARTED]) for each in ended | replayed]
    running = {
        e.verifiable for _, leases in runtime.in_flight.leases() for e in leases if e.verifiable
    }
    alive = _sources(captures.using(lambda lease: bool(lease.verifiable)))
    for source in ended | running | {each for each in replayed if each.replays_need_verifying}:
        if error := source.verify_reads():
            _report(runtime, error, source, finished)
            if source in replayed and source.replays_need_verifying:
                source.repair_for_replays()
        elif source in ended and (error := source.verify_freshness()):
            owed = {
                it.caller for it in finished for lease in it.leases if lease.verifiable is source
            }
            runtime.errors.add(error, source.record, owed)
    for source, count in started:
        is_busy = source in running or (source in alive and source.replays_need_verifying)
        source.launch_counts[VERIFIED] = _NEVER_EQUAL if is_busy else count


def _sources(graphs: Iterable[Capture]) -> set[Verifiable]:
    return {each.lease.verifiable for it in graphs for each in it.bindings if each.lease.verifiable}


def _report(
    runtime: Runtime, error: Exception, source: Verifiable, finished: Sequence[Work]
) -> None:
    """Stop the source's callers, and mark all that they and their graphs write."""

    def launches() -> Iterator[tuple[Caller, Sequence[Lease]]]:
        yield from ((work.caller, work.leases) for work in finished)
        yield from runtime.in_flight.leases()
        for graph in list(runtime.captures.by_id.values()):
            yield graph.caller, [each.lease for each in graph.bindings]

    record = source.record
    readers = {it for it, leases in launches() if any(record in each.records for each in leases)}
    stopped = runtime.errors.add_failed_read(error, record, readers)
    notes = set()
    for caller, leases in launches():
        if caller in stopped or caller.parent in stopped:
            caller.failures += 1  # which discards what a graph has staged for a store
            notes |= {each.note_lost_writes for each in leases}
    for note in filter(None, notes):
        note()
