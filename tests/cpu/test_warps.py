"""Warp collectives, against their definitions."""

import numpy as np
import pytest

LANES = np.arange(32)
VALUES = np.random.default_rng(2).integers(-5, 5, 32, dtype="int32")


def per_lane(dev, body, rows, lanes=32):
    """What each lane of one warp gives to `put`, a row for each call."""
    source = f"""
    extern "C" __global__ void warp(const int* values, int* out) {{
      int lane = threadIdx.x, value = values[lane], row = 0;
      auto put = [&](int result) {{ out[row++ * 32 + lane] = result; }};
      {body}
    }}"""
    out = dev.zeros((rows, 32), "int32")
    dev.compile(source, "warp").launch(1, lanes, dev.asarray(VALUES), out)
    return out.numpy()


def mask_of(flags):
    return np.packbits(flags, bitorder="little").view("int32")[0]


@pytest.mark.parametrize("width", [32, 8])
def test_shuffles(dev, width):
    body = f"""
      put(__shfl_sync(~0u, lane, lane * 5 + 3, {width}));
      put(__shfl_up_sync(~0u, lane, 3, {width}));
      put(__shfl_down_sync(~0u, lane, 3, {width}));
      put(__shfl_xor_sync(~0u, lane, 9, {width}));"""
    within = LANES % width
    expected = [
        LANES - within + (LANES * 5 + 3) % width,
        np.where(within >= 3, LANES - 3, LANES),
        np.where(within + 3 < width, LANES + 3, LANES),
        np.where((LANES ^ 9) // width <= LANES // width, LANES ^ 9, LANES),
    ]
    np.testing.assert_array_equal(per_lane(dev, body, 4), expected)


def test_votes_of_two_interleaved_groups(dev):
    body = """
      unsigned mask = lane % 2 ? 0xAAAAAAAA : 0x55555555;
      put(__ballot_sync(mask, value > 0));
      put(__any_sync(mask, lane == 7));
      put(__all_sync(mask, lane != 7));
      put(__uni_sync(mask, lane == 4));"""
    odd = LANES % 2
    ballots = [mask_of((VALUES > 0) & (odd == parity)) for parity in odd]
    np.testing.assert_array_equal(per_lane(dev, body, 4), [ballots, odd, 1 - odd, odd])


def test_matches(dev):
    body = """
      int same;
      put(__match_any_sync(~0u, value));
      put(__match_any_sync(~0u, (long long)value << 32));
      put(__match_all_sync(~0u, value, &same)); put(same);
      put(__match_all_sync(~0u, 5, &same)); put(same);"""
    peers = [mask_of(value == VALUES) for value in VALUES]
    expected = [peers, peers, *([each] * 32 for each in (0, 0, -1, 1))]
    np.testing.assert_array_equal(per_lane(dev, body, 6), expected)


def test_reductions(dev):
    body = """
      put(__reduce_add_sync(~0u, value));
      put(__reduce_min_sync(~0u, value)); put(__reduce_max_sync(~0u, value));
      put(__reduce_min_sync(~0u, (unsigned)value)); put(__reduce_max_sync(~0u, (unsigned)value));
      put(__reduce_and_sync(~0u, value | 2u)); put(__reduce_or_sync(~0u, value & 13u));
      put(__reduce_xor_sync(~0u, (unsigned)value));"""
    unsigned = VALUES.view("uint32")
    expected = [VALUES.sum(), VALUES.min(), VALUES.max(), unsigned.min(), unsigned.max()]
    expected += [np.bitwise_and.reduce(VALUES | 2), np.bitwise_or.reduce(VALUES & 13)]
    expected += [np.bitwise_xor.reduce(VALUES)]
    assert (np.array(expected, "int64").astype("int32") == per_lane(dev, body, 8).T).all()


def test_lanes_that_exited_or_never_existed_are_not_waited_for(dev):
    body = "if (lane % 4 == 3) return; __syncwarp(); put(__ballot_sync(~0u, 1));"
    present = (LANES % 4 != 3) & (LANES < 20)
    np.testing.assert_array_equal(per_lane(dev, body, 1, lanes=20)[0], present * mask_of(present))


def test_elect_picks_one_lane_of_the_mask(dev):
    body = """
      int leader, elected;
      if (lane < 8) return;
      asm volatile("{ .reg .pred p; elect.sync %0|p, 0xFFFFFF00; selp.b32 %1, 1, 0, p; }"
                   : "=r"(leader), "=r"(elected));
      put(leader); put(elected);"""
    leaders, elected = per_lane(dev, body, 2)
    (chosen,) = np.flatnonzero(elected)
    assert chosen >= 8
    assert leaders[chosen] == chosen


def test_aggregating_over_the_active_lanes_counts_every_thread_once(dev):
    source = """
    extern "C" __global__ void tickets(int* counters, int* seen) {
      int lane = threadIdx.x % 32, key = threadIdx.x % 3;
      for (int round = 0; round <= threadIdx.x % 4; round++) {
        unsigned peers = __match_any_sync(__activemask(), key);
        int leader = __ffs(peers) - 1, first = 0;
        if (lane == leader) first = atomicAdd(&counters[key], __popc(peers));
        int ticket = __shfl_sync(peers, first, leader) + __popc(peers & ((1u << lane) - 1));
        seen[key * 800 + ticket]++;
      }
    }"""
    seen = dev.zeros(2400, "int32")
    dev.compile(source, "tickets").launch(10, 96, dev.zeros(3, "int32"), seen)
    assert set(seen.numpy()) == {1}
