// C = A B^T in fp16 for Hopper: persistent blocks of one producer and two consumer warpgroups.
// Sizes divide evenly.
//
// - A consumer's wait at `full` pairs with the completion of the stage's two tensor copies.
// - The producer's wait at `empty` pairs with an arrival from each consumer warp, made once its
//   products have finished reading the stage.
// - A buffer of C is written again only after the store from it has read it. Its writers pass a
//   proxy fence and then a barrier before the next store.

#include "tiles.cuh"

constexpr int kRows = 128;  // these six are shared with checker_real_workloads.py
constexpr int kColumns = 256;
constexpr int kDepth = 64;
constexpr int kStages = 3;
constexpr int kConsumers = 2;
constexpr int kPart = 64;  // the side of the part of C in one store

constexpr int kGroupThreads = 128;

struct alignas(64) TensorMap {
  char opaque[128];
};

struct Mbarrier {
  unsigned long long state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  __device__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

struct Stage {
  Tile<kRows, kDepth> a;
  Tile<kColumns, kDepth> b;
};

struct Shared {
  Stage stages[kStages];
  Tile<kPart, kPart> c[kConsumers][2];
  Mbarrier full[kStages], empty[kStages];
};

// A position in the ring of stages.
struct Cursor {
  int stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

__device__ inline void fence_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void sync_consumer(int consumer) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + consumer), "n"(kGroupThreads) : "memory");
}

__device__ inline void load_box(void* tile, const TensorMap& map, int row, int column,
                                Mbarrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(tile)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&full))
      : "memory");
}

__device__ inline void store_box(const void* tile, const TensorMap& map, int row, int column) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(column), "r"(row), "r"(shared_address(tile))
      : "memory");
}

template <int kPending>
__device__ void wait_for_stores_to_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Describes rows of 128 swizzled bytes to `wgmma`. Groups of eight rows are 1,024 bytes apart.
__device__ inline unsigned long long describe(const void* rows) {
  return (shared_address(rows) >> 4 & 0x3FFF) | 1ull << 16 | 1024ull >> 4 << 32 | 1ull << 62;
}

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)

__device__ inline void start_product(float (&sums)[128], unsigned long long a, unsigned long long b,
                                     int adds) {
  asm volatile(
      "{ .reg .pred adds; setp.ne.b32 adds, %130, 0;"
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19,"
      "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37,"
      "%38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55,"
      "%56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, %70, %71, %72, %73,"
      "%74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91,"
      "%92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107,"
      "%108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122,"
      "%123, %124, %125, %126, %127},"
      "%128, %129, adds, 1, 1, 0, 0; }"
      : SUMS_64(0), SUMS_64(64)
      : "l"(a), "l"(b), "r"(adds)
      : "memory");
}

template <int kPending>
__device__ void wait_for_products(float (&sums)[128]) {
  asm volatile("wgmma.wait_group.sync.aligned %128;"
               : SUMS_64(0), SUMS_64(64)
               : "n"(kPending)
               : "memory");
}

__device__ void produce(Shared& shared, const TensorMap& a, const TensorMap& b, int n) {
  Cursor at;
  for (int index = blockIdx.x; index < n / kRows * (n / kColumns); index += gridDim.x) {
    int2 tile = place_tile(index, n / kRows, n / kColumns);
    for (int depth = 0; depth < n; depth += kDepth, at.advance()) {
      Mbarrier& full = shared.full[at.stage];
      shared.empty[at.stage].wait(at.parity ^ 1);
      full.arrive_expecting(sizeof(Stage));
      load_box(&shared.stages[at.stage].a, a, tile.x * kRows, depth, full);
      load_box(&shared.stages[at.stage].b, b, tile.y * kColumns, depth, full);
    }
  }
}

__device__ inline void store_sums(Shared& shared, const float (&sums)[128], const TensorMap& c,
                                  int consumer, int row, int column) {
  int thread = threadIdx.x % kGroupThreads;
#pragma unroll
  for (int part = 0; part < kColumns / kPart; ++part) {
    auto& buffer = shared.c[consumer][part % 2];
    if (thread == 0) wait_for_stores_to_read<1>();
    sync_consumer(consumer);
#pragma unroll
    for (int i = 0; i < kPart / 16; ++i) {
      const float* d = sums + part * kPart / 2 + 8 * i;
      uint4* chunk = buffer.at(thread / 32 * 16, 16 * i, lane() % 16, lane() / 16);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       shared_address(chunk)),
                   "r"(pack(d[0], d[1])), "r"(pack(d[2], d[3])), "r"(pack(d[4], d[5])),
                   "r"(pack(d[6], d[7]))
                   : "memory");
    }
    fence_proxy();
    sync_consumer(consumer);
    if (thread == 0) store_box(&buffer, c, row, column + part * kPart);
  }
}

__device__ void consume(Shared& shared, const TensorMap& c, int n, int consumer) {
  Cursor at;
  float sums[128] = {};
  for (int index = blockIdx.x; index < n / kRows * (n / kColumns); index += gridDim.x) {
    int previous = 0;
#pragma unroll 1
    for (int depth = 0; depth < n; depth += kDepth, at.advance()) {
      Stage& stage = shared.stages[at.stage];
      auto a = describe(stage.a.at(consumer * kPart, 0, 0, 0)), b = describe(&stage.b);
      shared.full[at.stage].wait(at.parity);
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
      for (int chunk = 0; chunk < kDepth / kChunk; chunk += 2) {
        start_product(sums, a + chunk, b + chunk, depth + chunk);
      }
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
      wait_for_products<1>(sums);
      if (depth > 0 && lane() == 0) shared.empty[previous].arrive();
      previous = at.stage;
    }
    wait_for_products<0>(sums);
    if (lane() == 0) shared.empty[previous].arrive();
    int2 tile = place_tile(index, n / kRows, n / kColumns);
    store_sums(shared, sums, c, consumer, tile.x * kRows + consumer * kPart, tile.y * kColumns);
  }
  if (threadIdx.x % kGroupThreads == 0) wait_for_stores_to_read<0>();
}

__global__ void __launch_bounds__((1 + kConsumers) * kGroupThreads, 1)
    tma_matmul(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
               const __grid_constant__ TensorMap c, int n) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      shared.full[stage].init(1);
      shared.empty[stage].init(kConsumers * kGroupThreads / 32);
    }
    fence_proxy();
  }
  __syncthreads();

  // The shuffle shows the compiler that the warp agrees, so descriptors stay in uniform registers.
  int group = __shfl_sync(~0u, threadIdx.x / kGroupThreads, 0);
  if (group == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) produce(shared, a, b, n);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume(shared, c, n, group - 1);
  }
}
