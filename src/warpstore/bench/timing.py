"""Figures, and how they are timed."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from warpstore.errors import Error

TRIALS = 5

Way = TypeVar("Way")  # for the host to do the work alone


@dataclass(frozen=True)
class Figure:
    work: str
    unit: str  # of a rate, so that more is better
    value: float
    peer: str
    peer_value: float
    bar: float | None = None  # the least ratio that counts as met
    ceiling: float | None = None
    least: float | None = None  # a bar on the value itself

    @property
    def ratio(self) -> float:
        return self.value / self.peer_value


@dataclass(frozen=True)
class Cost:
    """A figure of which less is better."""

    work: str
    unit: str
    value: float
    bar: float | None = None  # the most that counts as met
    peer: str | None = None
    peer_value: float | None = None  # None if the peer failed
    peer_stopped: bool = False  # at a time limit, so that its true value is higher


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def require(correct: object, what: str) -> None:
    if not correct:
        raise Error(f"the benchmark got a wrong result: {what}")


def median_seconds(trial: Callable[[], float]) -> float:
    """`trial` prepares, times and checks one run. The first, which compiles, is not counted."""
    return statistics.median([trial() for _ in range(1 + TRIALS)][1:])


def timed(run: Callable[[], object], synchronize: Callable[[], object], repeats: int = 1) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    synchronize()
    return (time.perf_counter() - start) / repeats


def seconds_of(work: Callable[[], object]) -> float:
    return timed(work, lambda: None)


def shortlist(trial: Callable[[Way], float], ways: Sequence[Way]) -> list[Way]:
    """The two fastest, since one trial of each may be unlucky."""
    tried = {}
    for way in ways:
        with contextlib.suppress(OSError):  # such as no io_uring, or no O_DIRECT
            tried[way] = trial(way)
    require(tried, "the host could not use the file in any of its ways")
    return sorted(tried, key=lambda way: tried[way])[:2]


def in_turns(
    turns: int, theirs: Callable[[Way], float], ways: Sequence[Way], *ours: Callable[[], float]
) -> tuple[Way, float, list[float]]:
    """The best way, its median seconds, and ours. A disk's speed drifts, so all take turns."""
    trials: list[Callable[[], float]] = [*(functools.partial(theirs, way) for way in ways), *ours]
    seconds: list[list[float]] = [[] for _ in trials]
    for turn in range(turns):
        # Back and forth, so that none always follows the same other.
        for which in range(len(trials))[:: -1 if turn % 2 else 1]:
            seconds[which].append(trials[which]())
    medians = [statistics.median(each) for each in seconds]
    best = min(medians[: len(ways)])
    return ways[medians.index(best)], best, medians[len(ways) :]
