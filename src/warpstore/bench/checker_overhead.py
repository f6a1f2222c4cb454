"""The slowdown of launches under the checker, and under NVIDIA's racecheck."""

import dataclasses
import statistics
from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

from warpstore.bench import checker_workloads, racecheck
from warpstore.bench.timing import Cost, median_seconds, require
from warpstore.checker.options import Options
from warpstore.checker.session import Check
from warpstore.runtime.device import Device

_UNIT = "x slower"
_PEER = "racecheck"
_BAR = 5


class Times(NamedTuple):
    work: str
    unchecked: float
    checked: float

    @property
    def slowdown(self) -> float:
        return self.checked / self.unchecked


def conditions(device: Device) -> str:
    if racecheck.find_tool(device):
        peer = f"racecheck sees only shared memory, and is stopped after {racecheck.LIMIT:g} s"
    elif device.name == "cpu":
        peer = "racecheck is not measured, since it needs a GPU"
    else:
        peer = "racecheck is not measured, since compute-sanitizer is not installed"
    return f"{device}; the time checked, with analysis, over the time unchecked; {peer}"


def time_workload(device: Device, name: str) -> Times:
    """Return a workload's median seconds, unchecked and checked."""
    work, launches, trial = checker_workloads.WORKLOADS[name](
        device, checker_workloads.sizes_for(device)
    )

    def checked() -> float:
        check = Check(Options(raises=False))
        seconds, report = trial(check), check.report
        is_clean = report.complete and not report.findings and report.launches == launches
        require(
            is_clean, f"{work} should check clean and complete in {launches} launches: {report}"
        )
        return seconds

    return Times(work, median_seconds(lambda: trial(nullcontext())), median_seconds(checked))


def measure(device: Device) -> Iterator[Cost]:
    ours = {name: time_workload(device, name) for name in checker_workloads.WORKLOADS}
    tool = racecheck.find_tool(device)
    theirs = racecheck.time_workloads(tool, device, list(ours)) if tool else {}
    costs = [_cost(times, theirs.get(name)) for name, times in ours.items()]
    yield from costs
    yield _mean(costs, None if device.name == "cpu" else _BAR)


def _cost(ours: Times, theirs: racecheck.Timing | None) -> Cost:
    cost = Cost(ours.work, _UNIT, ours.slowdown)
    if theirs is None:
        return cost
    if theirs.seconds is None:
        return dataclasses.replace(cost, peer=f"{_PEER} failed: {theirs.failure}")
    slowdown = theirs.seconds / ours.unchecked
    return dataclasses.replace(cost, peer=_PEER, peer_value=slowdown, peer_stopped=theirs.stopped)


def _mean(costs: list[Cost], bar: float | None) -> Cost:
    mean = Cost("geometric mean", _UNIT, statistics.geometric_mean(c.value for c in costs), bar)
    theirs = [each.peer_value for each in costs if each.peer_value is not None]
    if len(theirs) < len(costs):
        return mean
    value, stopped = statistics.geometric_mean(theirs), any(each.peer_stopped for each in costs)
    return dataclasses.replace(mean, peer=_PEER, peer_value=value, peer_stopped=stopped)
