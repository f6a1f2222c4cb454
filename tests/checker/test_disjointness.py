"""Checks are skipped only for accesses that are proven disjoint between threads."""

import math
import os
import random
import tracemalloc
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from checking import Case, assert_clean
from support import observing

import warpstore as ws
from warpstore.checker.analysis.program import Program
from warpstore.checker.settings import Settings
from warpstore.checker.variants import variant_for


def is_proven(kernel, grid, block, *arguments, **options):
    """Nothing is launched."""
    plans = []

    def look(request):
        plans.append(variant_for(request, Settings())[0].plan)
        return nullcontext(lambda: None)

    with observing(intercept=look):
        kernel.launch(grid, block, *arguments, **options)
    return plans[0].is_empty


@contextmanager
def traced():
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


def test_a_proof_holds_for_one_shape_and_one_set_of_arguments(dev):
    body = """
    int row = blockIdx.y * blockDim.y + threadIdx.y, column = B * blockDim.x + T;
    data[row * fixed + column] += 1;  // RACE
    """
    case = Case(dev, body)
    assert_clean(case.run((2, 3), (8, 4), 16))
    assert is_proven(case.kernel, (2, 3), (8, 4), case.data, 16)
    for grid, block, pitch in [((2, 3), (8, 4), 15), ((3, 3), (8, 4), 16), ((2, 3), (9, 4), 16)]:
        case.only(case.run(grid, block, pitch), "unsynchronized")
    case.only(case.run((2, 3, 2), (8, 4), 16), "unsynchronized")


def test_branches_tell_which_threads_come_to_shared_memory(dev):
    body = """
    __shared__ int sums[128];
    sums[T] = 1;
    __syncthreads();
    if (T < 32 || T > 95) sums[T % 64] += sums[T + 32 & 127];  // RACE
    __syncthreads();
    if (T == 0) data[B] = sums[0];"""
    case = Case(dev, body)
    assert_clean(case.run(2, 96))
    assert is_proven(case.kernel, 2, 96, case.data, 0)
    case.only(case.run(2, 97), "unsynchronized")


def test_an_access_that_leaves_its_variable_is_checked(cpu):
    body = """
    __shared__ int fixed_size[32];
    extern __shared__ int dynamic[];
    fixed_size[T] = dynamic[T / 2] + 1; dynamic[T + 32] = 1;
    __syncthreads();
    data[T] = fixed_size[0];"""
    kernel, data = Case(cpu, body).kernel, cpu.zeros(64, "int32")
    assert is_proven(kernel, 1, 32, data, 0, shared=256)
    assert not is_proven(kernel, 1, 32, data, 0, shared=252)
    assert not is_proven(kernel, 1, 33, data, 0, shared=1024)


def test_a_race_is_still_found_after_barriers_that_diverge(dev):
    body = """
    __shared__ int cells[32];
    if (T < 32) {
      __syncthreads(); cells[T] = 1;
    } else {
      asm volatile("bar.sync 0; // another" ::: "memory"); cells[T - 32] = 2;
    }
    __syncthreads();
    data[T] = cells[0];"""
    kinds = {each.kind for each in Case(dev, body).run(1, 64).findings}
    assert kinds == {"divergent-barrier", "unsynchronized"}


@pytest.mark.parametrize(("index", "beside"), [("i", 80), ("39 - i", 0)])
def test_a_view_that_is_overrun_meets_its_neighbour(cpu, index, beside):
    body = f"""
    int i = B * blockDim.x + T;
    if (i < n) first[{index}] = 1;  // RACE
    if (i < 40) second[{index}] = 2;  // RACE
    """
    case, whole = Case(cpu, body, parameters="int* first, int* second, int n"), np.zeros(256, "i4")
    neighbours, distant = ((whole[40:80], whole[at : at + 40]) for at in (beside, 160))
    assert is_proven(case.kernel, 2, 32, *neighbours, 40)
    assert is_proven(case.kernel, 2, 32, *distant, 41)
    for grid, block in [(1, 64), (2, 32), (5, 32)]:
        with ws.check(raises=False) as report:
            case.kernel.launch(grid, block, *neighbours, 41)
        race, overrun = report.findings
        assert (race.kind, overrun.kind) == ("unsynchronized", "out-of-bounds")
        assert {each.line for each in race.accesses} == case.marked


STORES_AT = """
.version 8.0
.target sm_75
.address_size 64
.visible .entry k(.param .u64 data) {{
  .reg .b32 %r<4>; .reg .b64 %rd<4>; .reg .pred %p, %q;
  mov.u32 %r1, %tid.x; mov.u32 %r2, %ctaid.x; setp.lt.u32 %p, %r1, 2;
  {index}
  ld.param.u64 %rd1, [data]; mad.wide.u32 %rd2, %r3, 4, %rd1; st.global.u32 [%rd2], 1;
  ret;
}}"""


@pytest.mark.parametrize(
    ("index", "proven"),
    [
        ("mad.lo.u32 %r3, %r2, 4, %r1;", True),
        ("mad.lo.u32 %r3, %r2, 3, %r1;", False),
        ("mad.lo.u32 %r3, %r2, 0x40000000, %r1;", False),  # the fifth block wraps round
        ("@%p mad.lo.u32 %r3, %r2, 4, %r1;", False),
        ("@%p bra on; mad.lo.u32 %r3, %r2, 4, %r1; on:", False),
        ("mad.lo.u32 %r3, %r2, 4, %r1; @%p mov.u32 %r3, 0;", False),
        ("mad.lo.u32 %r3, %r2, 4, %r1; vadd.u32.u32.u32 %r3.b0, 0, 0, %r3;", False),
        ("mov.u32 %r3, %r2; setp.ne.u32 %q, %r1, 0; @%q ret;", True),
        ("mov.u32 %r3, %r2; @%p bra on; setp.ne.u32 %q, %r1, 0; on: @%q ret;", False),
    ],
)
def test_an_index_must_be_written_once_by_every_thread_and_not_wrap(cpu, index, proven):
    kernel = cpu.load_ptx(STORES_AT.format(index=index), "k")
    assert is_proven(kernel, 5, 4, cpu.zeros(32, "int32")) == proven


def test_a_long_kernel_is_analysed_in_little_memory():
    chain = "".join(f"add.u32 %long{n + 1}, %long{n}, 1;" for n in range(10_000))
    ptx = STORES_AT.format(index=f".reg .b32 %long<10001>; mov.u32 %long0, 0; {chain}")
    program = Program(SimpleNamespace(entry="k", ptx=ptx, source=""))
    with traced():
        assert "%long10000" in program.definitions
        assert tracemalloc.get_traced_memory()[1] < 6 << 20


def test_many_shapes_of_launch_take_little_memory(cpu):
    body = """
    extern __shared__ int cells[];
    #pragma unroll
    for (int turn = 0; turn < 8; ++turn) { cells[T ^ turn] += turn; __syncthreads(); }
    data[T] = cells[T];"""
    kernel, data = Case(cpu, body).kernel, cpu.zeros(1024, "int32")
    assert is_proven(kernel, 1, 1024, data, 0, shared=4096)
    with traced():
        for step in range(1, 17):
            assert is_proven(kernel, 1, 1024, data, 0, shared=4096 + 4 * step)
            assert is_proven(kernel, 1, 1024 - 8 * step, data, 0, shared=4096)
        assert tracemalloc.get_traced_memory()[0] < 2 << 20


LEAVES = ["t", "t", "t", "y", "n", "(int)blockDim.x", "1", "2", "3", "16", "(-1)"]
FORMS = [
    *(f"({{}} {sign} {{}})" for sign in "++--*^|&"),
    *("({} << 2)", "({} >> 1)", "({} / 2)", "({} % 8)", "(~{})", "(-{})"),
    *("min({}, {})", "max({}, {})", "(int)(short){}", "(int)((unsigned){} >> 1)"),
]
BLOCK_TERMS = ["b * n", "b * (int)blockDim.x", "b * 64", "-b * 64", "b * t", "b * 64 + c * 128"]
SHAPES = [((1, 1), (2, 1)), ((1, 1), (8, 1)), ((2, 1), (4, 1)), ((3, 2), (4, 2)), ((2, 2), (1, 1))]
MIDDLE = 2048
INDICES = "int t = T, y = threadIdx.y, b = B, c = blockIdx.y;"


def expression(chance, depth=2):
    if not depth or chance.random() < 0.25:
        return chance.choice(LEAVES)
    return chance.choice(FORMS).format(expression(chance, depth - 1), expression(chance, depth - 1))


def condition(chance):
    tests = [
        f"{expression(chance, 1)} {chance.choice(['<', '>=', '==', '!='])} {expression(chance, 1)}"
        for _ in range(2)
    ]
    return chance.choice(["true", tests[0], " && ".join(tests), " || ".join(tests)])


def kernels_for(cpu, chance, shared):
    """One that writes and reads, and one that tells where each thread would."""
    block = "0" if shared else chance.choice(BLOCK_TERMS)
    written = f"{block} + {expression(chance)}"
    read = chance.choice([written, f"{block} + {expression(chance)}"])
    writes, reads = condition(chance), condition(chance)
    subject = f"""
    {INDICES} __shared__ int cells[{2 * MIDDLE}];
    volatile int* words = {"cells" if shared else "data"} + {MIDDLE};
    if ({writes}) words[{written}] = t;
    if ({reads} ? words[{read}] == 77 : false) __nanosleep(1);"""
    witness = f"""
    {INDICES} int* own = data + 4 * (((c * gridDim.x + b) * blockDim.y + y) * blockDim.x + t);
    own[0] = {writes}, own[1] = {written}, own[2] = {reads}, own[3] = {read};"""
    return (Case(cpu, each, parameters="int* data, int n") for each in (subject, witness))


def threads_meet(told):
    writes, written, reads, read = told.T
    meeting = (written[:, None] == written) & (writes > 0) | (written[:, None] == read) & (
        reads > 0
    )
    return (meeting & ~np.eye(len(told), dtype=bool))[writes > 0].any()


def test_no_random_kernel_whose_threads_meet_is_proven(cpu):
    """WARPSTORE_TEST_PROGRAMS=FIRST:LAST picks other kernels."""
    data, proven, meeting = cpu.zeros(2 * MIDDLE, "int32"), 0, 0
    for seed in range(*map(int, os.environ.get("WARPSTORE_TEST_PROGRAMS", "0:12").split(":"))):
        shared = seed % 2
        subject, witness = kernels_for(cpu, random.Random(seed), shared)
        for (grid, block), n in ((shape, n) for shape in SHAPES for n in (-4, 0, 3, 4, 8)):
            witness.kernel.launch(grid, block, data, n)
            told = data.numpy()[: 4 * math.prod(grid + block)]
            groups = told.reshape(math.prod(grid) if shared else 1, -1, 4)
            meet, apart = (
                any(map(threads_meet, groups)),
                is_proven(subject.kernel, grid, block, data, n),
            )
            assert not (meet and apart), f"{grid}, {block}, {n}: {subject.source}"
            proven, meeting = proven + apart, meeting + meet
    assert min(proven, meeting) > 40
