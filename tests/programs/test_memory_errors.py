"""Out-of-bounds accesses and uninitialised reads in whole programs."""

import pytest

import warpstore as ws
from warpstore.checker.programs.run import run

pytestmark = pytest.mark.slow


def checked(binary, dev, *words, complete=True):
    with ws.check(raises=False, timeout=60) as report:
        status = run(binary, words, dev)
    assert (status, report.complete) == (0, complete), str(report)
    return report.findings


@pytest.mark.parametrize("target", ["allocation", "variable", "constant", "managed"])
def test_a_pointer_from_memory_may_lead_to_any_valid_memory(dev, built, target):
    assert not checked(built(dev, "memory_errors.cu"), dev, target)


def test_a_pointer_from_memory_may_lead_to_the_heap(dev, built):
    assert not checked(built(dev, "memory_errors.cu", "-DHEAP"), dev, "allocation")


@pytest.mark.parametrize("target", ["short", "freed", "null"])
def test_a_pointer_from_memory_that_leads_to_none(dev, built, target):
    (found,) = checked(built(dev, "memory_errors.cu"), dev, target)
    assert (found.kind, found.severity, found.space) == ("out-of-bounds", "error", "global")
    assert found.accesses[0].source.endswith("THE ACCESS")
    if target == "short":
        assert (found.buffer, found.offset) == ("allocation 3 (cudaMalloc, 12 B)", 12)


@pytest.mark.parametrize(
    ("small", "spaces"), [("nothing", []), ("tensor", ["global"]), ("tile", ["shared"])]
)
def test_a_tensor_copy(hopper, built, small, spaces):
    """A map may describe more than its allocation, if no box goes there."""
    binary = built(hopper, "box_overruns.cu", "-arch=sm_90a", "-lcuda")
    # The race hooks still follow a skipped copy, and have no shadow past the end of shared memory.
    findings = checked(binary, hopper, small, complete=small != "tile")
    assert [(each.kind, each.space) for each in findings] == [("out-of-bounds", s) for s in spaces]
