// Asynchronous instructions as macros, so that a finding has the line that uses one.
#pragma once

#include "../cpu/hopper.cuh"

#define AT(pointer) "r"(at(pointer))
#define SIGNALS ".mbarrier::complete_tx::bytes"

#define COPY(to, from) PTX("cp.async.ca.shared.global [%0], [%1], 4;" ::AT(to), "l"(from))
#define COMMIT DO("cp.async.commit_group;")
#define WAIT(newest) DO("cp.async.wait_group " #newest ";")
#define WAIT_ALL DO("cp.async.wait_all;")

#define INIT(barrier, count) PTX("mbarrier.init.shared.b64 [%0], %1;" ::AT(barrier), "r"(count))
#define INVALIDATE(barrier) PTX("mbarrier.inval.shared.b64 [%0];" ::AT(barrier))
#define ARRIVE(barrier, ...) PTX("mbarrier.arrive" __VA_ARGS__ ".shared.b64 _, [%0];" ::AT(barrier))
#define ARRIVE_AT(barrier, rank, ...) \
  PTX("mbarrier.arrive" __VA_ARGS__ ".shared::cluster.b64 _, [%0];" ::PEER(barrier, rank))
#define EXPECT(barrier, bytes) \
  PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::AT(barrier), "r"(bytes))
#define AWAIT(barrier, parity, ...)                                 \
  PTX("{ .reg .pred p; again: mbarrier.try_wait.parity" __VA_ARGS__ \
      ".shared.b64 p, [%0], %1;"                                    \
      "@!p bra again; }" ::AT(barrier),                             \
      "r"(int(parity)))

#define PROXY_FENCE(...) DO("fence.proxy.async" __VA_ARGS__ ";")
#define LOAD(to, from, bytes, barrier)                                                             \
  PTX("cp.async.bulk.shared::cluster.global" SIGNALS " [%0], [%1], %2, [%3];" ::AT(to), "l"(from), \
      "r"(bytes), AT(barrier))
#define TO_GLOBAL(opcode, suffix, to, from, bytes)              \
  PTX(opcode ".async.bulk.global.shared::cta.bulk_group" suffix \
             " [%0], [%1], %2;"                                 \
             "cp.async.bulk.commit_group;" ::"l"(to),           \
      AT(from), "r"(bytes))
#define STORE(to, from, bytes) TO_GLOBAL("cp", "", to, from, bytes)
#define REDUCE(to, from, bytes) TO_GLOBAL("cp.reduce", ".add.s32", to, from, bytes)
#define WAIT_BULK(newest, ...) DO("cp.async.bulk.wait_group" __VA_ARGS__ " " #newest ";")

#define RANK __clusterRelativeBlockRank()
#define SYNC_CLUSTER DO("barrier.cluster.arrive; barrier.cluster.wait;")
#define PEER(pointer, rank) "r"(in_cluster(pointer, rank))
#define MULTICAST(to, from, bytes, barrier, blocks)             \
  PTX("cp.async.bulk.shared::cluster.global" SIGNALS            \
      ".multicast::cluster [%0], [%1], %2, [%3], %4;" ::AT(to), \
      "l"(from), "r"(bytes), AT(barrier), "h"(short(blocks)))
#define SEND(to, from, bytes, barrier, rank)              \
  PTX("cp.async.bulk.shared::cluster.shared::cta" SIGNALS \
      " [%0], [%1], %2, [%3];" ::PEER(to, rank),          \
      AT(from), "r"(bytes), PEER(barrier, rank))

__device__ inline unsigned in_cluster(const void* shared, unsigned rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : AT(shared), "r"(rank));
  return address;
}

// Both operands are the 256 bytes at `tile`.
#define START_PRODUCT(d, tile, after)                                                              \
  PTX("wgmma.fence.sync.aligned;"                                                                  \
      "wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {%0, %1, %2, %3}, %4, %4, 1;" after : "+r"( \
          d[0]),                                                                                   \
      "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "l"((at(tile) >> 4 & 0x3FFFul) | 8 << 16))
#define MULTIPLY(d, tile) START_PRODUCT(d, tile, "wgmma.commit_group.sync.aligned;")
