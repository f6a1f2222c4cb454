"""Finds in the log the wait that completed each asynchronous access."""

from collections.abc import Iterator

import numpy as np

from warpstore.checker import layout
from warpstore.checker.layout import Queue
from warpstore.checker.verdicts.loops import Bools, Ints, lower_bound
from warpstore.checker.verdicts.trace import ONLY_READS, Entries, Pairs, Trace

_WARPGROUP = 128


def stand_ins(trace: Trace, accesses: Entries) -> Iterator[Entries]:
    """Yield the asynchronous accesses, and then what stands for each in other threads.

    A product belongs to its whole warpgroup, so each thread's commit of its group stands for it.
    Their clocks differ, and groups are matched by number. Site 0 marks an access with no stand-in.
    """
    yield accesses
    entries, records = trace.entries, trace.where(layout.GROUP)
    records = records[trace.detail[records] == layout.COMMIT]
    records = records[trace.site_queues[entries.site[records]] == Queue.PRODUCTS]
    commits = entries.take(records[np.argsort(entries.thread[records], kind="stable")])
    keys, wanted = (trace.time_key(each.thread, each.time) for each in (commits, accesses))
    own = lower_bound(keys, wanted, trace.packing.time_bits)
    is_product = (trace.site_queues[accesses.site] == Queue.PRODUCTS) & (own >= 0)
    group = own - np.searchsorted(commits.thread, accesses.thread)
    for step in range(1, _WARPGROUP * is_product.any()):
        threads = accesses.thread ^ step
        index = np.searchsorted(commits.thread, threads) + group
        other = commits.take(index.clip(0, len(keys) - 1))
        exists = is_product & (index < len(keys)) & (other.thread == threads)
        yield other._replace(site=other.site * exists)


def completing_waits(trace: Trace, accesses: Entries) -> Ints:
    """Return the record of the first wait in each access's thread that covers it, or -1."""
    found, queues = np.full(len(accesses.site), -1), trace.site_queues[accesses.site]
    groups = trace.where(layout.GROUP)
    groups = groups[np.argsort(trace.entries.thread[groups], kind="stable")]
    for queue in (Queue.COPIES, Queue.BULK, Queue.PRODUCTS):
        records = groups[trace.site_queues[trace.entries.site[groups]] == queue]
        for writes in (0, 1):
            if (chosen := (queues == queue) & (accesses.kind & 1 == writes)).any():
                usable = records[trace.traits[records] & ONLY_READS * writes == 0]
                found[chosen] = _first_waits(trace, usable, accesses.take(chosen))
    return found


def skip_waits(trace: Trace, pairs: Pairs) -> Bools:
    """Return which races lack a wait, although nothing orders them after the issue either.

    One such is a read of what the first copy to an mbarrier brings. The other is a write that
    refills the source of an asynchronous read, where a barrier covers the filling.
    """
    found, program = np.zeros(len(pairs.place), np.bool_), trace.plan.program
    for one, other in ((pairs.earlier, pairs.later), (pairs.later, pairs.earlier)):
        signals = trace.site_queues[one.site] == Queue.SIGNALLED
        found |= signals & (one.kind == 1) & (one.first_phase != 0) & (other.kind & 1 == 0)
        reads = trace.are_async(one) & (one.kind & 1 == 0) & ~trace.are_async(other)
        for read, write in set(
            zip(one.site[reads].tolist(), other.site[reads].tolist(), strict=True)
        ):
            found |= (one.site == read) & (other.site == write) & program.refills(write, read)
    return found


def _first_waits(trace: Trace, records: Ints, accesses: Entries) -> Ints:
    """Match accesses to waits. `records` are one queue's commits and waits, thread by thread."""
    entries, is_commit = trace.entries, trace.detail[records] == layout.COMMIT
    commits, waits = records[is_commit], records[~is_commit]
    keys = trace.time_key(entries.thread[commits], entries.time[commits])
    wanted = trace.time_key(accesses.thread, accesses.time)
    group = lower_bound(keys, wanted, trace.packing.time_bits)
    # Groups are numbered across threads, so a wait also seems to cover those of earlier threads.
    covered = np.maximum.accumulate(np.cumsum(is_commit)[~is_commit] - trace.detail[waits])
    first = np.append(waits, -1)[np.searchsorted(covered, group, side="right")]
    threads = np.append(entries.thread, -1)[first]
    return np.where((group >= 0) & (threads == accesses.thread), first, -1)
