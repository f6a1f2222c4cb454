"""A read of what nothing has written is a warning, but only if its value is used."""

import numpy as np
import pytest
from checking import Case, assert_clean

import warpstore as ws
from warpstore.bench import checker_workloads
from warpstore.checker.memory.plan import GuardPlan
from warpstore.runtime.buffer import address
from warpstore.runtime.queue import queue_for

# With `fixed` elements of the tile written.
TILE = """
    __shared__ __align__(16) int tile[64];
    if (T < fixed) tile[T] = T + 1;
    __syncthreads();
"""


def unwritten(case, report, space):
    found = case.only(report, "uninitialized-read", "warning")
    assert found.space == space
    return found


@pytest.mark.parametrize(
    "use",
    [
        "data[T] = tile[63 - T];",
        "data[T] = 3 * tile[63 - T];",
        "data[64 + T] = data[tile[63 - T] & 63];",
        "if (tile[63 - T] > 3) data[T] = 1;",
        "atomicAdd(data, tile[63 - T]);",
        "atomicAdd(tile + 63 - T, 1);",
        "int sum = 0; for (int k = 0; k < 64 + data[1]; ++k) sum += tile[k]; if (!T) *data = sum;",
        "int4 v = ((int4*)tile)[T / 4]; data[T] = v.x + v.y + v.z + v.w;",
    ],
)
def test_a_value_that_is_used(dev, use):
    case = Case(dev, f"{TILE}{use}  // RACE\n")
    assert_clean(case.run(2 if "atomicAdd" in use else 1, 64, 64))
    found = unwritten(case, case.run(1, 64, 63), "shared")
    assert (found.buffer, found.offset) == ("tile", 252)


LOAD = """int4 v; asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
    : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
    : "r"(unsigned(__cvta_generic_to_shared(tile + T / 4 * 4))) : "memory");
    bool is_real = T / 4 * 4 + 3 < fixed;"""


@pytest.mark.parametrize(
    "use",
    [
        "data[T] = v.x + v.y + v.z;",
        "data[T] = v.x + (is_real ? 3 * v.w : 7);",
        "if (is_real) data[T] = 3 * v.w;",
        "data[T] = v.w * data[64 + T];",
        "if (is_real & (v.w > 3)) data[T] = 1;",
        "((int4*)data)[T] = v;",
    ],
)
def test_a_value_that_is_discarded(dev, use):
    assert_clean(Case(dev, TILE + LOAD + use).run(1, 64, 63))


def test_threads_that_return_before_they_write(dev):
    body = """
    __shared__ int tile[64];
    if (T >= fixed) return;
    tile[T] = T; __syncthreads();
    data[T] = tile[T ^ 1];  // RACE
    """
    case = Case(dev, body)
    assert_clean(case.run(1, 64, 32))
    assert unwritten(case, case.run(1, 64, 33), "shared").offset == 132


def test_a_block_does_not_inherit_what_another_wrote(dev):
    body = """
    extern __shared__ int cells[];
    if (B < fixed) cells[T] = T;
    __syncthreads();
    data[B * 32 + T] = cells[31 - T] + 1;  // RACE
    """
    case = Case(dev, body)
    assert_clean(case.run(40, 32, 40, shared=128))
    found = unwritten(case, case.run(40, 32, 39, shared=128), "shared")
    assert (found.accesses[0].block, found.count) == ((39, 0, 0), 32)


def test_a_read_that_races_with_its_write_is_only_a_race(dev):
    body = """
    __shared__ int tile[64];
    tile[T] = T;  // RACE
    if (fixed) __syncthreads();
    data[T] = tile[T ^ 32] + 1;  // RACE
    """
    Case(dev, body).races_until_fixed(1, 64, "unsynchronized")


@pytest.mark.parametrize("name", ["stencil", "matmul", "reduction", "histogram", "scan"])
def test_textbook_tiles_are_proven_to_be_written(cpu, monkeypatch, name):
    monkeypatch.delattr(GuardPlan, "shared_shadow_bytes")
    workload = checker_workloads.WORKLOADS[name](cpu, checker_workloads.TINY._replace(repeats=1))
    workload.trial(ws.check(strict=True))


@pytest.fixture
def steps(dev):
    """A kernel that writes the first `count` words, or with a negative count sums so many."""
    body = """
    if (int(T) < count) fresh[T] = 1;
    if (int(T) < -count) atomicAdd(sum, fresh[T]);  // RACE
    """
    return Case(dev, body, parameters="int* fresh, int* sum, int count")


@pytest.mark.parametrize("written", [40, 39])
def test_global_memory_across_launches(dev, steps, written):
    with ws.check(raises=False) as report:
        fresh, total = dev.empty(64, "int32"), dev.zeros(1, "int32")
        queue_for(dev).copy_in(address(fresh) + 160, np.ones(20, "int32"))
        steps.kernel.launch(1, 64, fresh, total, written)
        steps.kernel.launch(1, 64, fresh, total, -60)
    if written == 40:
        assert_clean(report)
    else:
        found = unwritten(steps, report, "global")
        assert (found.buffer, found.offset, found.count) == ("argument 1", 156, 1)


def by_an_unchecked_kernel(dev, fresh):
    dev.compile("__global__ void fill(int* p) { p[threadIdx.x] = 1; }", "fill").launch(1, 64, fresh)


def by_a_pointer_from_memory(dev, fresh):
    case = Case(dev, "((int*)*table)[T] = 1;", parameters="long long* table")
    case.kernel.launch(1, 64, dev.asarray(np.array([address(fresh)])))


def by_another_library(dev, fresh):
    fresh.__dlpack__()


@pytest.mark.parametrize(
    "write", [by_an_unchecked_kernel, by_a_pointer_from_memory, by_another_library]
)
def test_memory_that_may_be_written_unseen_counts_as_initialised(dev, steps, write):
    with ws.check(raises=False, kernels="k") as report:
        fresh = dev.empty(64, "int32")
        write(dev, fresh)
        steps.kernel.launch(1, 64, fresh, dev.zeros(1, "int32"), -64)
    assert_clean(report)


def test_memory_that_was_written_between_two_checks(dev, steps):
    with ws.check(raises=False):
        fresh, total = dev.empty(64, "int32"), dev.zeros(1, "int32")
    steps.kernel.launch(1, 64, fresh, total, 64)
    with ws.check(raises=False) as report:
        steps.kernel.launch(1, 64, fresh, total, -64)
    assert_clean(report)
