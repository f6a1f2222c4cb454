"""The slowdown of launches under the checker, and under NVIDIA's racecheck and memcheck."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from warpstore.bench import checker_real_workloads, checker_workloads, sanitizer
from warpstore.bench.timing import Cost, Peer, median_seconds, require
from warpstore.checker.options import Options
from warpstore.checker.session import Check
from warpstore.runtime.device import Device

_UNIT = "x slower"
# Each group's workloads, and the bar of their geometric mean.
_GROUPS = {
    "textbook": (checker_workloads.TEXTBOOK, 3),
    "real": (checker_real_workloads.WORKLOADS, 15),
}


class Times(NamedTuple):
    work: str
    unchecked: float
    checked: float

    @property
    def slowdown(self) -> float:
        return self.checked / self.unchecked


def conditions(device: Device) -> str:
    tools = " and ".join(sanitizer.TOOLS)
    if sanitizer.find_program(device):
        peers = f"racecheck sees only shared memory; {tools} stop after {sanitizer.LIMIT:g} s"
    elif device.name == "cpu":
        peers = f"{tools} are not measured, since they need a GPU"
    else:
        peers = f"{tools} are not measured, since compute-sanitizer is not installed"
    absent = checker_real_workloads.left_out(device)
    notes = "".join(f"; {name} is left out, since {why}" for name, why in absent.items())
    return f"{device}; the time checked, with analysis, over the time unchecked; {peers}{notes}"


def time_workload(device: Device, name: str) -> Times:
    """Return the median seconds of one of `checker_workloads.WORKLOADS`, unchecked and checked."""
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
    absent = checker_real_workloads.left_out(device)
    names = [name for name in checker_workloads.WORKLOADS if name not in absent]
    ours = {name: time_workload(device, name) for name in names}
    program = sanitizer.find_program(device)
    theirs = sanitizer.time_workloads(program, device, names) if program else {}
    tools = sanitizer.TOOLS if program else ()
    for group, (workloads, bar) in _GROUPS.items():
        rows = {
            ours[name]: [_peer(tool, theirs[name, tool], ours[name]) for tool in tools]
            for name in workloads
            if name in ours
        }
        for times, peers in rows.items():
            yield Cost(times.work, _UNIT, times.slowdown).beside(peers)
        mean = statistics.geometric_mean(times.slowdown for times in rows)
        work = f"geometric mean, {group} kernels"
        cost = Cost(work, _UNIT, mean, None if device.name == "cpu" else bar)
        yield cost.beside(list(map(_mean, tools, zip(*rows.values(), strict=True))))


def _peer(tool: str, theirs: sanitizer.Timing, ours: Times) -> Peer:
    if theirs.seconds is None:
        return Peer(f"{tool} failed: {theirs.failure}")
    return Peer(tool, theirs.seconds / ours.unchecked, theirs.stopped)


def _mean(tool: str, peers: Sequence[Peer]) -> Peer:
    values = [each.value for each in peers if each.value is not None]
    if len(values) < len(peers):
        return Peer(f"{tool} failed")
    return Peer(tool, statistics.geometric_mean(values), any(each.stopped for each in peers))
