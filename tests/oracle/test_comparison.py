"""What counts as agreement between a report and the reference."""

from oracle.comparison import disagreements
from oracle.reference import NO_WAIT, RACE, Verdict

FIRST, SECOND = ("global", None, 0), ("global", None, 1)


def agrees(verdict, *pairs, kind=RACE):
    return not list(disagreements(verdict, {(pair, kind) for pair in pairs}))


def verdict_with(races, **details):
    touched = {at: {line for pair in pairs for line in pair} for at, pairs in races.items()}
    kinds = {pair: {RACE} for pairs in races.values() for pair in pairs}
    return Verdict(races, touched, kinds, **details)


def test_any_one_pair_reports_a_byte_but_every_byte_needs_one():
    verdict = verdict_with({FIRST: {(1, 2), (1, 3)}, SECOND: {(3, 4)}})
    assert agrees(verdict, (1, 3), (3, 4))
    assert not agrees(verdict, (1, 2), (1, 3))
    assert not agrees(verdict, (1, 2), (2, 3), (3, 4))


def test_the_kind_must_be_right():
    assert not agrees(verdict_with({FIRST: {(1, 2)}}), (1, 2), kind=NO_WAIT)


def test_only_an_asynchronous_line_with_another_finding_may_hide_a_race_with_itself():
    races = {FIRST: {(1, 1)}, SECOND: {(1, 2)}}
    assert agrees(verdict_with(races, asynchronous={1}), (1, 2))
    assert not agrees(verdict_with(races), (1, 2))
    assert not agrees(verdict_with({FIRST: {(1, 1)}}, asynchronous={1}))
