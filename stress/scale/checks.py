"""The race checker on large grids."""

import contextlib
from collections.abc import Iterator

import numpy as np

import warpstore as ws
from stress.assertions import require
from stress.scale import keys
from stress.scale.steps import Plan, Row, Step
from warpstore.bench import checker_workloads
from warpstore.bench.rows import BLOCK_THREADS
from warpstore.checker.report import Report

ABOUT = "One checked launch each, with its analysis. Every report must be complete."


def measure(plan: Plan) -> Iterator[Row]:
    device, threads = plan.device, plan.usual.keys * plan.times
    sizes, work = (
        checker_workloads.TINY._replace(threads=threads, repeats=1),
        f"{threads:,} threads",
    )
    for name in ("saxpy", "reduction", "histogram"):
        step, reports = Step(device, name, work, threads), list[Report]()
        checker_workloads.WORKLOADS[name](device, sizes).trial(_checked(step, reports))
        (report,) = reports
        require(report.complete and report.launches == 1 and not report.findings, str(report))
        yield step.row()

    out = device.zeros(threads - 1, np.uint32)
    step = Step(device, "a race of the first and last", work, threads)
    with step, ws.check(raises=False) as report:
        keys.launch(device, "wrap_around", threads, out)
    blocks = [sorted(access.block[0] for access in each.accesses) for each in report.findings]
    require(report.complete and blocks == [[0, (threads - 1) // BLOCK_THREADS]], str(report))
    require(out.numpy().all(), "the result of the racing kernel")
    yield step.row()


@contextlib.contextmanager
def _checked(step: Step, reports: list[Report]) -> Iterator[None]:
    with step, ws.check(raises=False) as report:
        yield
    reports.append(report)
