// Prefix sums over a block, and the ranks of the bits in a bitmap.
#pragma once

#include <warpstore/lanes.cuh>

using namespace ws::detail;

constexpr u32 kBlockThreads = 256;
constexpr u32 kBlockWarps = kBlockThreads / 32;

// Returns the sum of the lower threads' values, and sets `total` to that of the whole block.
__device__ __forceinline__ u32 block_exclusive_sum(u32 value, u32& total) {
  __shared__ u32 warp_sums[kBlockWarps];
  u32 inclusive = value;
  for (u32 distance = 1; distance < 32; distance *= 2) {
    u32 lower = __shfl_up_sync(kWholeWarp, inclusive, distance);
    if (lane_id() >= distance) inclusive += lower;
  }
  if (lane_id() == 31) warp_sums[threadIdx.x / 32] = inclusive;
  __syncthreads();
  total = 0;
  for (u32 warp = 0; warp < kBlockWarps; ++warp) {
    if (warp == threadIdx.x / 32) inclusive += total;
    total += warp_sums[warp];
  }
  __syncthreads();
  return inclusive - value;
}

// Rank queries on the bits from `first` up to `last`. The bitmap has a word for `last` too.
struct Ranks {
  const u32* bits;
  u32* in_block;      // for each word, the set bits in its block's earlier words
  u32* before_block;  // for each block, those in earlier blocks; then the total
  u32 first, last;

  __device__ u32 words() const { return last / 32 - first / 32 + 1; }

  // Counts the set bits of a word that lie from `first` up to `end`.
  __device__ u32 bits_in(u32 word, u32 end) const {
    u32 start = (first / 32 + word) * 32, set = bits[start / 32];
    if (start < first) set &= ~0u << first % 32;
    return __popc(end - start < 32 ? set & ~(~0u << end % 32) : set);
  }

  // Counts the set bits from `first` up to `at`.
  __device__ u32 below(u32 at) const {
    u32 word = at / 32 - first / 32;
    return before_block[word / kBlockThreads] + in_block[word] + bits_in(word, at);
  }

  __device__ bool has(u32 at) const { return bits[at / 32] >> at % 32 & 1; }
};
