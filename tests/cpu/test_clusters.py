"""Clusters: their registers, their barrier, and their blocks' shared memory."""

import numpy as np
import pytest
from cpu.hopper import GIVEN, run

import warpstore as ws

NEXT = "(__clusterRelativeBlockRank() + 1) % __clusterSizeInBlocks()"


def test_a_block_knows_its_place(hopper):
    body = """dim3 b = blockIdx, c = __clusterIdx(), r = __clusterRelativeBlockIdx();
      dim3 d = __clusterDim(), g = __clusterGridDimInClusters();
      unsigned all[] = {c.x, c.y, c.z, r.x, r.y, r.z, d.x, d.y, d.z, g.x, g.y, g.z,
        __clusterRelativeBlockRank(), __clusterSizeInBlocks(), __clusterDimIsSpecified(),
        __cluster_query_shared_rank(in_block(tile, 3))};
      for (int i = 0; i < 16; i++) out[16 * (b.x + 4 * b.y + 12 * b.z) + i] = all[i];"""
    out = run(hopper, body, (4, 3, 4), 1, cluster="2, 1, 2").reshape(-1, 16)
    for number, (z, y, x) in enumerate(np.ndindex(4, 3, 4)):
        place = [x // 2, y, z // 2, x % 2, 0, z % 2]
        assert out[number].tolist() == [*place, 2, 1, 2, 2, 3, 2, x % 2 + z % 2 * 2, 4, 1, 3]


@pytest.mark.parametrize("size", [1, 2, 8])
def test_blocks_read_write_and_add_in_each_other_s_memory(hopper, size):
    body = f"""int* next = in_block(tile, {NEXT});
      tile[T] = in[32 * blockIdx.x + T]; tile[64] = 0; sync_cluster();
      next[32 + T] = next[T]; atomicAdd(in_block(tile, 0) + 64, 1); sync_cluster();
      out[32 * blockIdx.x + T] = tile[32 + T] + in_block(tile, 0)[64]; sync_cluster();"""
    assert np.array_equal(run(hopper, body, 32, 32, cluster=size), GIVEN + 32 * size)


def test_a_read_before_the_barrier_is_wrong_on_some_seed(cpu):
    body = f"tile[T] = 1; out[32 * blockIdx.x + T] = in_block(tile, {NEXT})[T]; sync_cluster();"
    assert (run(cpu, body, 2, 32, cluster=2)[:64] != 1).any()


def test_the_barrier_does_not_wait_for_threads_that_have_exited(hopper):
    body = """if (T >= 40 + blockIdx.x || blockIdx.x == 2) return;
      for (int i = 0; i < 3; i++) {
        atomicAdd(out, 1); sync_cluster();
        out[1 + i] = *(volatile int*)out; sync_cluster();
      }"""
    assert run(hopper, body, 3, 96, cluster=3)[1:4].tolist() == [81, 162, 243]


def test_a_block_arrives_at_another_s_mbarrier(hopper):
    body = f"""if (!T) init(&full, 32); sync_cluster();
      in_block(tile, {NEXT})[T] = in[32 * blockIdx.x + T];
      PTX("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];"
          :: "r"(at(in_block(&full, {NEXT}))));
      wait(&full, 0); DO("fence.acq_rel.cluster;");
      out[32 * (blockIdx.x ^ 1) + T] = tile[T]; sync_cluster();"""
    assert np.array_equal(run(hopper, body, 32, 32, cluster=2), GIVEN)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("*out = *in_block(tile, 2 + n);", "in no block of the cluster"),
        ("sync_cluster(); *out = in_block(tile, 1)[256 + n]; sync_cluster();", "offset 1024 in"),
        (
            "if (!blockIdx.x) { sync_cluster(); *out = *in_block(tile, 1); }",
            "in block 1 of the cluster, which has exited",
        ),
        ('DO("barrier.cluster.wait;");', "has not arrived"),
        ('DO("barrier.cluster.arrive; barrier.cluster.arrive;");', "arrives twice"),
        ("if (blockIdx.x) sync_cluster(); else while (!*(volatile int*)out);", "deadlock"),
        (
            "load_bulk(at(in_block(tile, 1)), in, 16, at(in_block(&full, 0)));",
            "in the same block as its destination",
        ),
    ],
)
def test_a_misuse_is_an_error_with_its_line(cpu, body, cause):
    with pytest.raises(ws.KernelError, match=rf"(?s){cause}.*k\.cu:4"):
        run(cpu, body, 2, 1, cluster=2)


def test_a_grid_must_be_whole_clusters(cpu):
    with pytest.raises(ValueError, match="not whole clusters"):
        run(cpu, "", 3, 1, cluster=2)
