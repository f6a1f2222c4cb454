// The PTX of asynchronous copies, mbarriers, clusters and `wgmma`, for the tests beside this file.
#pragma once

#define PTX(...) asm volatile(__VA_ARGS__ : "memory")
#define DO(text) asm volatile(text::: "memory")
#define T threadIdx.x

__device__ inline unsigned at(const void* shared) { return __cvta_generic_to_shared(shared); }

template <class Type>
__device__ Type* in_block(Type* shared, unsigned rank) {
  return (Type*)__cluster_map_shared_rank(shared, rank);
}

__device__ inline void sync_cluster() { DO("barrier.cluster.arrive; barrier.cluster.wait;"); }

__device__ inline void init(long* barrier, int count) {
  PTX("mbarrier.init.shared.b64 [%0], %1; fence.proxy.async;" ::"r"(at(barrier)), "r"(count));
}

__device__ inline void expect(long* barrier, int bytes) {
  PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(at(barrier)), "r"(bytes));
}

__device__ inline void wait(long* barrier, int parity) {
  PTX("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1;"
      "@!p bra again; }" ::"r"(at(barrier)),
      "r"(parity));
}

__device__ inline void copy_word(int* shared, const int* global) {
  PTX("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(at(shared)), "l"(global));
}

__device__ inline void load_bulk(unsigned target, const int* global, int bytes, unsigned barrier) {
  PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(global), "r"(bytes), "r"(barrier));
}

__device__ inline void store_bulk(int* global, const int* shared, int bytes) {
  PTX("fence.proxy.async; cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
      "cp.async.bulk.commit_group;" ::"l"(global),
      "r"(at(shared)), "r"(bytes));
}

// Adds the product of two 8-bit tiles to `d`. Every group of A's rows is the 256 bytes at `tile`.
__device__ inline void multiply(int (&d)[4], const void* tile) {
  PTX("wgmma.fence.sync.aligned;"
      "wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {%0, %1, %2, %3}, %4, %4, 1;"
      "wgmma.commit_group.sync.aligned;" : "+r"(d[0]),
      "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "l"((at(tile) >> 4 & 0x3FFFul) | 8 << 16));
}

template <int newest>
__device__ void wait_for_products(int (&d)[4]) {
  PTX("wgmma.wait_group.sync.aligned %4;" : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]),
      "+r"(d[3]) : "n"(newest));
}
