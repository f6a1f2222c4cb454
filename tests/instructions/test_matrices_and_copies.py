"""Every form of the matrix instructions and the bulk copies gives the answers that a GPU gave."""

import pytest
from instructions import checksums, copy_probes

import warpstore as ws
from warpstore.backends.cpu.translate.matrix_forms import forms


def case(group):
    marks = [pytest.mark.slow] * ("wide" in group.name or group.name == "bulk_copies")
    return pytest.param(group, id=group.name, marks=marks)


@pytest.mark.parametrize("group", [*map(case, checksums.GROUPS)])
def test_results_equal_the_recorded_ones(hopper, group):
    recorded, got = checksums.load()[group.name], checksums.compute(group, hopper)
    assert got.keys() == recorded.keys()
    wrong = [
        f"{name}: {got[name]}, not {each}" for name, each in recorded.items() if got[name] != each
    ]
    if wrong:
        pytest.fail("\n".join(wrong), pytrace=False)


def test_every_matrix_form_has_a_recorded_answer():
    recorded = {name.split()[0] for group in checksums.load().values() for name in group}
    assert set(forms().values()) <= recorded


def test_a_copy_that_faults_on_a_gpu_is_an_error(cpu):
    for probe, cause in copy_probes.faults():
        with pytest.raises(ws.KernelError, match=cause):
            probe(cpu)
