"""Bulk copies, tensor copies and matrix fragments are checked against their bounds too."""

import pytest
from checking import Case, assert_clean

import warpstore as ws

pytestmark = pytest.mark.slow

# Three rounds of a copy, of which the second starts at the words FROM and TO.
BULK_LOAD = r"""
    __shared__ __align__(16) int tile[64]; __shared__ long long full;
    unsigned at = __cvta_generic_to_shared(&full);
    if (T == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1;" :: "r"(at) : "memory");
    for (int round = 0; round < 3; ++round) {
      asm volatile("fence.proxy.async;" ::: "memory"); __syncthreads();
      unsigned to = __cvta_generic_to_shared(tile + round % 2 * (TO)), done = 0;
      if (T == 0) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 256;" :: "r"(at) : "memory");
        COPY(to, data + 64 + round % 2 * (FROM), at);  // RACE
      }
      while (!done) asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(done) : "r"(at), "r"(round % 2) : "memory");
      data[T] += tile[T];
    }"""
COPY = r"""#define COPY(to, from, at) asm volatile( \
  "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];" \
  :: "r"(to), "l"(from), "r"(at) : "memory")
"""


@pytest.mark.parametrize(
    ("to", "origin", "space"), [(0, "fixed", "global"), ("fixed", 0, "shared")]
)
def test_a_bulk_load(hopper, to, origin, space):
    case = Case(hopper, BULK_LOAD, before=f"{COPY}#define TO {to}\n#define FROM {origin}")
    assert_clean(case.run(1, 64, 0, words=128))
    assert case.only(case.run(1, 64, 4, words=128, timeout=20), "out-of-bounds").space == space


def test_a_bulk_store(hopper):
    body = r"""
    __shared__ __align__(16) int tile[64];
    tile[T] = 1; asm volatile("fence.proxy.async;" ::: "memory"); __syncthreads();
    unsigned from = __cvta_generic_to_shared(tile);
    if (T) return;
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
      :: "l"(data), "r"(from), "r"(fixed) : "memory");  // RACE
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");"""
    case = Case(hopper, body)
    assert_clean(case.run(1, 64, 240, words=60))
    assert case.data.numpy().sum() == 60
    assert case.only(case.run(1, 64, 256, words=60), "out-of-bounds").space == "global"


def test_a_fragment_ends_with_its_last_row(hopper):
    body = """
    using namespace nvcuda::wmma;
    fragment<accumulator, 16, 16, 16, int> sums;
    load_matrix_sync(sums, data + 256, fixed, mem_row_major);  // RACE
    store_matrix_sync(data, sums, 16, mem_row_major);"""
    case = Case(hopper, body, headers=["mma.h"])
    assert_clean(case.run(1, 32, 24, words=256 + 15 * 24 + 16))
    case.only(case.run(1, 32, 24, words=256 + 15 * 24 + 15), "out-of-bounds")


def test_a_skipped_multicast_releases_every_block(hopper):
    source = r"""__global__ void __cluster_dims__(2) k(int* data, int first) {
    __shared__ __align__(16) int tile[64]; __shared__ long long full;
    unsigned at = __cvta_generic_to_shared(&full), to = __cvta_generic_to_shared(tile), done = 0;
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" :: "r"(at) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 256;" :: "r"(at) : "memory");
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    if (!blockIdx.x) asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], 256, [%2], %3;" :: "r"(to), "l"(data + first), "r"(at), "h"(short(3)));
    while (!done) asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
      : "=r"(done) : "r"(at) : "memory");
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }"""
    kernel, data = hopper.compile(source, "k"), hopper.zeros(64, "int32")
    for first, kinds in (0, []), (4, ["out-of-bounds"]):
        with ws.check(raises=False, timeout=20) as report:
            kernel.launch(2, 1, data, first)
        assert ([each.kind for each in report.findings], report.gaps) == (kinds, [])
