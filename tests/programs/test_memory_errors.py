"""Out-of-bounds accesses and uninitialised reads in whole programs."""

import pytest

import warpstore as ws
from warpstore.checker.programs.run import run

pytestmark = pytest.mark.slow


def checked(binary, dev, *words):
    with ws.check(raises=False, timeout=60) as report:
        status = run(binary, words, dev)
    assert (status, report.complete) == (0, True), str(report)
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
