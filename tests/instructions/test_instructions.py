"""Every instruction form gives the answers that an H100 gave."""

import numpy as np
import pytest
from instructions import answers, samples
from instructions.kernels import KERNELS
from instructions.probes import PROBES

from warpstore.backends.cpu import operations


def hexadecimal(values):
    return ", ".join(f"{value:#x}" for value in values)


def difference(name, operands, got):
    """How a probe's results differ from the recorded ones, if they do."""
    recorded = answers.load().answers[name]
    wrong = np.flatnonzero((got[:, : recorded.edges.shape[1]] != recorded.edges).any(axis=0))
    if len(wrong):
        case = wrong[0]
        return (
            f"{name}: ({hexadecimal(operands[:, case])}) gives {hexadecimal(got[:, case])}, not "
            f"{hexadecimal(recorded.edges[:, case])}; {len(wrong)} edge cases differ"
        )
    if answers.checksum(got) != recorded.checksum:
        return f"{name}: the edge cases agree, but a random case does not"
    return None


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_results_equal_the_recorded_ones(dev, kernel):
    results = kernel.run(dev)
    differences = (difference(name, kernel.cases.operands, got) for name, got in results.items())
    if report := "\n".join(filter(None, differences)):
        pytest.fail(report, pytrace=False)


def test_a_half_is_flushed_when_the_largest_operands_cancel(dev):
    # Too rare for the recorded cases. These are the H100's answers.
    source = """extern "C" __global__ void fused(unsigned short* abc) {
        unsigned short* x = abc + 3 * threadIdx.x;
        asm("fma.rn.ftz.f16 %0, %0, %1, %2;" : "+h"(x[0]) : "h"(x[1]), "h"(x[2]));
    }"""
    abc = dev.asarray(np.array([[0xF93C, 0x07C9, 0x4518], [0x797F, 0x871A, 0x44E1]], np.uint16))
    dev.compile(source, "fused").launch(1, 2, abc)
    assert abc.numpy()[:, 0].tolist() == [0x8000, 0]


def test_every_form_has_a_recorded_answer():
    recorded = answers.load().answers
    assert sorted(recorded) == sorted(probe.name for probe in PROBES)
    spellings = {operation.spelling for operation in operations.forms()}
    assert spellings <= {name.split()[0] for name in recorded}


def test_the_operands_are_the_ones_that_the_gpu_was_given():
    for types, checksum in answers.load().operands.items():
        assert answers.checksum(samples.cases(tuple(types.split())).operands) == checksum, types
