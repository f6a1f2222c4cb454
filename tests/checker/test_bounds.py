"""Large numbers hide no race, and a bound that is hit is in the report."""

import json

import pytest
from checking import Case, assert_clean, assert_gap
from support import run_script

import warpstore as ws
from warpstore.checker import budget, layout
from warpstore.runtime.kernel import loaded


def test_threads_that_differ_only_past_bit_20(dev):
    body = """
    if (T == 5 && B % 1024 == 3) data[fixed ? B : 0] = B;  // RACE
    """
    case = Case(dev, body)
    found = case.only(case.run(1028, 1024), "unsynchronized")
    assert {each.block[0] for each in found.accesses} == {3, 1027}


def test_a_race_after_more_barriers_than_16_bits_count(dev):
    body = """
    __shared__ int cell;
    for (int round = 0; round < 70000; ++round) {
      if (T == round % 2) cell = round;  // RACE
      if (fixed || round != 66000) __syncthreads();
    }
    if (T == 0) *data = cell;"""
    Case(dev, body).races_until_fixed(1, 2, "missing-warp-sync")


def test_a_clock_that_runs_out(dev, monkeypatch):
    packing = layout.Packing.of
    monkeypatch.setattr(
        layout.Packing, "of", lambda *sizes: packing(*sizes)._replace(time_shift=56)
    )
    body = """
    for (int round = 0; round < fixed; ++round) {
      if (T == round % 2) *data += 1;
      __syncthreads();
    }"""
    case = Case(dev, body)
    assert_clean(case.run(1, 2, 200))
    report = case.run(1, 2, 300)
    assert_gap(report, "clock")
    assert (list(report.findings), case.data.numpy()[0]) == ([], 300)


def test_shadow_memory_follows_what_is_touched_up_to_the_cap(dev):
    body = """
    data[(B * 64 + T) * fixed] = 1;
    if (B == 0 && T == 0) data[1 << 23] = 1;"""
    case, words = Case(dev, body), (1 << 23) + 1
    assert_clean(case.run(16, 64, 1, words=words, memory="1MiB"))
    assert_gap(case.run(16, 64, 4096, words=words, memory="1MiB"), "shadow memory")
    assert_clean(case.run(16, 64, 4096, words=words))


def test_a_log_that_fills_up_invents_no_race(dev):
    body = """
    for (int round = 0; round < fixed; ++round) { lock(data); data[1] += 1; unlock(data); }"""
    case = Case(dev, body)
    report = case.run(2, 1, 3000, memory="1MiB")
    assert_gap(report, "log")
    assert (list(report.findings), case.data.numpy()[1]) == ([], 6000)


def test_more_atomics_than_are_tracked_without_a_fence(dev, monkeypatch):
    monkeypatch.setattr(budget, "_OBSERVING_EVENTS", 16)
    report = Case(dev, "if (atomicAdd(data, 1) == 127) *data = 0;").run(4, 32)
    assert_gap(report, "too many atomics")
    assert not report.findings


def test_lanes_that_share_a_read_and_exit(dev):
    body = """
    data[1 + T] = *data;
    if (T >= 16) return;
    __syncwarp();
    if (T == 0 && !fixed) *data = 1;"""
    case = Case(dev, body)
    assert_clean(case.run(1, 32, 1))
    report = case.run(1, 32)
    assert report.findings or not report.complete


def test_an_instruction_that_is_not_modelled(dev):
    body = """
    if (fixed) asm volatile("discard.global.L2 [%0], 128;" :: "l"(data) : "memory");
    data[T] = 1;"""
    assert_gap(Case(dev, body).run(1, 32), "discard.global.L2 is not modelled (k.cu:")


def test_a_kernel_that_leaves_no_room_runs_unchecked(dev):
    body = """
    extern __shared__ int cells[];
    cells[T + fixed] = T; __syncthreads(); data[T] = cells[T ^ 1];"""
    case = Case(dev, body)
    assert_gap(case.run(1, 64, shared=loaded(case.kernel).function.most_shared), "no room")
    assert case.data.numpy()[:2].tolist() == [1, 0]


ENDINGS = {
    "trap": "__trap();",
    "stray": "*(volatile int*)8 = 1;",
    "hang": "while (true) { __nanosleep(1000); data[9] += relaxed(data + 8) + 1; }",
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.slow
def test_findings_survive_the_kernel(dev, ending):
    """In a process of its own, since a GPU does not survive these."""
    script = """if True:
    import json, os, sys
    import warpstore as ws
    from checking import Case
    case = Case(ws.device(), '''
    data[5] = B;
    if (B == 0) { data[1] = 1; atomicExch(data, 1); return; }
    while (!acquire(data)) {}
    data[2] = data[1];
    __threadfence_system();
    if (!fixed) {''' + sys.argv[1] + "}")
    data = ws.device().zeros(16, "int32")
    try:
        with ws.check(timeout=2) as report:
            case.kernel.launch(2, 1, data, 0)
    except ws.KernelError:
        print(json.dumps([sorted(each.kind for each in report.findings), report.complete]))
    sys.stdout.flush()
    os._exit(0)"""
    done = run_script(script, dev, ENDINGS[ending])
    assert done.stdout, done.stderr
    assert json.loads(done.stdout) == [["missing-release", "unsynchronized"], False]


def test_the_cpu_device_still_sees_a_spin_that_cannot_end(cpu):
    case = Case(cpu, "data[1 + B] = 1; __threadfence(); atomicExch(data + 9, 1); lock(data);")
    with pytest.raises(ws.KernelError, match="deadlock"):
        case.run(2, 1)


@pytest.mark.parametrize("spinners", [1, 32])
def test_the_cpu_device_still_sees_a_spin_on_a_plain_flag(cpu, spinners):
    body = """
    __syncthreads();
    if (T < fixed) while (!*(volatile int*)data) {}
    if (T == 999) *data = 1;
    if (T == 40) return;
    __syncthreads();"""
    with pytest.raises(ws.KernelError, match="deadlock"):
        Case(cpu, body).run(2, 64, spinners, timeout=20)


def test_a_relaxed_mbarrier_orders_nothing_without_fences(dev):
    if dev._runtime.backend.architecture < 90:
        pytest.skip("needs relaxed mbarrier operations")
    body = r"""
      __shared__ int value; __shared__ long long full;
      unsigned at = __cvta_generic_to_shared(&full), done = 0;
      if (T == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1;" :: "r"(at) : "memory");
      __syncthreads();
      if (T == 0) {
        value = fixed;  // RACE
        asm volatile("mbarrier.arrive.relaxed.cta.shared.b64 _, [%0];" :: "r"(at) : "memory");
      } else if (T == 32) {
        while (!done) asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.relaxed.cta.shared.b64 p, [%1], 0;"
          "selp.u32 %0, 1, 0, p; }" : "=r"(done) : "r"(at) : "memory");
        data[0] = value;  // RACE
      }"""
    case = Case(dev, body)
    case.only(case.run(1, 64), "missing-release")


def test_the_checker_s_state_follows_dynamic_memory_of_any_alignment(dev):
    body = """
      __shared__ int first; extern __shared__ __align__(1024) int staged[];
      if (T == 0) first = 1;
      int slot = T + data[256];
      staged[slot] = T;
      __syncthreads();
      data[T] = staged[255 - slot] + first;"""
    case = Case(dev, body)
    assert_clean(case.run(1, 256, shared=1024))
    assert case.data.numpy()[:256].tolist() == list(range(256, 0, -1))
