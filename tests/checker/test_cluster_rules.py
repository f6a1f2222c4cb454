"""Clusters: their scope, and what their blocks do in each other's shared memory."""

import pytest
from checking import assert_gap
from scenarios import Scenario, Scenarios

pytestmark = pytest.mark.slow

NO_WAIT, NOT_RUNNING = "missing-async-wait", "out-of-bounds"
SETUP = """if (T < 4) INIT(bars + T, 1);
  int next = (RANK + 1) % 3, *peer = in_block(tile, next);
  PROXY_FENCE(); SYNC_CLUSTER;"""


def in_cluster(kind, body, advice="", grid=3, block=32):
    return Scenario(kind, f"{body}\nSYNC_CLUSTER;", advice, grid, block)


PEERS = Scenarios(
    {
        "a block's barrier does not cover a peer": in_cluster(
            "unsynchronized",
            """peer[T] = 1; // RACE
            __syncthreads(); if (fixed) SYNC_CLUSTER;
            USE(tile[T]); // RACE""",
            grid=6,
        ),
        "the cluster's barrier does not cover another cluster": in_cluster(
            "unsynchronized",
            """if (!B) data[T] = 1; // RACE
            SYNC_CLUSTER;
            if (B == 3 - fixed) USE(data[T]); // RACE""",
            grid=6,
        ),
        "a write lies between the arrival and the wait": in_cluster(
            "unsynchronized",
            """if (!fixed) DO("barrier.cluster.arrive;");
            tile[T] = 1; // RACE
            if (fixed) DO("barrier.cluster.arrive;");
            DO("barrier.cluster.wait;");
            USE(peer[T]); // RACE""",
        ),
        "an atomic in a peer has the block's scope": in_cluster(
            "narrow-scope",
            """int* counter = in_block(tile, 0);
            if (fixed) PTX("red.cluster.add.s32 [%0], 1;" :: "l"(counter));
            else PTX("red.cta.add.s32 [%0], 1;" :: "l"(counter)); // RACE""",
        ),
        "an atomic in global memory has the cluster's scope": in_cluster(
            "narrow-scope",
            """PTX("red.cluster.add.s32 [%0], 1;" :: "l"(data + B / 3 * fixed)); // RACE""",
            grid=6,
        ),
        "a remote arrival has the block's scope": in_cluster(
            "narrow-scope",
            """if (T) return;
            peer[0] = 1; // RACE
            if (fixed) ARRIVE_AT(bars, next, ".release.cluster"); else ARRIVE_AT(bars, next);
            AWAIT(bars, 0, ".acquire.cluster");
            USE(tile[0]); // RACE""",
        ),
        "the wait for a remote arrival has the block's scope": in_cluster(
            "narrow-scope",
            """if (T) return;
            peer[0] = 1; // RACE
            ARRIVE_AT(bars, next, ".release.cluster");
            if (fixed) AWAIT(bars, 0, ".acquire.cluster"); else AWAIT(bars, 0);
            USE(tile[0]); // RACE""",
        ),
        "one lane releases what its warp read in a peer": in_cluster(
            "unsynchronized",
            """USE(peer[T]); // RACE
            if (fixed) __syncwarp();
            if (!T) ARRIVE_AT(bars, next);
            AWAIT(bars, 0);
            tile[T] = 1; // RACE""",
        ),
        "a block passes on what it acquired from a peer": in_cluster(
            "",
            """if (!T) {
              peer[0] = 1; ARRIVE_AT(bars, next, ".release.cluster");
              AWAIT(bars, 0, ".acquire.cluster"); ARRIVE(bars + 1);
            }
            AWAIT(bars + 1, 0); USE(tile[0]);""",
        ),
        "a multicast is not waited for": in_cluster(
            NO_WAIT,
            """if (!T && RANK) EXPECT(bars, 2048);
            SYNC_CLUSTER;
            if (!T && !RANK) MULTICAST(tile, data, 2048, bars, 6); // RACE
            SYNC_CLUSTER; if (RANK == 1 || (RANK && fixed)) AWAIT(bars, 0);
            USE(tile[T]); // RACE
            if (RANK) AWAIT(bars, 0);""",
            "mbarrier",
        ),
        "a multicast overwrites what a peer reads": in_cluster(
            "unsynchronized",
            """_Pragma("unroll 1") for (int round = 0; round < 2; round++) {
              if (!T) EXPECT(bars, 2048);
              if (!T && !RANK) MULTICAST(tile, data, 2048, bars, 7); // RACE
              AWAIT(bars, round); SYNC_CLUSTER;
              if (RANK == 2) USE(tile[T]); // RACE
              __syncthreads(); if (fixed) SYNC_CLUSTER;
            }""",
        ),
        "an st.async is not waited for": in_cluster(
            NO_WAIT,
            """if (!T) EXPECT(bars, 128);
            PTX("st.async.shared::cluster" SIGNALS ".b32 [%0], 1, [%1];" // RACE
                :: PEER(tile + T, next), PEER(bars, next));
            SYNC_CLUSTER; if (fixed) AWAIT(bars, 0, ".acquire.cluster");
            USE(tile[T ^ 1]); // RACE
            AWAIT(bars, 0);""",
            "mbarrier",
        ),
        "a copy to a peer lacks a proxy fence": in_cluster(
            "missing-proxy-fence",
            """if (!T) EXPECT(bars, 128);
            tile[T] = 1; // RACE
            if (fixed) PROXY_FENCE();
            __syncthreads();
            if (!T) SEND(tile + 32, tile, 128, bars, next); // RACE
            AWAIT(bars, 0); USE(tile[32 + T]);""",
        ),
        "the source of a copy to a peer is overwritten": in_cluster(
            NO_WAIT,
            """if (!T) EXPECT(bars, 128);
            if (!T) SEND(tile + 32, tile, 128, bars, next); // RACE
            AWAIT(bars, 0); __syncthreads(); if (fixed) SYNC_CLUSTER;
            tile[T] = 1; // RACE""",
        ),
        "a remote arrival does not widen a block's fence": in_cluster(
            "narrow-scope",
            """if (!B && !T) {
              data[0] = 1; // RACE
              DO("fence.sc.cta;"); ARRIVE_AT(bars, 1, ".release.cluster");
            } else if (B == 1 && !T) {
              AWAIT(bars, 0, ".acquire.cluster"); if (fixed) DO("fence.sc.cta;");
              atomicExch(data + 1, 1);
            } else if (B == 1 && T == 32) {
              while (!relaxed(data + 1)) {}
              DO("fence.sc.cta;");
              USE(data[0]); // RACE
            }""",
            block=64,
        ),
    },
    setup=SETUP,
    cluster=3,
)
LIFETIMES = Scenarios(
    {
        "a peer has not started": Scenario(
            NOT_RUNNING,
            """if (fixed) SYNC_CLUSTER;
            in_block(spare, RANK ^ 1)[T] = 1; // RACE
            SYNC_CLUSTER;""",
            "sync the cluster",
            grid=(2, 2),
        ),
        "a peer has exited": Scenario(
            NOT_RUNNING,
            """SYNC_CLUSTER;
            if (B == 3 && blockIdx.y == 3) USE(in_block(tile, 0)[T]); // RACE
            if (fixed) SYNC_CLUSTER;""",
            "before that exits",
            grid=(4, 4),
        ),
        "a peer has exited before an arrival at its mbarrier": Scenario(
            NOT_RUNNING,
            """if (!T) INIT(bars, 1);
            SYNC_CLUSTER;
            if (!T) ARRIVE_AT(bars, RANK ^ 1); // RACE
            if (fixed) AWAIT(bars, 0);""",
            grid=(2, 2),
        ),
        **{
            f"a peer waits for only lane {lane} before it exits": Scenario(
                NOT_RUNNING,
                f"""if (!T) INIT(bars, 1);
                SYNC_CLUSTER;
                if (T < 2) in_block(spare, RANK ^ 1)[T] = 1; // RACE
                if (fixed) __syncwarp();
                if (T == {lane}) ARRIVE_AT(bars, RANK ^ 1, ".release.cluster");
                AWAIT(bars, 0, ".acquire.cluster");""",
                grid=(2, 2),
            )
            for lane in (0, 1)
        },
        "two blocks write to a third": Scenario(
            "unsynchronized",
            """SYNC_CLUSTER;
            if (B == 3 && blockIdx.y == 4) in_block(tile, 0)[T] = 1; // RACE
            if (fixed) SYNC_CLUSTER;
            if (B == 2 && blockIdx.y == 5) in_block(tile, 0)[T] = 2; // RACE
            SYNC_CLUSTER;""",
            grid=(4, 6),
        ),
        "a flag keeps a peer from exiting": Scenario(
            "",
            """SYNC_CLUSTER;
            if (RANK == 1) { USE(in_block(tile, 0)[0]); release(data, 1); }
            if (!RANK) while (!acquire(data)) {}""",
            grid=(2, 2),
            block=1,
        ),
    },
    setup="__shared__ int spare[64];",
    cluster="2, 2",
)


@PEERS.parametrize
def test_peers_race_until_the_cluster_orders_them(hopper, name, on_host):
    PEERS.check(hopper, name, on_host)


@pytest.mark.parametrize(
    "name", [n for n, e in LIFETIMES.programs.items() if e.kind == NOT_RUNNING]
)
def test_a_peer_must_be_running(hopper, name):
    LIFETIMES.check(hopper, name)


@pytest.mark.parametrize("on_host", [False, True])
def test_a_finding_has_the_indices_of_its_blocks(hopper, on_host):
    finding = LIFETIMES.check(hopper, "two blocks write to a third", on_host)
    assert {each.block for each in finding.accesses} == {(3, 4, 0), (2, 5, 0)}
    assert finding.buffer == "tile"


def test_an_exit_that_only_atomics_delay_is_a_gap(hopper):
    report = LIFETIMES.run(hopper, "a flag keeps a peer from exiting")
    assert_gap(report, "only atomics may ensure that a block runs")


def test_a_start_that_only_atomics_may_precede_is_a_gap(hopper):
    report = LIFETIMES.run(hopper, "a peer has not started", on_host=True)
    assert_gap(report, "only atomics may ensure that a block runs")
