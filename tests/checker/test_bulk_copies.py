"""Bulk copies and reductions: their groups, their mbarriers, and the fences of their proxy."""

import pytest
from scenarios import Scenario, Scenarios

import warpstore as ws

NO_WAIT, NO_FENCE = "missing-async-wait", "missing-proxy-fence"
SETUP = "if (T < 4) INIT(bars + T, 1); PROXY_FENCE(); __syncthreads();"


def of_both_sizes(programs):
    """Repeat programs for whole KiB of shared memory, which the device checks in another way."""
    return {
        f"{name}, {nbytes} bytes": each._replace(body=f"const int bytes = {nbytes}; {each.body}")
        for name, each in programs.items()
        for nbytes in (256, 2048)
    }


WAITS = {
    "a load's target is read at the wrong parity": Scenario(
        NO_WAIT,
        """if (!T && fixed) EXPECT(bars, bytes);
        if (!T) LOAD(tile, data, bytes, bars); // RACE
        AWAIT(bars, !fixed);
        USE(tile[T]); // RACE
        __syncthreads(); if (!T && !fixed) EXPECT(bars, bytes);
        AWAIT(bars, 0);""",
        "parity",
    ),
    "a load's target is refilled while it is read": Scenario(
        "unsynchronized",
        """if (!T) { EXPECT(bars, bytes); LOAD(tile, data, bytes, bars); }
        AWAIT(bars, 0); __syncthreads();
        if (T >= 32) USE(tile[T]); // RACE
        if (fixed) __syncthreads();
        if (!T) EXPECT(bars, bytes);
        if (!T) LOAD(tile, data, bytes, bars); // RACE
        AWAIT(bars, 1);""",
    ),
    "an old load is not waited for, though many later ones are": Scenario(
        NO_WAIT,
        """if (T) return;
        EXPECT(bars, bytes);
        LOAD(tile, data, bytes, bars); // RACE
        _Pragma("unroll 1") for (int round = 0; round < 20; round++) {
          EXPECT(bars + 1, 16); LOAD(tile + 512, data, 16, bars + 1); AWAIT(bars + 1, round % 2);
        }
        if (fixed) AWAIT(bars, 0);
        USE(tile[0]); // RACE
        AWAIT(bars, 0);""",
        "mbarrier",
    ),
    "a load orders what it overwrote, though its issuer does not arrive": Scenario(
        "",
        """if (!T) { tile[0] = 1; PROXY_FENCE(); ARRIVE(bars); }
        if (T == 32) { AWAIT(bars, 0); LOAD(tile, data, bytes, bars + 1); }
        if (T == 64) { EXPECT(bars + 1, bytes); AWAIT(bars + 1, 0); USE(tile[0]); }""",
        block=96,
    ),
    "a store's source is overwritten": Scenario(
        NO_WAIT,
        """if (!T) STORE(data, tile, bytes); // RACE
        if (fixed) WAIT_BULK(0, ".read");
        __syncthreads();
        tile[T] = 1; // RACE
        WAIT_BULK(0);""",
        "wait_group.read cover",
    ),
    "a store's source is loaded into": Scenario(
        NO_WAIT,
        """if (T) return;
        STORE(data, tile, bytes); // RACE
        STORE(data + 1024, tile + 512, bytes); WAIT_BULK(2, ".read");
        if (fixed) WAIT_BULK(1, ".read");
        EXPECT(bars, bytes);
        LOAD(tile, data + 2048, bytes, bars); // RACE
        AWAIT(bars, 0); WAIT_BULK(0);""",
        "wait_group.read cover",
    ),
    "a store's source lacks a proxy fence": Scenario(
        NO_FENCE,
        """tile[T] = 1; // RACE
        if (fixed) PROXY_FENCE(".shared::cta");
        __syncthreads();
        if (!T) STORE(data, tile, bytes); // RACE
        WAIT_BULK(0);""",
        "fence.proxy.async.shared::cta",
    ),
}
STORES = {
    "a load's source is overwritten": Scenario(
        NO_WAIT,
        """if (!T) EXPECT(bars, 256);
        if (!T) LOAD(tile, data, 256, bars); // RACE
        __syncthreads(); if (fixed) AWAIT(bars, 0);
        data[T] = 1; // RACE
        AWAIT(bars, 0);""",
        "mbarrier",
    ),
    "a phase expects too few bytes": Scenario(
        NO_WAIT,
        """if (!T) EXPECT(bars, 16 + 16 * fixed);
        if (!T) LOAD(tile, data, 16, bars);
        if (!T) LOAD(tile + 4, data, 16, bars); // RACE
        __syncthreads(); AWAIT(bars, 0);
        USE(tile[T % 8]); // RACE
        __syncthreads();
        if (!T && !fixed) { EXPECT(bars, 16); AWAIT(bars, 1); }""",
        "bytes",
    ),
    "a second copy may end the first one's phase": Scenario(
        NO_WAIT,
        """EXPECT(bars, 16 + 16 * fixed); LOAD(tile, data, 16, bars);
        LOAD(tile + 4, data, 16, bars); // RACE
        AWAIT(bars, 0); USE(tile[0]);
        if (!fixed) { EXPECT(bars, 16); AWAIT(bars, 1); }""",
        "the bytes of all its copies",
        block=1,
    ),
    "a store's target is read once only its source is free": Scenario(
        NO_WAIT,
        """if (!T) STORE(data, tile, 256); // RACE
        WAIT_BULK(0, ".read"); if (fixed) WAIT_BULK(0);
        __syncthreads();
        USE(data[T]); // RACE
        WAIT_BULK(0);""",
        "bulk.wait_group cover",
    ),
    "a flag is set once only a store's source is free": Scenario(
        NO_WAIT,
        """if (!B) {
          STORE(data, tile, 256); // RACE
          WAIT_BULK(0, ".read"); if (fixed) WAIT_BULK(0);
          release(data + 64, 1); WAIT_BULK(0);
        } else {
          while (!acquire(data + 64)) {}
          USE(data[63]); // RACE
        }""",
        "bulk.wait_group cover",
        grid=2,
        block=1,
    ),
    "a flag is set before a load has read its source": Scenario(
        NO_WAIT,
        """if (!B) {
          EXPECT(bars, 256);
          LOAD(tile, data, 256, bars); // RACE
          if (fixed) AWAIT(bars, 0);
          release(data + 64, 1); AWAIT(bars, 0);
        } else {
          while (!acquire(data + 64)) {}
          data[63] = 1; // RACE
        }""",
        "mbarrier",
        grid=2,
        block=1,
    ),
    "two stores of one thread overlap": Scenario(
        NO_WAIT,
        """STORE(data, tile, 256); // RACE
        WAIT_BULK(0, ".read"); if (fixed) WAIT_BULK(0);
        STORE(data + 60, tile, 256); // RACE
        WAIT_BULK(0);""",
        "bulk.wait_group cover",
        block=1,
    ),
    "the stores of blocks overlap": Scenario(
        "unsynchronized",
        """if (!T) STORE(data + (fixed ? 64 : 60) * B, tile, 256); // RACE
        WAIT_BULK(0);""",
        grid=3,
    ),
    "reductions and atomics commute": Scenario(
        "",
        "if (T % 32) atomicAdd(data + T, 1); else REDUCE(data, tile, 256); WAIT_BULK(0);",
        grid=5,
    ),
    "a reduction's target is read": Scenario(
        NO_WAIT,
        """if (!T) REDUCE(data, tile, 256); // RACE
        if (fixed) WAIT_BULK(0);
        __syncthreads();
        USE(data[T]); // RACE
        WAIT_BULK(0);""",
        "bulk.wait_group cover",
    ),
}
FENCES = {
    "the fence is for global memory": Scenario(
        NO_FENCE,
        """tile[T] = 1; // RACE
        PROXY_FENCE(".global"); if (fixed) PROXY_FENCE();
        __syncthreads();
        if (!T) STORE(data, tile, 256); // RACE
        WAIT_BULK(0);""",
        "shared::cta",
    ),
    "the fence is for shared memory": Scenario(
        NO_FENCE,
        """data[T] = 1; // RACE
        PROXY_FENCE(".shared::cta"); if (fixed) PROXY_FENCE(".global");
        __syncthreads(); if (!T) EXPECT(bars, 256);
        if (!T) LOAD(tile, data, 256, bars); // RACE
        AWAIT(bars, 0);""",
        "fence.proxy.async.global",
    ),
    "the fence precedes the write": Scenario(
        NO_FENCE,
        """PROXY_FENCE();
        tile[0] = 1; // RACE
        if (fixed) PROXY_FENCE();
        STORE(data, tile, 256); // RACE
        PROXY_FENCE(); WAIT_BULK(0);""",
        block=1,
    ),
    "the issuer fences before the barrier": Scenario(
        NO_FENCE,
        """if (T >= 32) tile[T] = 1; // RACE
        if (!T) PROXY_FENCE();
        __syncthreads(); if (!T && fixed) PROXY_FENCE();
        if (!T) STORE(data, tile, 256); // RACE
        WAIT_BULK(0);""",
    ),
    "the writer fences after the barrier": Scenario(
        NO_FENCE,
        """if (T >= 32) tile[T] = 1; // RACE
        __syncthreads(); if (T >= 32) PROXY_FENCE();
        if (fixed) __syncthreads();
        if (!T) STORE(data, tile, 256); // RACE
        WAIT_BULK(0);""",
    ),
    "the writer has fenced many times since": Scenario(
        NO_FENCE,
        """if (T == 32) {
          tile[0] = 1; // RACE
          if (fixed) PROXY_FENCE();
          ARRIVE(bars);
          _Pragma("unroll 1") for (int i = 0; i < 20; i++) PROXY_FENCE();
        } else if (!T) {
          __nanosleep(100000); AWAIT(bars, 0);
          STORE(data, tile, 256); // RACE
          WAIT_BULK(0);
        }""",
    ),
    "only one lane fences": Scenario(
        NO_FENCE,
        """if (T >= 32) tile[T] = 1; // RACE
        if (fixed) __syncwarp();
        if (T == 32) PROXY_FENCE();
        __syncthreads();
        if (!T) STORE(data, tile, 256); // RACE
        WAIT_BULK(0);""",
    ),
    "the fence precedes the wait for a cp.async": Scenario(
        NO_FENCE,
        """COPY(tile + T, data + 64 + T); // RACE
        PROXY_FENCE(); WAIT_ALL; if (fixed) PROXY_FENCE();
        __syncthreads();
        if (!T) STORE(data, tile, 256); // RACE
        WAIT_BULK(0);""",
    ),
    "a third thread's fence reaches the issuer through a flag": Scenario(
        NO_FENCE,
        """if (T == 64) tile[0] = 1; // RACE
        __syncthreads();
        if (T == 32) { if (fixed) PROXY_FENCE(); release(data + 64, 1); }
        if (T) return;
        while (!acquire(data + 64)) {}
        STORE(data, tile, 256); // RACE
        WAIT_BULK(0);""",
        block=96,
    ),
    "many blocks fence before they write what the last one loads": Scenario(
        NO_FENCE,
        """PROXY_FENCE();
        if (B < 31) data[32 * B + T] = 1; // RACE
        if (fixed) PROXY_FENCE();
        release(data + 1024, 1); if (B < 31 || T) return;
        while (acquire(data + 1024) < 1024) {}
        EXPECT(bars, 4096);
        LOAD(tile, data, 4096, bars); // RACE
        AWAIT(bars, 0);""",
        grid=32,
        block=32,
    ),
    **{
        f"a flag leads to a load, and {who} must fence": Scenario(
            NO_FENCE,
            f"""if (!B) data[T] = 1; // RACE
            if (B && !T) while (acquire(data + 64) < B) {{}}
            __syncthreads(); if (fixed && B == {block} && !T) PROXY_FENCE(".global");
            if (B < 2 && !T) release(data + 64, 1);
            if (B < 2 || T) return;
            EXPECT(bars, 256);
            LOAD(tile, data, 256, bars); // RACE
            AWAIT(bars, 0);""",
            "fence.proxy.async.global",
            grid=3,
        )
        for who, block in (("the writer", 0), ("a block between", 1), ("the reader", 2))
    },
}
GROUPS = Scenarios(of_both_sizes(WAITS) | STORES, setup=SETUP)
PROXIES = Scenarios(FENCES, setup=SETUP)


@GROUPS.parametrize
def test_a_bulk_copy_races_until_it_is_waited_for(hopper, name, on_host):
    GROUPS.check(hopper, name, on_host)


@pytest.mark.slow
@PROXIES.parametrize
def test_a_proxy_fence_must_lie_between_the_write_and_the_copy(hopper, name, on_host):
    PROXIES.check(hopper, name, on_host)


def test_a_fence_that_leaves_its_ring_during_the_search_is_no_finding(cpu):
    for seed in range(40):
        PROXIES.check(ws.device("cpu", seed=seed), "the writer has fenced many times since")
