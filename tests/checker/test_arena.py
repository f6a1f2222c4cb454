"""The checker's state in global memory: when it is used, how it is reused, and its limits."""

import pytest
from checking import Case, assert_clean, assert_gap
from scenarios import Scenario, Scenarios

import warpstore as ws
from warpstore.checker import spare_memory
from warpstore.runtime.kernel import loaded

PIPELINE, MANY_BLOCKS = "a long pipeline", "more blocks than are resident"
THREE_TIMES = "lanes read at three unordered times"
LIMITS = Scenarios(
    {
        PIPELINE: Scenario(
            "unsynchronized",
            """long *full = bars, *empty = bars + 2;
            if (T < 2) { INIT(full + T, 1); INIT(empty + T, 32); }
            PROXY_FENCE(); __syncthreads();
            _Pragma("unroll 1") for (int round = 0; round < 3000; round++) {
              int stage = round % 2, parity = round / 2 % 2;
              if (T == 32) {
                AWAIT(empty + stage, !parity); EXPECT(full + stage, 1024);
                LOAD(tile + 256 * stage, data, 1024, full + stage); // RACE
              } else if (T < 32) {
                bool is_early = !fixed && round == 2990;
                AWAIT(full + stage, parity); if (is_early) ARRIVE(empty + stage);
                USE(tile[256 * stage + T]); // RACE
                if (!is_early) ARRIVE(empty + stage);
              }
            }""",
        ),
        MANY_BLOCKS: Scenario(
            "missing-async-wait",
            """if (!T) { INIT(bars, 1); EXPECT(bars, 1040); }
            PROXY_FENCE(); __syncthreads();
            if (!T) LOAD(tile, data, 1040, bars); // RACE
            if (fixed || B != 999) AWAIT(bars, 0);
            USE(tile[256 + T]); // RACE
            AWAIT(bars, 0); __syncthreads(); tile[T] = 1;""",
            grid=1000,
            block=2,
        ),
        "too many mbarriers": Scenario(
            "",
            """long* many = (long*)tile;
            if (!T) for (int i = 0; i < 129 - fixed; i++) INIT(many + i, 1);""",
        ),
        THREE_TIMES: Scenario(
            "unsynchronized",
            """if (!T) { INIT(bars, 3); INIT(bars + 1, 1000); }
            __syncthreads();
            if (T < 3) {
              _Pragma("unroll 1") for (int i = 0; i < T; i++) ARRIVE(bars + 1);
              if (T == 2 && !fixed) ARRIVE(bars);
              USE(tile[0]); // RACE
              if (T < 2 || fixed) ARRIVE(bars);
            }
            if (T == 32) { AWAIT(bars, 0); tile[0] = 1; } // RACE
            """,
        ),
        "a pair follows more events than the log takes": Scenario(
            "",
            """if (!T) INIT(bars, 64);
            __syncthreads();
            _Pragma("unroll 1") for (int round = 0; round < 1000; round++) {
              ARRIVE(bars); AWAIT(bars, round % 2);
            }
            tile[T] = 1; USE(tile[T ^ 32 * !fixed]);""",
        ),
    }
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("on_host", [False, True])
def test_a_long_pipeline_needs_little_memory(hopper, on_host):
    assert_clean(LIMITS.run(hopper, PIPELINE, fixed=1, on_host=on_host, memory="4MiB"))


@pytest.mark.parametrize("name", [PIPELINE, MANY_BLOCKS, THREE_TIMES])
def test_a_late_race_is_found(hopper, name):
    LIMITS.check(hopper, name)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("too many mbarriers", "more than 128 mbarriers"),
        ("a pair follows more events than the log takes", "too many barriers and waits"),
    ],
)
def test_a_limit_leaves_a_gap_and_no_finding(hopper, name, words):
    LIMITS.check(hopper, name, on_host=True)
    report = LIMITS.run(hopper, name, on_host=True)
    assert_gap(report, words)
    assert not report.findings


@pytest.mark.parametrize(
    "sync",
    ["__syncthreads()", 'asm volatile("bar.sync 1, 128;" ::: "memory")'],
    ids=["block", "named"],
)
def test_a_kernel_that_leaves_under_a_kib_of_shared_memory(dev, sync):
    body = f"""
    extern __shared__ int cells[];
    int* last = cells + 10000;
    last[T] = T; // RACE
    if (fixed) {sync};
    data[256 * B + T] = last[T ^ 1]; // RACE
    """
    case = Case(dev, body)
    shared = loaded(case.kernel).function.most_shared - 768
    case.races_until_fixed(3, 128, "missing-warp-sync", shared=shared)
    assert case.data.numpy()[512:516].tolist() == [1, 0, 3, 2]
    assert_gap(case.run(3, 128, 1, shared=shared, memory="1MiB"), "raise the memory option")


def test_a_workspace_is_reused_until_the_check_ends(dev):
    if dev.name == "cpu":
        pytest.skip("needs a GPU")
    case, kept = Case(dev, "data[data[4095] + T % (fixed ? 32 : 16)] = T;  // RACE\n"), []
    with ws.check(raises=False) as report:
        for fixed in (1, 1, 0, 1):
            case.kernel.launch(1, 32, dev.zeros(4096, "int32"), fixed)
            kept += [each.address for each in spare_memory._kept.values()]
    case.only(report, "missing-warp-sync")
    assert (len(kept), len(set(kept)), spare_memory._kept) == (4, 1, {})
