"""Litmus tests of the reference's rules for asynchronous operations, mbarriers and clusters."""

from dataclasses import replace

import pytest
from oracle.events import (
    Access,
    Arrive,
    Commit,
    CopiesArrive,
    Depart,
    Fence,
    GroupWait,
    Phase,
    PhaseArrive,
    PhaseWait,
    ProxyFence,
    Thread,
)
from oracle.reference import NO_PROXY_FENCE, NO_WAIT, RACE, STALE, judge

A, B, C = Thread(0, 0), Thread(0, 1), Thread(0, 2)
PEER, STRANGER = Thread(1, 0), Thread(2, 0)  # in A's cluster, and in another
FIRST, SECOND = Phase("mbarrier", 0), Phase("mbarrier", 1)


def load(thread, space="shared", **details):
    return replace(Access(thread, 0, "load", space, 0, 4, owner=0), **details)


def store(thread, space="shared", **details):
    return replace(load(thread, space, kind="store"), **details)


def barrier(*threads):
    name = object()
    return [half(thread, name) for half in (Arrive, Depart) for thread in threads]


def drain(thread, engine, **details):
    return Commit(thread, engine), GroupWait(thread, engine, **details)


def verdict_on(*trace):
    """An access's line is its position, unless it is part of a collective."""
    numbered = [
        replace(event, line=event.collective or at) if isinstance(event, Access) else event
        for at, event in enumerate(trace)
    ]
    return judge(numbered, cluster_size=2)


def faults(*trace):
    """The kinds of a trace's faults, none of which may be passed."""
    verdict = verdict_on(*trace)
    assert verdict.pairs == verdict.kinds.keys()
    return set().union(*verdict.kinds.values())


COPY = store(A, engine="cp.async")


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ((), {NO_WAIT}),
        (drain(A, "cp.async"), set()),
        ((GroupWait(A, "cp.async"),), {NO_WAIT}),
        (drain(A, "cp.async", newest=1), {NO_WAIT}),
        ((Commit(A, "cp.async"), *drain(A, "cp.async", newest=1)), set()),
        (drain(A, "bulk"), {NO_WAIT}),
        ((*barrier(A, B), *drain(B, "cp.async"), *barrier(A, B)), {NO_WAIT}),
    ],
)
def test_a_copy_completes_at_a_wait_that_covers_it_in_its_own_thread(between, expected):
    assert faults(COPY, *between, load(A)) == expected


def test_a_barrier_passes_on_a_completion_only_after_the_wait():
    assert not faults(COPY, *drain(A, "cp.async"), *barrier(A, B), load(B))
    assert faults(COPY, *barrier(A, B), *drain(A, "cp.async"), load(B)) == {NO_WAIT}
    assert faults(COPY, *drain(A, "cp.async"), load(B)) == {RACE}


def test_a_copy_follows_only_what_happens_before_its_issue():
    assert not faults(load(A), COPY)
    assert faults(load(B), COPY, *barrier(A, B), *drain(A, "cp.async")) == {RACE}
    assert faults(COPY, COPY) == {NO_WAIT}


def test_a_counted_arrival_of_copies_releases_only_those_before_it():
    handoff = CopiesArrive(A, FIRST, noinc=True), PhaseWait(B, FIRST)
    assert not faults(COPY, *handoff, load(B))
    assert faults(handoff[0], COPY, handoff[1], load(B)) == {RACE}
    assert faults(store(A, address=8), COPY, *handoff, load(B, address=8)) == {RACE}
    verdict = verdict_on(store(A), COPY, *handoff, load(B))
    assert (verdict.pairs, verdict.kinds) == (set(), {(0, 4): {RACE}}), "the copy replaced it"


@pytest.mark.parametrize(("order", "expected"), [("release", set()), ("relaxed", {(0, 4)})])
def test_an_uncounted_arrival_of_copies_must_happen_before_the_waiter(order, expected):
    arrivals = CopiesArrive(A, FIRST, noinc=False), PhaseArrive(A, FIRST, order)
    assert verdict_on(COPY, *arrivals, PhaseWait(B, FIRST), load(B)).kinds.keys() == expected


def test_a_wait_for_reads_frees_only_the_source_of_a_bulk_store():
    issue = load(A, engine="bulk"), store(A, "global", engine="bulk")
    assert not faults(*issue, *drain(A, "bulk", only_reads=True), store(A))
    assert faults(*issue, *drain(A, "bulk", only_reads=True), load(A, "global")) == {NO_WAIT}
    assert not faults(*issue, *drain(A, "bulk"), load(A, "global"))


def test_a_bulk_load_completes_with_its_own_phase():
    issue = store(A, engine="bulk", signals=SECOND)
    assert not faults(issue, PhaseWait(B, SECOND), load(B))
    assert faults(issue, PhaseWait(A, FIRST), *drain(A, "bulk"), load(A)) == {NO_WAIT}


def test_a_completion_that_only_a_relaxed_wait_sees_may_be_reported():
    relaxed = store(A, engine="bulk", signals=FIRST), PhaseWait(A, FIRST, "relaxed")
    verdict = verdict_on(*relaxed, load(A))
    assert (verdict.pairs, verdict.kinds) == (set(), {(0, 2): {NO_WAIT}})
    assert not verdict_on(*relaxed, Fence(A, "acquire", "cta"), load(A)).kinds


def test_a_read_beside_the_first_copy_of_an_mbarrier_may_lack_its_wait():
    assert faults(load(B), store(A, engine="bulk", signals=FIRST)) == {NO_WAIT, RACE}
    assert faults(load(B), store(A, engine="bulk", signals=SECOND)) == {RACE}


def test_a_wait_in_one_thread_completes_a_wgmma():
    product = [load(thread, engine="wgmma", collective=99) for thread in (A, B)]
    assert not faults(*product, *drain(B, "wgmma"), store(B))
    assert faults(*product, *barrier(A, B), *drain(B, "wgmma"), store(A)) == {NO_WAIT}


def test_a_race_with_only_some_lanes_of_a_collective_may_be_reported():
    tile = [store(thread, collective=99) for thread in (A, B)]
    assert not verdict_on(*tile).kinds
    assert faults(*tile, load(C)) == {RACE}
    verdict = verdict_on(*tile, load(A))
    assert (verdict.pairs, verdict.kinds) == (set(), {(2, 99): {RACE}})


def test_a_bulk_reduction_is_atomic():
    atomic = {"kind": "reduction", "order": "relaxed", "scope": "gpu"}
    reduction = store(A, "global", engine="bulk", **atomic)
    assert not faults(reduction, reduction, store(STRANGER, "global", **atomic))
    assert faults(reduction, load(STRANGER, "global")) == {RACE}


@pytest.mark.parametrize(
    ("between", "is_fenced"),
    [
        ((ProxyFence(A), *barrier(A, B)), True),
        ((*barrier(A, B), ProxyFence(B, "shared")), True),
        ((*barrier(A, C), ProxyFence(C), *barrier(B, C)), True),
        (barrier(A, B), False),
        ((ProxyFence(A, "global"), *barrier(A, B)), False),
        ((*barrier(A, B), ProxyFence(A)), False),
        ((ProxyFence(B), *barrier(A, B)), False),
    ],
)
def test_a_proxy_fence_must_lie_between_the_write_and_the_issue(between, is_fenced):
    found = faults(store(A), *between, load(B, engine="bulk"))
    assert found == (set() if is_fenced else {NO_PROXY_FENCE})


def test_a_copy_is_a_generic_write_once_it_is_complete():
    product = load(A, engine="wgmma")
    assert not faults(COPY, *drain(A, "cp.async"), ProxyFence(A), product)
    assert faults(COPY, ProxyFence(A), *drain(A, "cp.async"), product) == {NO_PROXY_FENCE}


def test_reads_and_the_async_proxy_need_no_proxy_fence():
    issue = store(A, engine="bulk", signals=FIRST)
    assert not faults(load(A), issue, PhaseWait(A, FIRST), load(A, engine="wgmma"), load(A))


def test_a_wait_acquires_the_arrivals_of_its_phase_alone():
    assert not faults(store(A), PhaseArrive(A, FIRST), PhaseWait(B, FIRST), load(B))
    assert faults(store(A), PhaseArrive(A, SECOND), PhaseWait(B, FIRST), load(B))
    assert faults(store(C), PhaseArrive(A, FIRST), PhaseWait(B, FIRST), load(B))


@pytest.mark.parametrize("before", ["release", "acquire"])
@pytest.mark.parametrize("after", ["release", "acquire"])
def test_a_relaxed_mbarrier_needs_the_right_fence_on_each_side(before, after):
    handoff = PhaseArrive(A, FIRST, "relaxed"), PhaseWait(B, FIRST, "relaxed")
    found = faults(store(A), Fence(A, before, "cta"), *handoff, Fence(B, after, "cta"), load(B))
    assert bool(found) == ((before, after) != ("release", "acquire"))


@pytest.mark.parametrize("space", ["shared", "global", "mbarrier"])
@pytest.mark.parametrize("only", ["shared", "mbarrier"])
def test_a_restricted_fence_orders_one_space(space, only):
    release = Fence(A, "release", "cluster", only), PhaseArrive(A, FIRST, "relaxed", "cluster")
    found = faults(store(A, space), *release, PhaseWait(B, FIRST), load(B, space))
    assert bool(found) == (space != only)


@pytest.mark.parametrize(
    ("scope", "reached"), [("cta", [B]), ("cluster", [B, PEER]), ("gpu", [B, PEER, STRANGER])]
)
def test_each_scope_reaches_its_own_threads(scope, reached):
    def hands_over(thread):
        flag = {"space": "global", "address": 8, "scope": scope}
        handoff = store(A, order="release", **flag), load(thread, order="acquire", source=1, **flag)
        return not faults(store(A, "global"), *handoff, load(thread, "global"))

    assert list(filter(hands_over, [B, PEER, STRANGER])) == reached


def test_a_peer_reaches_another_block_s_shared_memory():
    assert faults(store(A), load(PEER))
    assert not faults(store(A), load(PEER, owner=1))


@pytest.mark.parametrize("size", [2, 4, 8])
def test_atomics_of_different_sizes_do_not_synchronise(size):
    flag = {"address": 8, "scope": "cta"}
    handoff = store(A, order="release", **flag), load(B, order="acquire", source=1, **flag)
    verdict = verdict_on(store(A), handoff[0], replace(handoff[1], size=size), load(B))
    assert verdict.pairs == (set() if size == 4 else {(0, 3)})


def test_a_noncoherent_load_is_stale_after_a_write_and_clean_before_one():
    assert faults(store(A, "global"), load(A, "global", order="nc")) == {STALE}
    assert faults(store(B, "global"), load(A, "global", order="nc")) == {RACE}
    assert not faults(load(A, "global", order="nc"), *barrier(A, B), store(B, "global"))


def test_a_read_may_be_named_for_another_read_of_its_warp():
    far = Thread(0, 32)
    verdict = verdict_on(load(A), load(B), load(far), *barrier(A, C, far), store(C))
    assert (verdict.pairs, verdict.kinds.keys()) == ({(1, 9)}, {(0, 9), (1, 9)})
