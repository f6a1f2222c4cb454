"""The results of benchmarks, and the helpers that time them."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from warpstore.errors import Error

TRIALS = 5

Method = TypeVar("Method")  # one way for the host to do the work without warpstore


@dataclass(frozen=True)
class Figure:
    """A rate, of which more is better. `bar` and `least` are its targets."""

    work: str
    unit: str
    value: float
    peer: str
    peer_value: float
    bar: float | None = None  # the minimum ratio to the peer
    ceiling: float | None = None
    least: float | None = None  # the minimum value

    @property
    def ratio(self) -> float:
        return self.value / self.peer_value


class Peer(NamedTuple):
    """A baseline of a Cost."""

    name: str
    value: float | None = None
    stopped: bool = False


@dataclass(frozen=True)
class Cost:
    """A measurement of which less is better. `bar` is its target."""

    work: str
    unit: str
    value: float
    bar: float | None = None  # the maximum value
    peer: str | None = None
    peer_value: float | None = None  # None if the peer failed
    peer_stopped: bool = False  # at a time limit, so that its true value is higher
    more_peers: tuple[Peer, ...] = ()

    @property
    def peers(self) -> list[Peer]:
        first = [] if self.peer is None else [Peer(self.peer, self.peer_value, self.peer_stopped)]
        return [*first, *self.more_peers]

    def beside(self, peers: Sequence[Peer]) -> "Cost":
        """Return this cost with these peers, or unchanged if there are none."""
        if not peers:
            return self
        (name, value, stopped), more = peers[0], tuple(peers[1:])
        return replace(self, peer=name, peer_value=value, peer_stopped=stopped, more_peers=more)


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def require(correct: object, what: str) -> None:
    if not correct:
        raise Error(f"the benchmark got a wrong result: {what}")


def median_seconds(trial: Callable[[], float]) -> float:
    """Return the median of TRIALS timed runs, after one that warms up and compiles."""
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


def shortlist(trial: Callable[[Method], float], methods: Sequence[Method]) -> list[Method]:
    """Return the two fastest methods, since a single trial of each may be unlucky."""
    seconds = {}
    for method in methods:
        with contextlib.suppress(OSError):  # such as no io_uring, or no O_DIRECT
            seconds[method] = trial(method)
    require(seconds, "every method of host I/O failed on the file")
    return sorted(seconds, key=lambda method: seconds[method])[:2]


def interleaved(
    rounds: int,
    theirs: Callable[[Method], float],
    methods: Sequence[Method],
    *ours: Callable[[], float],
) -> tuple[Method, float, list[float]]:
    """Interleave the trials of the host's methods with ours, since a disk's speed drifts.

    Return the host's best method, its median seconds, and the median seconds of each of `ours`.
    """
    trials: list[Callable[[], float]] = [
        *(functools.partial(theirs, method) for method in methods),
        *ours,
    ]
    seconds: list[list[float]] = [[] for _ in trials]
    for round_ in range(rounds):
        # Reverse every other round, so that no trial always follows the same one.
        for which in range(len(trials))[:: -1 if round_ % 2 else 1]:
            seconds[which].append(trials[which]())
    medians = [statistics.median(each) for each in seconds]
    best = min(medians[: len(methods)])
    return methods[medians.index(best)], best, medians[len(methods) :]
