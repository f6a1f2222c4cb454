// What the two kernels with decoupled look-back share.
//
// - A tile's status is one word with a flag and a sum, so relaxed accesses to it suffice: nothing
//   else is handed over.
// - Blocks take tiles by ticket, so every tile that one waits for has started.
#pragma once

constexpr int kThreads = 256;  // these two are shared with checker_real_workloads.py
constexpr int kTile = 8192;

constexpr int kWarps = kThreads / 32;

enum Flag : unsigned { kNothing, kOwnSum, kRunningSum };

__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int warp() { return threadIdx.x / 32; }

// Returns the block's tile, after a barrier.
__device__ inline int take_tile(unsigned* tickets) {
  __shared__ int tile;
  if (threadIdx.x == 0) tile = atomicAdd(tickets, 1);
  __syncthreads();
  return tile;
}

__device__ inline unsigned scan_warp(unsigned value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    unsigned below = __shfl_up_sync(~0u, value, distance);
    if (lane() >= distance) value += below;
  }
  return value;
}

// Returns the sum of the earlier warps' totals, after a barrier. The last lane gives its warp's.
__device__ inline unsigned sum_of_earlier_warps(unsigned total, unsigned (&totals)[kWarps]) {
  if (lane() == 31) totals[warp()] = total;
  __syncthreads();
  unsigned sum = 0;
#pragma unroll
  for (int each = 0; each < kWarps; ++each) sum += each < warp() ? totals[each] : 0;
  return sum;
}
