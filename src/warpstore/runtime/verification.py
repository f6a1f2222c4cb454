"""Finding the failed reads that no kernel can notice, such as those of a truncated pinned file.

Such a read stops no write. So the host stops the callers when it finds one, and marks all that
their launches may have written. Until then io/truncation.py keeps kernels from committing.

Invariants
- A launch is visible here, as starting, in flight or in a graph, before it is counted.
- The counts are read first, then what may still run, and then the files. So a launch that is
  counted as verified had ended before its files were checked.
- Callers are stopped before their launches are listed. One that the list misses writes nothing.
- The marks are made before the verified count is stored.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from warpstore.runtime.container import STARTED, VERIFIED, Lease, Verifiable

if TYPE_CHECKING:
    from warpstore.runtime.caller import Caller
    from warpstore.runtime.capture import Capture
    from warpstore.runtime.in_flight import Work
    from warpstore.runtime.runtime import Runtime

_NEVER_EQUAL = -1


def verify(runtime: Runtime, finished: Sequence[Work], destroyed: Sequence[Capture]) -> None:
    """Queue the errors of finished launches and of graphs' replays. The caller is reaping.

    Unfinished launches and open views are checked too, since the others may have used their reads.
    """
    graphs = [*destroyed, *runtime.captures.by_id.values()]
    ended = {lease.source for work in finished for lease in work.leases if lease.source}
    replayed = _sources(graphs) if graphs else set()
    started = [(each, each.launch_counts[STARTED]) for each in ended | replayed]
    running = {e.source for _, leases in runtime.in_flight.leases() for e in leases if e.source}
    alive = _sources(runtime.captures.using(lambda lease: bool(lease.source))) if started else ()
    for source in ended | running:
        if error := source.verify_reads():
            _report(runtime, error, source, finished, ())
        elif source in ended and (error := source.verify_freshness()):
            owed = {it.caller for it in finished for lease in it.leases if lease.source is source}
            runtime.errors.add(error, source.record, owed)
    for source in replayed:
        if error := source.verify_replays():
            _report(runtime, error, source, finished, graphs)
    for source, count in started:
        is_busy = source in running or (source in alive and source.may_mislead_replays)
        source.launch_counts[VERIFIED] = _NEVER_EQUAL if is_busy else count


def _sources(graphs: Iterable[Capture]) -> set[Verifiable]:
    return {each.lease.source for it in graphs for each in it.bindings if each.lease.source}


def _report(
    runtime: Runtime,
    error: Exception,
    source: Verifiable,
    finished: Sequence[Work],
    graphs: Sequence[Capture],
) -> None:
    """Give an error to the source's callers, and mark what their launches write."""

    def launches() -> list[tuple[Caller, Sequence[Lease]]]:
        of_graphs = [(it.caller, [each.lease for each in it.bindings]) for it in graphs]
        return [
            *((it.caller, it.leases) for it in finished),
            *runtime.in_flight.leases(),
            *of_graphs,
        ]

    callers = {
        each
        for caller, leases in launches()
        if any(source.record in lease.records for lease in leases)
        for each in (caller, caller.parent or caller)
    }
    runtime.errors.add(error, source.record, callers, stops=True)
    spoiled = (lease for caller, leases in launches() if caller in callers for lease in leases)
    for note in {lease.note_lost_writes for lease in spoiled}:
        if note:
            note()
