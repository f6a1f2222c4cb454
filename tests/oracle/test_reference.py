"""Litmus tests of the reference. An access's line is its position in the trace."""

from dataclasses import replace

import pytest
from oracle.events import Access, Arrive, Depart, Fence, Thread
from oracle.reference import judge

A, A2, B, B2, C = Thread(0, 0), Thread(0, 1), Thread(1, 0), Thread(1, 1), Thread(2, 0)
DATA, FLAG, OTHER = 0, 16, 32


def data(thread, kind, address=DATA, size=4, space="global"):
    return Access(thread, 0, kind, space, address, size)


def flag(thread, kind, order="relaxed", scope="gpu", source=None, address=FLAG):
    return Access(thread, 0, kind, "global", address, 4, order, scope, source)


def barrier(*threads):
    name = object()
    return [half(thread, name) for half in (Arrive, Depart) for thread in threads]


def races(*trace):
    numbered = [replace(e, line=at) if isinstance(e, Access) else e for at, e in enumerate(trace)]
    return judge(numbered).races


def pairs(*trace):
    return set().union(*races(*trace).values())


def hands_over(*between):
    """Whether the events, which start at position 1, order a write by A before a read by B."""
    return (0, len(between) + 1) not in pairs(data(A, "store"), *between, data(B, "load"))


def test_only_the_bytes_that_overlap_race():
    found = races(data(A, "store", 0, 4), data(B, "load", 2, 2), data(C, "store", 4, 1))
    assert found == {("global", None, 2): {(0, 1)}, ("global", None, 3): {(0, 1)}}


def test_a_narrow_read_touches_as_much_as_the_smallest_write():
    touched = judge([data(A, "store", 0, 4), replace(data(B, "load", 2, 1), line=1)]).touched
    assert touched == {("global", None, byte): {0, 1} for byte in range(4)}


def test_each_block_has_its_own_shared_memory():
    found = races(*(data(thread, "store", size=1, space="shared") for thread in (A, B, B2)))
    assert found == {("shared", 1, 0): {(1, 2)}}


def test_a_barrier_orders_only_its_threads_and_an_arrival_only_one_way():
    assert not pairs(data(A, "store"), *barrier(A, A2), data(A2, "load"))
    assert pairs(data(A, "store"), *barrier(A2), data(A2, "load"))
    meeting = Arrive(A, "x"), Arrive(A2, "x"), Depart(A2, "x")
    assert not pairs(data(A, "store"), *meeting, data(A2, "load"))
    assert pairs(data(A2, "store"), *meeting, data(A, "load"))


def test_strong_accesses_are_errors_only_out_of_scope_and_not_volatile():
    assert not pairs(flag(A, "rmw", scope="cta"), flag(A2, "rmw", scope="cta"))
    assert pairs(flag(A, "rmw", scope="cta"), flag(B, "rmw"))
    assert not pairs(flag(A, "rmw", scope="cta"), flag(B, "load", "volatile", "sys"))
    assert pairs(data(A, "store", FLAG), flag(B, "load", "volatile", "sys"))


@pytest.mark.parametrize("release", ["relaxed", "release"])
@pytest.mark.parametrize("acquire", ["relaxed", "acquire"])
def test_a_handoff_needs_both_qualifiers(release, acquire):
    ordered = hands_over(flag(A, "store", release), flag(B, "load", acquire, source=1))
    assert ordered == ("relaxed" not in (release, acquire))


@pytest.mark.parametrize("first", ["cta", "gpu"])
@pytest.mark.parametrize("last", ["cta", "sys"])
def test_fences_need_scope_and_a_flag(first, last):
    release, acquire = Fence(A, "acq_rel", first), Fence(B, "sc", last)
    ordered = hands_over(release, flag(A, "store"), flag(B, "load", source=2), acquire)
    assert ordered == ("cta" not in (first, last))
    assert not hands_over(release, acquire)


@pytest.mark.parametrize("word", [FLAG, OTHER])
def test_a_pattern_of_two_accesses_stays_on_one_word(word):
    release = flag(A, "store", "release", address=word)
    assert hands_over(release, flag(A, "store"), flag(B, "load", "acquire", source=2)) == (
        word == FLAG
    )
    acquire = flag(B, "load", "acquire", address=word)
    assert hands_over(flag(A, "store", "release"), flag(B, "load", source=1), acquire) == (
        word == FLAG
    )


@pytest.mark.parametrize(
    ("kind", "scope", "ordered"),
    [
        ("rmw", "gpu", True),
        ("reduction", "gpu", True),
        ("rmw", "cta", False),
        ("store", "gpu", False),
    ],
)
def test_a_chain_goes_through_atomics_in_scope(kind, scope, ordered):
    chain = flag(A, "store", "release"), flag(C, kind, scope=scope, source=1)
    assert hands_over(*chain, flag(B, "load", "acquire", source=2)) == ordered


def test_a_reduction_acquires_nothing():
    release = flag(A, "store", "release")
    assert not hands_over(release, flag(B, "reduction", source=1), Fence(B, "acq_rel", "gpu"))


def test_a_failed_compare_and_swap_conflicts_and_acquires_but_releases_nothing():
    assert pairs(flag(A, "failed-cas"), data(B, "load", FLAG))
    assert hands_over(flag(A, "store", "release"), flag(B, "failed-cas", "acquire", source=1))
    failure = flag(A, "failed-cas", "release", source=1)
    assert not hands_over(flag(C, "store"), failure, flag(B, "load", "acquire", source=1))


def test_an_observed_write_precedes_what_follows_the_read():
    observation = flag(A, "store"), flag(B, "load", source=0)
    assert not pairs(*observation, *barrier(B, B2), data(B2, "store", FLAG))
    assert pairs(flag(A, "store"), flag(B, "load"), data(B, "store", FLAG)) == {(0, 2)}


@pytest.mark.parametrize("first", ["sc", "acq_rel"])
@pytest.mark.parametrize("last", ["sc", "acq_rel"])
def test_only_sc_fences_meet_through_a_flag_that_others_pass(first, last):
    sending = Fence(A, first, "gpu"), *barrier(A, A2), flag(A2, "store")
    receiving = flag(B2, "load", source=len(sending)), *barrier(B, B2), Fence(B, last, "gpu")
    assert hands_over(*sending, *receiving) == (first == last == "sc")
