"""Each program here gives exactly the finding that it is labelled with, and none once mended."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import slow_after

import warpstore as ws
from warpstore.checker.programs import build, run

CASES = sorted(Path(__file__).parent.glob("*.cu"))
# Its release exists but does not cover the access, so two kinds fit.
ALSO_RIGHT = {"read_after_signalling": "missing-release"}


@pytest.fixture(scope="module")
def binaries(request, tmp_path_factory):
    """Gives the selected tests' programs, built as many at once as there are cores.

    No build runs during a test, since a check waits for the child processes that start in it.
    """
    build.library()
    cores = len(os.sched_getaffinity(0))
    recipes, builds = {}, {}
    for item in request.session.items:
        if item.path == request.path:
            case, fixed, name = map(item.callspec.params.get, ("case", "fixed", "dev"))
            device = ws.device(name)
            key = case, fixed, device._runtime.backend.architecture
            flags = ["-O3", "-std=c++17", *["-DFIXED"] * fixed]
            recipes.setdefault(key, ([case], flags, tmp_path_factory.mktemp(case.stem), device))

    def binary(case, fixed, device):
        wanted = case, fixed, device._runtime.backend.architecture
        if wanted not in builds:
            keys = [wanted, *(key for key in recipes if key not in builds and key != wanted)]
            with ThreadPoolExecutor(cores) as pool:
                builds.update(
                    {key: pool.submit(build.build, *recipes[key]) for key in keys[:cores]}
                )
        return builds[wanted].result()

    return binary


@pytest.mark.parametrize("fixed", [False, True], ids=["racy", "fixed"])
@pytest.mark.parametrize("case", slow_after(2, CASES), ids=lambda case: case.stem)
def test_a_case(dev, binaries, case, fixed):
    binary = binaries(case, fixed, dev)
    with ws.check(raises=False, timeout=60) as report:
        status = run.run(binary, [], dev)
    assert (status, report.gaps) == (0, []), str(report)
    assert report.launches
    if fixed:
        assert not report.findings, str(report)
        return

    lines = case.read_text().splitlines()
    kind, space = re.match(r"// expect: (\S+) (\S+)", lines[0]).groups()
    marked = {(case, number) for number, line in enumerate(lines, 1) if line.endswith("// RACE")}
    assert len(report.findings) == 1, str(report)
    (found,) = report.findings
    assert found.kind in (kind, ALSO_RIGHT.get(case.stem)), str(report)
    assert (found.space, found.severity) == (space, "error"), str(report)
    assert {(Path(each.file), each.line) for each in found.accesses} == marked, str(report)
