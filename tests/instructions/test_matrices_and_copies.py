"""Every form of the matrix instructions and the bulk copies gives the answers that a GPU gave."""

import numpy as np
import pytest
from instructions import checksums, copy_probes

import warpstore as ws
from warpstore.backends.cpu.translate.matrix_forms import forms


def case(group):
    marks = [pytest.mark.slow] * ("wide" in group.name)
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


def test_a_sum_of_products_is_within_its_bound(hopper):
    source = """#include <mma.h>
    using namespace nvcuda::wmma;
    __global__ void step(const half* a, const half* b, float* c) {
      fragment<matrix_a, 16, 16, 16, half, row_major> x;
      fragment<matrix_b, 16, 16, 16, half, row_major> y;
      fragment<accumulator, 16, 16, 16, float> sum;
      int at = 256 * blockIdx.x;
      load_matrix_sync(x, a + at, 16);
      load_matrix_sync(y, b + at, 16);
      load_matrix_sync(sum, c + at, 16, mem_row_major);
      mma_sync(sum, x, y, sum);
      store_matrix_sync(c + at, sum, 16, mem_row_major);
    }"""
    rng, shape = np.random.default_rng(0), (3, 64, 16, 16)
    values = rng.choice([-1, 1], shape) * 2 ** rng.uniform(-6, 6, shape)
    a, b, c = values.astype(np.float16).astype(np.float64)
    given = *(hopper.asarray(each.astype("f2")) for each in (a, b)), hopper.asarray(c.astype("f4"))
    hopper.compile(source, "step").launch(len(a), 32, *given)
    got = given[2].numpy()
    largest = np.maximum(abs(a[..., None] * b[:, None]).max(axis=2), abs(c))
    error = abs(got - (a @ b + c))
    assert error.any()
    assert (error <= 17 * 2.0**-25 * largest + np.spacing(abs(got))).all()
