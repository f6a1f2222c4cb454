"""A launch that must have an earlier one's verdict runs unchanged, and no other launch does."""

import numpy as np
import pytest
from checking import Case, assert_clean

import warpstore as ws
from warpstore.checker import proven_launches, repeats
from warpstore.checker.analysis import dependence
from warpstore.checker.analysis.program import Program
from warpstore.compiler.cuda_cpp import Compiled
from warpstore.runtime import observer

PARAMETERS = "int* out, const int* in, int n, float scale"
REVERSE = """
    __shared__ float tile[64];
    tile[T] = T < n ? in[T] * scale : 0;
    __syncthreads();
    out[T] += tile[63 - T];"""


@pytest.fixture(autouse=True)
def _without_proofs(monkeypatch):
    """Most of these kernels could be proven clean, which takes a shorter way."""
    monkeypatch.setattr(proven_launches, "includes", lambda *_: False)


@pytest.fixture
def skipped(monkeypatch):
    """For each launch so far, whether it was taken for a repeat."""
    found, look_up = [], repeats.Repeats.look_up

    def spy(*arguments):
        repeat, remember = look_up(*arguments)
        found.append(repeat is not None)
        return repeat, remember

    monkeypatch.setattr(repeats.Repeats, "look_up", spy)
    return found


def kernel_of(dev, body, before=""):
    return Case(dev, body, parameters=PARAMETERS, before=before).kernel


def test_only_what_reaches_an_access_must_be_the_same(dev, skipped):
    kernel = kernel_of(dev, REVERSE)
    out, ones = dev.zeros(64, "int32"), dev.asarray(np.ones(64, "int32"))
    with ws.check() as report:
        for threads, n, scale in [(64, 64, 1), (64, 64, 2), (64, 8, 0), (64, 8, 0), (64, 64, 4)]:
            kernel.launch(1, threads, out, ones, n, float(scale))
        kernel.launch(1, 64, out, ones, 64, 0.0, shared=16)
    assert skipped == [False, True, False, True, True, False]
    assert report.launches == 6
    assert (out.numpy() == 7).all()
    with ws.check():
        kernel.launch(1, 64, out, ones, 64, 1.0)
    assert not skipped[-1]


def test_buffers_that_take_turns(dev, skipped):
    kernel, buffers = kernel_of(dev, REVERSE), [dev.zeros(64, "int32") for _ in range(3)]
    with ws.check():
        for step in range(7):
            kernel.launch(1, 64, buffers[step % 3], buffers[(step + 1) % 3], 64, 1.0)
    assert skipped == [False] * 3 + [True] * 4


def test_findings_are_counted_again(dev, skipped):
    kernel, out = kernel_of(dev, "out[0] = T * scale;"), dev.zeros(1, "int32")
    with ws.check(raises=False) as report:
        kernel.launch(1, 2, out, out, 0, 1.0)
        once = report.findings[0].count
        for _ in range(2):
            kernel.launch(1, 2, out, out, 0, 1.0)
    assert skipped == [False, True, True]
    assert [each.count for each in report.findings] == [3 * once]


# Each is clean while `in` is zero, and races once it is one.
ON_DATA = {
    "an address": "out[T * !in[0]] = T;",
    "a branch": "if (in[0]) out[0] = T;",
    "a return": "if (!in[0]) return; KEEP; out[0] = T;",
    "a loop": "for (int i = 0; i < in[0]; ++i) out[i] = T;",
    "a barrier": "out[T] = 1; if (!in[0]) __syncthreads(); out[64 + T] = out[T ^ 32];",
    "a loop's result": """
      unsigned steps = 0;
      for (unsigned x = in[0]; x; x = x * x * 2) ++steps;
      out[steps ? 0 : T] = T;""",
    "shared memory": """
      __shared__ int cells[64];
      cells[T] = in[0]; __syncthreads();
      out[T * !cells[T ^ 1]] = T;""",
    "local memory": """
      int cells[8];
      for (int i = 0; i < 8; ++i) cells[(i + n) % 8] = in[i];
      out[T * !cells[T % 8]] = T;""",
    "a shuffle": "out[T * !__shfl_xor_sync(~0u, in[T], 1)] = T;",
    "a barrier's vote": "out[T * !__syncthreads_or(in[T])] = T;",
    "a call's result": "out[T * negate(in[0])] = T;",
    "a call's argument": "put(out, T * !in[0]);",
    "a call that is made": "if (in[0]) put(out, 0);",
    "a callee that exits": "leave_unless(in[0]); out[0] = T;",
    "a carry": """
      int carry;
      asm("{ .reg .u32 t; add.cc.u32 t, %1, -1; addc.u32 %0, 0, 0; }" : "=r"(carry) : "r"(in[0]));
      out[T * !carry] = T;""",
}
FUNCTIONS = """
__device__ __noinline__ int negate(int x) { return !x; }
__device__ __noinline__ void put(int* out, int at) { out[at] = T; }
__device__ __noinline__ void leave_unless(int x) { if (!x) asm volatile("exit;"); }
"""


@pytest.mark.parametrize("route", ON_DATA)
def test_a_race_that_only_later_data_causes(dev, route):
    kernel = kernel_of(dev, ON_DATA[route], FUNCTIONS)
    out, data = dev.zeros(128, "int32"), dev.zeros(64, "int32")
    fill = kernel_of(dev, "out[T] = n;")
    with ws.check(raises=False) as report:
        for _ in range(2):
            kernel.launch(1, 64, out, data, 0, 1.0)
        assert_clean(report)
        fill.launch(1, 64, data, data, 1, 0.0)
        kernel.launch(1, 64, out, data, 0, 1.0)
    assert report.findings


def test_a_float_that_reaches_a_branch(dev):
    kernel, out = kernel_of(dev, "if (scale > 1 || !T) out[0] = T;"), dev.zeros(1, "int32")
    with ws.check(raises=False) as report:
        kernel.launch(1, 2, out, out, 0, 1.0)
        assert_clean(report)
        kernel.launch(1, 2, out, out, 0, 2.0)
    assert report.findings


# Whether the second of two equal launches is skipped.
KERNELS = {
    "a branch around arithmetic": (
        "float x = in[T]; while (x > 1) x = sqrtf(x) / scale; out[T] = x;",
        True,
    ),
    "a sum by atomics": ("atomicAdd(out, __shfl_xor_sync(~0u, in[T], 1));", True),
    "an index in shared memory": (
        "__shared__ int at[64]; at[T] = T; __syncthreads(); out[at[T ^ 1]] = in[T];",
        True,
    ),
    "an index that races": (
        "__shared__ int at; at = T; __syncthreads(); out[T + 64 * (at & 1)] = 1;",
        False,
    ),
    "a clock": ("out[T + 64 * (clock() & 1)] = 1;", False),
    "a ticket": ("out[1 + atomicAdd(out, 1) % 64] = 1;", False),
    "atomics that synchronise": ("release(out, 1); out[1 + T] = acquire(out);", False),
    "an assertion on data": ("if (in[T]) __trap();", False),
    "a divergent barrier": (
        "if (T < 32) { out[T] = 1; __syncthreads(); out[64 + T] = 2; }"
        "else { atomicAdd(out + T, 1); __syncthreads(); atomicAdd(out + 64 + T, 1); }",
        False,
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_which_kernels_repeat(dev, skipped, name):
    body, is_skipped = KERNELS[name]
    kernel, out, data = kernel_of(dev, body), dev.zeros(128, "int32"), dev.zeros(64, "int32")
    with ws.check(raises=False):
        for _ in range(2):
            kernel.launch(1, 64, out, data, 0, 2.0)
    assert skipped == [False, is_skipped]


def test_a_launch_with_a_gap_is_not_repeated(dev, skipped):
    kernel = kernel_of(dev, "for (int i = T; i < n; i += 64) out[i * 1024] += out[0];")
    out = dev.zeros(128 * 1024, "int32")
    with ws.check(raises=False, memory="1MiB") as report:
        for _ in range(2):
            kernel.launch(1, 64, out, out, 128, 0.0)
    assert not report.complete
    assert skipped == [False, False]


def test_memory_that_is_allocated_again_is_other_memory(dev, skipped):
    kernel, out = kernel_of(dev, REVERSE), dev.zeros(64, "int32")
    with ws.check():
        for _ in range(2):
            kernel.launch(1, 64, out, out, 0, 1.0)
            dev.zeros(64, "int32")
        # No allocator promises to reuse an address, so this says that one has.
        span = observer.Span(out._memory.address + 8, 8, "")
        observer.observe(observer.Operation(observer.Action.ALLOCATE, dev.name, 0, writes=[span]))
        for _ in range(2):
            kernel.launch(1, 64, out, out, 0, 1.0)
    assert skipped == [False, True, False, True]


def test_a_repeat_leaves_unwritten_memory_watched(dev, skipped):
    write, read = kernel_of(dev, "out[T] = 1;"), kernel_of(dev, "out[T] = in[T + n] + 1;")
    with ws.check(raises=False) as report:
        fresh, out = dev.empty(64, "int32"), dev.zeros(32, "int32")
        for _ in range(2):
            write.launch(1, 32, fresh, out, 0, 1.0)
            read.launch(1, 32, out, fresh, 0, 1.0)
        assert_clean(report)
        for _ in range(2):
            read.launch(1, 32, out, fresh, 32, 1.0)
    assert skipped == [False, False, True, True, False, False]
    assert [each.kind for each in report.findings] == ["uninitialized-read"]


def test_a_launch_that_goes_out_of_bounds_keeps_its_guards(dev, skipped):
    kernel, out = kernel_of(dev, "out[T] = 1;"), dev.zeros(32, "int32")
    with ws.check(raises=False) as report:
        for _ in range(2):
            kernel.launch(1, 33, out, out, 0, 1.0)
    assert skipped == [False, False]
    assert [each.kind for each in report.findings] == ["out-of-bounds"]


def test_the_oldest_verdicts_are_dropped(dev, skipped, monkeypatch):
    monkeypatch.setattr(repeats, "MAX_VERDICTS", 2)
    kernel, out = kernel_of(dev, "out[B] = 1;"), dev.zeros(4, "int32")
    with ws.check():
        for blocks in (1, 2, 1, 3, 1, 2):
            kernel.launch(blocks, 1, out, out, 0, 1.0)
    assert skipped == [False, False, True, False, True, False]


def test_a_kernel_is_not_analysed_until_a_shape_recurs(dev, monkeypatch):
    analysed = []
    monkeypatch.setattr(dependence, "dependence_of", analysed.append)
    kernel, out = kernel_of(dev, "out[B] = 1;"), dev.zeros(4, "int32")
    with ws.check():
        for blocks, count in ((1, 0), (2, 0), (1, 1), (2, 1)):
            kernel.launch(blocks, 1, out, out, 0, 1.0)
            assert len(analysed) == count


def test_a_repeat_that_hangs_times_out(skipped):
    dev = ws.device("cpu")
    kernel = kernel_of(dev, "for (float x = 8; x > 1; x *= scale) ++n; out[T] = n;")
    out = dev.zeros(1, "int32")
    with ws.check(raises=False, timeout=1) as report:
        kernel.launch(1, 1, out, out, 0, 0.5)
        with pytest.raises(ws.KernelError, match="timed out"):
            kernel.launch(1, 1, out, out, 0, 1.0)
    assert skipped == [False, True]
    assert "did not run to its end" in str(report)


def dependence_of_ptx(body):
    ptx = f"""
    .version 8.0
    .target sm_90a
    .address_size 64
    .entry k(.param .align 64 .b8 map[128], .param .u64 pointer, .param .f32 scale) {{
      .reg .pred %p<2>; .reg .b32 %r<4>; .reg .b64 %rd<4>; .reg .f32 %f;
      .shared .align 128 .b8 tile[1024]; .shared .align 8 .b8 full[8];
      ld.param.u64 %rd1, [pointer]; ld.param.f32 %f, [scale]; mov.b32 %r0, 0;
      {body}
      st.global.f32 [%rd1], %f;
    }}"""
    return dependence.dependence_of(Program(Compiled(ptx, "k", [], None)))


COPY = """
    elect.sync _|%p0, -1;
    @%p0 cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes
      [tile], [%rd2, {%r0}], [full];"""
WAIT = "mbarrier.try_wait.parity.shared.b64 %p1, [full], 0;"


def test_a_tensor_map_matters_in_a_parameter_and_is_data_in_memory():
    spin = f"again: {WAIT} @!%p1 bra again;"
    found = dependence_of_ptx(f"mov.b64 %rd3, map; cvta.param.u64 %rd2, %rd3; {COPY} {spin}")
    assert found == ({(0, 0, 128), (1, 0, 8)}, False, False)
    assert dependence_of_ptx(f"mov.b64 %rd2, %rd1; {COPY} {spin}") is None


@pytest.mark.parametrize(
    "then",
    [
        "",
        "@%p1 st.global.u32 [%rd1+4], 1; @!%p1 bra again;",
        "@%p1 bra done; add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 9; @%p0 bra again; done:",
        f"@%p1 bra done; other: {WAIT.replace(', 0', ', 1')} @!%p1 bra other; done:",
    ],
    ids=["a test", "a store", "it gives up", "another phase"],
)
def test_a_wait_that_is_no_plain_spin_depends_on_the_schedule(then):
    assert dependence_of_ptx(f"again: {WAIT} {then}") is None


@pytest.mark.parametrize(
    "then",
    [
        "selp.b32 %r1, 1, 0, %p1; setp.eq.s32 %p0, %r1, 0; @%p0 bra again;",
        "@%p1 bra done; nanosleep.u32 20; bra again; done:",
        f"@%p1 bra done; peeled: {WAIT} not.pred %p0, %p1; @%p0 bra peeled; done:",
    ],
    ids=["through an integer", "with a sleep", "peeled"],
)
def test_a_plain_spin_does_not(then):
    assert dependence_of_ptx(f"again: {WAIT} {then}")


@pytest.mark.parametrize(("step", "may_hang"), [("%f", True), ("0f3F800000", False)])
def test_a_loop_may_hang_if_more_than_the_verdict_decides_it(step, may_hang):
    loop = f"again: add.f32 %r1, %r1, {step}; setp.lt.f32 %p0, %r1, 0f41000000; @%p0 bra again;"
    assert dependence_of_ptx("mov.b32 %r1, 0;" + loop).may_hang == may_hang
