"""Each program in corpus/ gives the kind and the lines of its label, and nothing once mended."""

import re
from pathlib import Path

import pytest
from support import slow_after

import warpstore as ws
from warpstore.checker.programs.run import run

CORPUS = Path(__file__).with_name("corpus")
CLEAN = sorted(each.stem for each in CORPUS.glob("clean_*.cu"))
BUGS = sorted({each.stem for each in CORPUS.glob("*.cu")}.difference(CLEAN))
FIRST = "tma_transpose_warps_skip_wait"


def check(device, built, case, *flags):
    binary = built(device, f"corpus/{case}.cu", "-O3", "-std=c++17", "-arch=sm_90a", *flags)
    with ws.check(raises=False, timeout=200) as report:
        status = run(binary, [], device)
    assert (status, report.gaps) == (0, []), str(report)
    assert report.launches
    return report


@pytest.mark.parametrize("case", slow_after(1, sorted(BUGS, key=FIRST.__ne__)))
def test_a_bug_is_found(hopper, built, case):
    report = check(hopper, built, case)
    lines = (CORPUS / f"{case}.cu").read_text().splitlines()
    label = re.match(r"// expect: (\S+) (\S+)", lines[0]).groups()
    marked = {number for number, line in enumerate(lines, 1) if line.endswith("// RACE")}
    assert {(each.kind, each.space) for each in report.findings} == {label}, str(report)
    found = {access.line for each in report.findings for access in each.accesses}
    assert found == marked, str(report)


@pytest.mark.parametrize("case", slow_after(1, sorted(BUGS + CLEAN, key=FIRST.__ne__)))
def test_a_mended_program_is_clean(hopper, built, case):
    report = check(hopper, built, case, "-DFIXED")
    assert not report.findings, str(report)
