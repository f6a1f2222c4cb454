"""An access outside its argument or its shared variable is reported, and the kernel goes on."""

import json

import numpy as np
import pytest
from checking import Case, assert_clean
from support import run_script

import warpstore as ws
from warpstore.checker.memory import rewriter
from warpstore.runtime.buffer import address, subarray
from warpstore.runtime.loaded_kernel import LoadedKernel


def outside(case, report, space, severity="error"):
    found = case.only(report, "out-of-bounds", severity)
    assert found.space == space
    return found


def launched(case, grid, block, *arguments):
    with ws.check(raises=False) as report:
        case.kernel.launch(grid, block, *arguments)
    return report


def test_a_store_past_the_end(dev):
    case = Case(dev, "int i = B * 64 + T;\nif (!fixed || i < 100) data[i] = 1;  // RACE\n")
    assert_clean(case.run(2, 64, 1, words=100))
    report = case.run(2, 64, words=100)
    found = outside(case, report, "global")
    access = found.accesses[0]
    assert (found.buffer, found.count) == ("argument 1", 28)
    assert (access.op, access.block, found.offset) == (
        "write",
        (1, 0, 0),
        256 + 4 * access.thread[0],
    )
    assert str(report).count("write at") == 1
    assert f"argument 1, byte {found.offset}," in str(report)
    assert case.data.numpy().tolist() == [1] * 100
    assert_clean(case.run(2, 64, 1, words=100))


@pytest.mark.parametrize(
    "access",
    [
        "data[fixed]",
        "*(char*)(data + fixed)",
        "__ldg(data + fixed)",
        "atomicAdd(data + fixed, 1)",
        "((double2*)(data + fixed))->y",
    ],
)
@pytest.mark.parametrize("index", [-4, 8, 1 << 28])
def test_a_skipped_read_gives_zero(dev, access, index):
    case = Case(dev, f"data[0] = 5 + {access};  // RACE\n")
    assert outside(case, case.run(1, 1, index, words=8), "global").offset >= 4 * index
    assert case.data.numpy()[0] == 5


def test_a_vector_that_straddles_the_end(dev):
    case = Case(dev, "int4 v = ((int4*)data)[1];  // RACE\ndata[0] = v.x + v.y + v.z + v.w;")
    assert outside(case, case.run(1, 1, words=7), "global").offset == 16
    assert_clean(case.run(1, 1, words=8))


def test_an_overrun_into_a_neighbour_is_reported_and_made(dev):
    case = Case(dev, "a[T] = 1;  // RACE\n", parameters="int* a, int* b")
    pool = dev.zeros(64, "int32")
    report = launched(case, 1, 33, subarray(pool, 16, (32,)), subarray(pool, 48, (16,)))
    assert outside(case, report, "global").offset == 128
    assert pool.numpy().sum() == 33


def test_leaving_a_view_of_another_argument_is_a_warning(dev):
    case = Case(dev, "all[0] = rest[-1];  // RACE\n", parameters="int* all, int* rest")
    pool = dev.asarray(np.arange(16, dtype="int32"))
    outside(case, launched(case, 1, 1, pool, subarray(pool, 8, (8,))), "global", "warning")
    assert pool.numpy()[0] == 7


def test_an_end_pointer_and_a_choice_of_pointers_are_legal(dev):
    body = """
    for (int* p = end; p != a;) *--p += 1;
    (a[0] > 5 ? a : b)[15] = 7;
    b[(size_t)a & 4] += 1;"""
    case, pool = Case(dev, body, parameters="int* a, int* end, int* b"), dev.zeros(64, "int32")
    a, end, b = (subarray(pool, first, (n,)) for first, n in ((16, 16), (32, 0), (32, 16)))
    assert_clean(launched(case, 1, 1, a, end, b))
    assert pool.numpy().sum() == 24


def test_a_pointer_from_memory_with_another_s_misalignment(dev):
    case = Case(dev, "((char*)*table)[(size_t)table & 15] = 1;", parameters="long long* table")
    target = dev.zeros(16, "int8")
    assert_clean(launched(case, 1, 1, dev.asarray(np.array([address(target)]))))
    assert target.numpy().sum() == 1


def test_a_tensor_among_others_in_its_pool(dev):
    torch = pytest.importorskip("torch")
    if dev.name != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch on the GPU")
    tensors = [torch.zeros(100, dtype=torch.int32, device=dev.name) for _ in range(3)]
    case = Case(dev, "data[T] = 1;  // RACE\n")
    assert outside(case, launched(case, 1, 256, tensors[1], 0), "global").count == 156
    assert [int(each.sum()) for each in tensors] == [0, 100, 0]


@pytest.mark.slow
def test_a_spin_on_a_skipped_load_is_a_deadlock(cpu):
    case, data = Case(cpu, "while (!relaxed(data + fixed)) {}"), cpu.zeros(4, "int32")
    with pytest.raises(ws.KernelError, match="deadlock"), ws.check(timeout=60) as report:
        case.kernel.launch(1, 1, data, 4)
    assert [each.kind for each in report.findings] == ["out-of-bounds"]


def test_a_global_variable(dev):
    case = Case(dev, "table[fixed] = 1;  // RACE\n", before="__device__ int table[8];")
    assert_clean(case.run(1, 1, 7))
    assert outside(case, case.run(1, 1, 8), "global").buffer == "table"


@pytest.mark.parametrize("index", [-1, 32, 40])
def test_a_shared_variable_and_not_its_neighbour(dev, index):
    body = """
    __shared__ int before[32], tile[32], after[32];
    before[T] = tile[T] = after[T] = 1; __syncthreads();
    if (T == 0) tile[fixed] = 9;  // RACE
    __syncthreads(); data[T] = before[31 - T] + tile[31 - T] + after[31 - T];"""
    case = Case(dev, body)
    assert_clean(case.run(1, 32, 31))
    found = outside(case, case.run(1, 32, index), "shared")
    assert (found.buffer, found.offset) == ("tile", 4 * index)
    assert set(case.data.numpy()[:32]) == {3}


def test_dynamic_shared_memory_has_the_size_of_the_launch(dev):
    body = r"""
    extern __shared__ int cells[];
    cells[T] = T;  // RACE
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(data[T]));"""
    case = Case(dev, body)
    assert_clean(case.run(1, 32, shared=128))
    assert outside(case, case.run(1, 32, shared=120), "shared").count == 2
    assert case.data.numpy()[0] == 120


def test_a_generic_pointer_in_a_function_that_is_not_inlined(dev):
    before = "__device__ __noinline__ void set(int* p, int i) {\np[i] = 1;  // RACE\n}"
    body = """
    __shared__ int tile[32]; int own[4];
    set(tile, T + fixed); set(data, T); set(own, T % 4);
    data[32 + T] = tile[T] + own[T % 4];"""
    case = Case(dev, body, before=before)
    assert_clean(case.run(1, 32))
    assert outside(case, case.run(1, 1, 32), "shared").buffer == "tile"


def test_an_asynchronous_copy_reads_only_the_bytes_that_it_is_told_to(hopper):
    body = r"""
    __shared__ int4 tile[2]; unsigned to = __cvta_generic_to_shared(tile + T);
    asm("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(data + 4 * T), "r"(fixed));  // RACE
    asm volatile("cp.async.wait_all;");"""  # noqa: E501
    case = Case(hopper, body)
    assert_clean(case.run(1, 2, 8, words=6))
    assert_clean(case.run(1, 2, 0, words=1))
    outside(case, case.run(1, 2, 12, words=6), "global")


def test_only_the_lanes_that_name_a_row_of_a_matrix_count(hopper):
    body = r"""
    __shared__ int4 rows[8]; if (T < 8) rows[T] = {1, 1, 1, 1}; __syncthreads();
    unsigned at = __cvta_generic_to_shared(rows + T + fixed), got;
    asm("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(got) : "r"(at));  // RACE
    data[T] = got;"""
    case = Case(hopper, body)
    assert_clean(case.run(1, 32))
    assert case.data.numpy().sum() == 32
    assert outside(case, case.run(1, 32, 1), "shared").accesses[0].thread == (7, 0, 0)


def test_a_race_and_an_overrun_on_one_line_are_two_findings(dev):
    report = Case(dev, "data[T / 2] = T;").run(1, 34, words=16)
    assert sorted(each.kind for each in report.findings) == ["missing-warp-sync", "out-of-bounds"]
    assert report.complete


def test_a_kernel_that_is_proven_in_bounds_runs_unmodified(dev, monkeypatch):
    body = """
    __shared__ int tile[66]; int i = B * 64 + T;
    tile[T] = 1; if (T < 2) tile[64 + T] = 2; __syncthreads();
    if (i < fixed) data[i] = tile[T] + tile[T + 2];"""
    case = Case(dev, body)
    monkeypatch.delattr(LoadedKernel, "variant")
    assert_clean(case.run(3, 64, 150, words=150))


def test_guards_with_their_slow_paths_inlined(dev, monkeypatch):
    monkeypatch.setattr(rewriter.GuardRewriter, "_needs_inlining", lambda *_: True)
    case = Case(dev, "data[data[0] + T + 1] = 1;  // RACE\n")
    assert outside(case, case.run(1, 32, words=32), "global").offset == 128


@pytest.mark.slow
def test_a_finding_survives_a_trap(dev):
    script = """if True:
    import json, os, sys
    import warpstore as ws
    from checking import Case
    case, data = Case(ws.device(), "data[fixed] = 1; __trap();"), ws.device().zeros(16, "int32")
    try:
        with ws.check() as report:
            case.kernel.launch(1, 1, data, 16)
    except ws.KernelError:
        print(json.dumps([[each.kind, each.offset] for each in report.findings]), flush=True)
    os._exit(0)"""
    assert json.loads(run_script(script, dev).stdout) == [["out-of-bounds", 64]]


def test_a_suppressed_access_to_unknown_memory_is_made(dev):
    """As when a kernel is given the distance from one allocation to another."""
    case = Case(dev, "data[far + T] = 7;  // RACE\n", parameters="int* data, long long far")
    data, other = dev.zeros(32, "int32"), dev.zeros(32, "int32")
    far, (line,) = (address(other) - address(data)) // 4, case.marked
    with ws.check(raises=False, suppress=f"out-of-bounds k.cu:{line + 1}") as report:
        case.kernel.launch(1, 32, data, far)
    case.only(report, "out-of-bounds")
    assert not other.numpy().any()
    with ws.check(suppress=f"out-of-bounds k.cu:{line}") as report:
        case.kernel.launch(1, 32, data, far)
    assert "1 suppressed" in str(report)
    assert other.numpy().tolist() == [7] * 32
