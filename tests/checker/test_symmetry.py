"""Once a block is clean, later ones skip shared memory, but only where they cannot differ."""

import numpy as np
import pytest
from checking import Case, assert_clean
from scenarios import HEADER, OPTIONS

import warpstore as ws
from warpstore.checker import variants

# More than a GPU runs at once.
BLOCKS = {"cpu": 48}
MANY = 20_000

# The loops keep the addresses from being known before the launch.
TILE = """
    __shared__ int tile[64];
    int sum = 0;
    #pragma unroll 1
    for (int step = 0; step < 2 + (fixed > 9); ++step) {{
      tile[(T + step) % 64] = step + B;{write}
      {barrier}
      sum += tile[{index}];{read}
      __syncthreads();
    }}
    {end}
"""
STORE = "data[B * 64 + T] = sum;"
RACE = "  // RACE"


@pytest.fixture(autouse=True)
def chosen(monkeypatch):
    """Whether each variant got a second copy of the code."""
    found, instrument = [], variants.instrument

    def spy(plan, features, registers, max_inlined, guards, symmetric, **options):
        found.append(symmetric)
        return instrument(plan, features, registers, max_inlined, guards, symmetric, **options)

    monkeypatch.setattr(variants, "MIN_SYMMETRIC", 2)
    monkeypatch.setattr(variants, "instrument", spy)
    return found


@pytest.fixture
def blocks(dev):
    return BLOCKS.get(dev.name, MANY)


def tiled(dev, *, write="", barrier="__syncthreads();", index="63 - T", read="", end=STORE):
    return Case(dev, TILE.format(write=write, barrier=barrier, index=index, read=read, end=end))


def run(case, blocks, fixed=0, **options):
    return case.run(blocks, 64, fixed, words=64 * blocks, **options)


def test_both_copies_compute_the_same(dev, blocks, chosen):
    case = tiled(dev)
    assert_clean(run(case, blocks))
    assert chosen == [True]
    assert np.array_equal(case.data.numpy(), np.repeat(2 * np.arange(blocks) + 1, 64))


def test_later_blocks_do_skip_shared_memory(dev, blocks, monkeypatch):
    """A wrong proof hides the race of the last block, which shows that the second copy runs."""
    monkeypatch.setattr("warpstore.checker.analysis.plan.are_blocks_symmetric", lambda _: True)
    assert_clean(run(tiled(dev, barrier="if (B + 1 < gridDim.x) __syncthreads();"), blocks))


def test_a_race_in_shared_memory_is_counted_in_every_block(dev, blocks, chosen):
    case = tiled(dev, write=RACE, barrier="if (fixed) __syncthreads();", read=RACE)
    assert case.only(run(case, blocks), "unsynchronized").count >= blocks
    assert_clean(run(case, blocks, 1))
    assert chosen == [True]


def test_global_memory_is_checked_in_the_last_block(dev, blocks, chosen):
    end = f"data[B * 64 + (B + 1 < gridDim.x || fixed ? T : T % 32)] = sum;{RACE}"
    tiled(dev, end=end).races_until_fixed(blocks, 64, "unsynchronized", words=64 * blocks)
    assert chosen == [True]


def test_barriers_still_order_global_memory(dev, blocks, chosen):
    end = "data[B * 64 + (T + fixed) % 64] = sum; __syncthreads(); data[B * 64 + 63 - T] += 1;"
    assert_clean(run(tiled(dev, end=end), blocks))
    assert chosen == [True]


def test_bounds_of_global_memory_are_checked_in_the_last_block(dev, blocks, chosen):
    case = tiled(dev, end=f"data[B * 64 + T + !fixed] = sum;{RACE}")
    case.races_until_fixed(blocks, 64, "out-of-bounds", words=64 * blocks)
    assert chosen == [True]


def test_an_overrun_of_shared_memory_is_skipped_in_every_block(dev, blocks, chosen):
    case = tiled(dev, index="T + 100000 * !fixed * step", read=RACE)
    assert case.only(run(case, blocks), "out-of-bounds").count == 64 * blocks
    assert chosen == [True]


def test_an_uninitialized_value_that_only_the_last_block_uses(dev, blocks, chosen):
    body = """
        __shared__ int tile[128];
        tile[T * (1 + fixed) % 127] = B;
        __syncthreads();
        int value = *(volatile int*)&tile[64 + T];
        __syncthreads();
        tile[(T + fixed) % 64] = 0;
        data[B * 64 + T] = B + 1 < gridDim.x ? 0 : value + 1;
    """
    report = run(Case(dev, body), blocks)
    assert [each.kind for each in report.findings] == ["uninitialized-read"]
    assert chosen == [True]


@pytest.mark.parametrize(
    "parts",
    [
        {"barrier": "if (B + 1 < gridDim.x) __syncthreads();"},
        {"barrier": "if (!data[B]) __syncthreads();"},
        {"barrier": "if (B + 1 < gridDim.x) __syncthreads(); else __syncwarp();"},
        {"barrier": "", "index": "B + 1 < gridDim.x ? (T + step) % 64 : 63 - T"},
        {"barrier": "", "index": "(T + step + data[B]) % 64"},
    ],
    ids=["barrier", "loaded barrier", "weaker barrier", "address", "loaded address"],
)
def test_a_race_of_the_last_block_alone(dev, blocks, chosen, parts):
    case = tiled(dev, write=RACE, read=RACE, end="if (sum == 54321) data[0] = 0;", **parts)
    data = np.zeros(blocks, "int32")
    data[-1] = 32
    with ws.check(raises=False) as report:
        case.kernel.launch(blocks, 64, dev.asarray(data), 0)
    assert {each.line for f in report.findings for each in f.accesses} == case.marked
    assert chosen == [False]


def test_copies_are_symmetric_and_the_last_blocks_sources_are_checked(dev, blocks, chosen):
    body = """
        __shared__ __align__(16) int stages[4][256];
        #pragma unroll 1
        for (int step = 0; step < 3 + (fixed > 9); ++step) {
          unsigned to = __cvta_generic_to_shared(stages[step] + 4 * T);
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to),
                       "l"(data + B * 320 + 4 * T), "r"(B % 2 ? 16 : 8) : "memory");  // RACE
          asm volatile("cp.async.commit_group;" ::: "memory");
        }
        if (fixed) asm volatile("cp.async.wait_group 0;" ::: "memory");
        data[B * 320 + (B + 1 < gridDim.x && !fixed ? 256 + T : 4 * T)] = 1;  // RACE
        asm volatile("cp.async.wait_group 0;" ::: "memory");
    """
    Case(dev, body).races_until_fixed(blocks, 64, "missing-async-wait", words=320 * blocks)
    assert chosen == [True]


@pytest.mark.slow
def test_later_blocks_of_a_pipeline_multiply_and_still_order_global_memory(hopper, chosen):
    body = """
        __shared__ __align__(1024) int tile[256]; __shared__ long bars[2];
        int d[4] = {}, *own = data + 512 * B;
        own[T] = own[128 + T] = 0x01010101;
        if (T < 2) INIT(bars + T, T ? 64 : 1);
        PROXY_FENCE(); __syncthreads();
        if (!T) { EXPECT(bars, 1024); LOAD(tile, own, 1024, bars); }
        AWAIT(bars, 0);
        MULTIPLY(d, tile); wait_for_products<0>(d);
        if (T < 64) { own[256 + T] = d[0]; ARRIVE(bars + 1); return; }
        AWAIT(bars + 1, 0);
        own[256 + T] = own[192 + T] + d[3];
    """
    case, blocks = (
        Case(hopper, body, headers=[HEADER], options=OPTIONS),
        BLOCKS.get(hopper.name, 2000),
    )
    assert_clean(case.run(blocks, 128, words=512 * blocks))
    assert chosen == [True]
    assert (case.data.numpy().reshape(blocks, 8, 64)[:, 4:6] == [[32], [64]]).all()
