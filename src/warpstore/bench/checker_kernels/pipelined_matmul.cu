// C = A B^T in fp16, with a ring of `cp.async` stages. A step waits for the next stage's copies and
// passes one barrier, which also frees the stage that it has read. Sizes divide evenly.

#include "tiles.cuh"

constexpr int kThreads = 128;  // these four are shared with checker_real_workloads.py
constexpr int kSide = 128;
constexpr int kDepth = 32;
constexpr int kStages = 4;

struct Stage {
  Tile<kSide, kDepth> a, b;
};

union Shared {
  Stage stages[kStages];
  Tile<kSide, kSide> c;
};

// A warp's operands for 64 x 64 x 16.
struct Operands {
  Fragment a[4], b[4];

  __device__ void load(Stage& stage, int row, int column, int depth) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      stage.a.load_a(a[i], row + 16 * i, depth);
      stage.b.load_b(b[i], column + 16 * i, depth);
    }
  }

  __device__ void add_to(float (&sums)[4][8][4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) multiply(sums[i] + 2 * j, a[i], b[j]);
    }
  }
};

__global__ void __launch_bounds__(kThreads, 2)
    pipelined_matmul(const Half* __restrict__ a, const Half* __restrict__ b, Half* __restrict__ c,
                     int n) {
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  int2 tile = place_tile(blockIdx.x, n / kSide, n / kSide);
  int row = threadIdx.x / 64 * 64, column = threadIdx.x / 32 % 2 * 64;
  unsigned steps = n / kDepth;
  a += tile.x * kSide * n;
  b += tile.y * kSide * n;

  auto fetch = [&](unsigned step) {
    if (step < steps) {
      shared.stages[step % kStages].a.fetch<kThreads>(a + step * kDepth, n);
      shared.stages[step % kStages].b.fetch<kThreads>(b + step * kDepth, n);
    }
    commit_copies();  // even an empty group, so that the waits count alike
  };

#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) fetch(step);
  wait_for_copies<kStages - 2>();
  __syncthreads();

  float sums[4][8][4] = {};
  Operands even, odd;  // one loads while the other multiplies
  even.load(shared.stages[0], row, column, 0);
#pragma unroll 1
  for (unsigned step = 0; step < steps; ++step) {
    odd.load(shared.stages[step % kStages], row, column, 16);
    fetch(step + kStages - 1);
    even.add_to(sums);
    wait_for_copies<kStages - 2>();
    __syncthreads();
    if (step + 1 < steps) even.load(shared.stages[(step + 1) % kStages], row, column, 0);
    odd.add_to(sums);
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) shared.c.put(sums[i], row + 16 * i, column);
  __syncthreads();
  shared.c.store<kThreads>(c + tile.x * kSide * n + tile.y * kSide, n);
}
