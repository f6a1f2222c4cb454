"""The bytes that `wgmma` and `wmma` access, and how long a `wgmma` reads them."""

import functools

import numpy as np
import pytest
from checking import Case, assert_clean, assert_gap
from scenarios import HEADER, OPTIONS, Scenario, Scenarios

import warpstore as ws

pytestmark = pytest.mark.slow

NO_WAIT = "missing-async-wait"
PRODUCTS = Scenarios(
    {
        "an operand is refilled": Scenario(
            NO_WAIT,
            """MULTIPLY(d, tile); // RACE
            if (fixed) wait_for_products<0>(d);
            __syncthreads();
            tile[T] = 1; // RACE
            wait_for_products<0>(d);""",
            "wgmma.wait_group",
            block=128,
        ),
        "the newest group's operand is refilled": Scenario(
            NO_WAIT,
            """MULTIPLY(d, tile);
            MULTIPLY(d, tile + 128); // RACE
            wait_for_products<1>(d); __syncthreads();
            tile[128 * !fixed + T] = 1; // RACE
            wait_for_products<0>(d);""",
            "wgmma.wait_group",
            block=128,
        ),
        "another warpgroup's operand is refilled": Scenario(
            NO_WAIT,
            """MULTIPLY(d, tile); // RACE
            wait_for_products<0>(d); if (fixed) __syncthreads();
            if (T < 64) tile[T] = 1; // RACE""",
            "each warpgroup",
            block=256,
        ),
        "a stage is released before the wait": Scenario(
            NO_WAIT,
            """if (T < 128) {
              MULTIPLY(d, tile); // RACE
              if (fixed) wait_for_products<0>(d);
              if (!T) ARRIVE(bars);
              wait_for_products<0>(d);
            } else if (T == 128) {
              AWAIT(bars, 0); EXPECT(bars + 1, 1024);
              LOAD(tile, data, 1024, bars + 1); // RACE
              AWAIT(bars + 1, 0);
            }""",
            "the release of its operands",
            block=160,
        ),
        "a stage is released through a flag before the wait": Scenario(
            NO_WAIT,
            """if (T < 128) {
              if (T < 32) for (int i = 0; i < 5; i++) __syncwarp(); // its clock runs ahead
              MULTIPLY(d, tile + 128);
              MULTIPLY(d, tile); // RACE
              if (fixed) wait_for_products<0>(d); else wait_for_products<1>(d);
              if (!T) release(data, 1);
              wait_for_products<0>(d);
            } else if (T == 128) {
              while (!acquire(data)) {}
              for (int i = 0; i < 64; i++) tile[i] = 1; // RACE
            }""",
            "the release of its operands",
            block=160,
        ),
        "an operand has not landed": Scenario(
            NO_WAIT,
            """if (!T) EXPECT(bars, 1024);
            if (!T) LOAD(tile, data, 1024, bars); // RACE
            __syncthreads(); if (fixed) AWAIT(bars, 0);
            MULTIPLY(d, tile); // RACE
            wait_for_products<0>(d); AWAIT(bars, 0);""",
            "mbarrier",
            block=128,
        ),
        "an operand lacks a proxy fence": Scenario(
            "missing-proxy-fence",
            """tile[T] = 1; // RACE
            if (fixed) PROXY_FENCE(".shared::cta");
            __syncthreads();
            MULTIPLY(d, tile); // RACE
            wait_for_products<0>(d);""",
            "shared::cta",
            block=128,
        ),
    },
    setup="int d[4] = {}; if (T < 4) INIT(bars + T, 1); PROXY_FENCE(); __syncthreads();",
)


def in_a_run(racing, before="", after=""):
    """Six products in one group, which take two hooks. The first two share a line of the tile."""
    starts = [f'START_PRODUCT(d, tile + {at}, "");' for at in (0, 64, 256, 512, 768)]
    lines = [*starts, "MULTIPLY(d, tile + 832);"]
    lines[racing] += " // RACE"
    return "\n".join([before, *lines, after, "wait_for_products<0>(d);"])


RUNS = Scenarios(
    {
        **{
            f"operand {index} is refilled": Scenario(
                NO_WAIT,
                in_a_run(
                    index,
                    after=f"""if (fixed) wait_for_products<0>(d); __syncthreads();
                    if (T < 64) tile[{at} + T] = 1; // RACE""",
                ),
                block=128,
            )
            for index, at in ((1, 64), (3, 512), (4, 768))
        },
        "the third has not landed": Scenario(
            NO_WAIT,
            in_a_run(
                2,
                before="""if (!T) EXPECT(bars, 1024);
                if (!T) LOAD(tile + 256, data, 1024, bars); // RACE
                __syncthreads(); if (fixed) AWAIT(bars, 0);""",
                after="AWAIT(bars, 0);",
            ),
            block=128,
        ),
        "the second in a line lacks a proxy fence": Scenario(
            "missing-proxy-fence",
            in_a_run(
                1,
                before="""if (T < 64) tile[64 + T] = 1; // RACE
                if (fixed) PROXY_FENCE(); __syncthreads();""",
            ),
            block=128,
        ),
        "the threads exit in the middle": Scenario(
            "missing-proxy-fence",
            """if (T < 64) tile[T] = 1; // RACE
            if (fixed) PROXY_FENCE(); __syncthreads();
            START_PRODUCT(d, tile, ""); // RACE
            PTX("{ .reg .pred p; setp.eq.u32 p, %0, 0; @p exit; }" :: "r"(fixed));
            MULTIPLY(d, tile + 256); wait_for_products<0>(d);""",
            block=128,
        ),
        "too many are in flight": Scenario(
            "",
            """MULTIPLY(d, tile);
            for (int i = 0; i < 130 + on_host; i++) MULTIPLY(d, tile + 256);
            if (fixed) wait_for_products<0>(d);
            __syncthreads(); if (!T) tile[0] = 1;
            wait_for_products<0>(d);""",
            block=128,
        ),
    },
    setup="int d[4] = {}; if (T < 4) INIT(bars + T, 1); PROXY_FENCE(); __syncthreads();",
)

CHUNKS = 1024
# Every element is 1. In a grid of many blocks, each zeroes one chunk first, and says if that
# `changed` the product. The chunks that are `written` race with it. `form` is an index of FORMS.
FOOTPRINT = f"""
  __shared__ __align__(1024) uint4 chunks[{CHUNKS}];
  a += at(chunks) >> 4 & 0x3fff, b += at(chunks) >> 4 & 0x3fff;
  #define PRODUCT(operands) PTX("wgmma.fence.sync.aligned;" \\
    "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {{%0, %1, %2, %3, %4, %5, %6, %7}}, " \\
    operands "; wgmma.commit_group.sync.aligned;" : ACCUMULATORS : "l"(a), "l"(b), "r"(ones))
  #define ACCUMULATORS "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), \\
    "+f"(d[6]), "+f"(d[7])
  const unsigned ones = 0x3c003c00;
  float d[8] = {{}};
  for (int i = T; i < {CHUNKS}; i += 128) chunks[i] = {{ones, ones, ones, ones}};
  __syncthreads(); if (!T && gridDim.x > 1) chunks[B] = {{}};
  PROXY_FENCE(); __syncthreads();
  if (form == 0) PRODUCT("%8, %9, 1, 1, 1, 0, 0");
  if (form == 1) PRODUCT("%8, %9, 1, 1, 1, 1, 0");
  if (form == 2) PRODUCT("%8, %9, 1, 1, 1, 0, 1");
  if (form == 3) PRODUCT("{{%10, %10, %10, %10}}, %9, 1, 1, 1, 1");
  __syncthreads();
  for (int i = T; i < {CHUNKS}; i += 128) if (written[i]) chunks[i] = {{}};
  PTX("wgmma.wait_group.sync.aligned %8;" : ACCUMULATORS : "n"(0));
  for (float each : d) if (each != 16) atomicOr(changed + B, 1);
"""
FORMS = ["neither transposed", "A transposed", "B transposed", "A in registers"]

FRAGMENTS = Scenarios(
    {
        "stores overlap": Scenario(
            "unsynchronized",
            """float* to = (float*)tile + T / 32 * (fixed ? 16 : 8);
            store_matrix_sync(to, sums, 32, mem_row_major); // RACE""",
        ),
        "the stores of blocks overlap": Scenario(
            "unsynchronized",
            """float* to = (float*)data + B * (fixed ? 16 : 8) * 24;
            store_matrix_sync(to, sums, 24, mem_col_major); // RACE""",
            grid=2,
            block=32,
        ),
        "another warp reads a store": Scenario(
            "unsynchronized",
            """if (T < 32) store_matrix_sync((float*)tile, sums, 16, mem_row_major); // RACE
            if (fixed) __syncthreads();
            if (T == 32) USE(tile[255]); // RACE""",
        ),
        **{
            f"a {name} load has {rows} rows of {words} words": Scenario(
                "unsynchronized",
                f"""fragment<matrix_a, 32, 8, 16, half, {name}> a;
                if (T < 32) {{
                  load_matrix_sync(a, (half*)tile, 48); // RACE
                  USE(__half_as_short(a.x[0]));
                }}
                int last = 24 * {rows - 1} + {words - 1};
                if (T == 32) tile[last + 1] = tile[last + 24] = 1;
                if (fixed) __syncthreads();
                if (T == 32) tile[last] = 1; // RACE""",
            )
            for name, rows, words in (("row_major", 32, 8), ("col_major", 16, 16))
        },
    },
    setup="""using namespace nvcuda::wmma;
    fragment<accumulator, 16, 16, 16, float> sums; fill_fragment(sums, 1); __syncthreads();""",
    headers=["mma.h"],
)


@PRODUCTS.parametrize
def test_a_product_reads_its_operands_until_a_wait(hopper, name, on_host):
    PRODUCTS.check(hopper, name, on_host)


@RUNS.parametrize
def test_each_product_of_a_run_is_checked(hopper, name, on_host):
    RUNS.check(hopper, name, on_host)


def test_a_write_behind_too_many_products_is_a_gap(hopper):
    assert_gap(RUNS.run(hopper, "too many are in flight"), "too many wgmma")


@functools.cache
def footprint_kernel(dev):
    parameters = "int* written, int* changed, int form, unsigned long a, unsigned long b"
    return Case(dev, FOOTPRINT, headers=[HEADER], parameters=parameters, options=OPTIONS).kernel


def descriptor(start, swizzle):
    leading, stride = 2048 if swizzle else 128, 1024
    return start // 16 + (leading // 16 << 16) + (stride // 16 << 32) + (swizzle << 62)


@pytest.mark.parametrize("swizzle", range(4))
@pytest.mark.parametrize("form", FORMS)
def test_a_product_races_with_exactly_the_chunks_that_change_it(hopper, form, swizzle):
    kernel, changed = footprint_kernel(hopper), hopper.zeros(CHUNKS, "int32")
    operands = FORMS.index(form), descriptor(0, swizzle), descriptor(12288, swizzle)
    kernel.launch(CHUNKS, 128, hopper.zeros(CHUNKS, "int32"), changed, *operands)
    used = changed.numpy().copy()
    assert used.sum() == (32 if form == "A in registers" else 160)

    def check(written):
        with ws.check(raises=False) as report:
            kernel.launch(1, 128, hopper.asarray(written.astype(np.int32)), changed, *operands)
        return report

    assert_clean(check(1 - used))
    assert [(each.kind, each.count) for each in check(used).findings] == [(NO_WAIT, used.sum())]


@pytest.mark.parametrize("name", FRAGMENTS.programs)
def test_a_fragment_covers_its_rows(hopper, name):
    FRAGMENTS.check(hopper, name)
