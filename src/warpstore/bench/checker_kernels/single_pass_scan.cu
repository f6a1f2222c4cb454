// An inclusive prefix sum in one pass, with decoupled look-back. Sizes divide evenly.

#include "look_back.cuh"

using Status = unsigned long long;  // a Flag above a sum

constexpr int kVectors = kTile / kThreads / 4;

__device__ inline void publish(Status* status, Flag flag, unsigned sum) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(status), "l"(Status(flag) << 32 | sum));
}

__device__ inline Status poll(const Status* status) {
  Status seen;
  do {
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(status));
  } while (seen >> 32 == kNothing);
  return seen;
}

// Returns the sum of the earlier tiles. A warp calls it, and reads 32 statuses at a time.
__device__ inline unsigned look_back(const Status* statuses, int tile) {
  unsigned sum = 0, complete = 0;
  for (int earlier = tile - 1 - lane(); !complete; earlier -= 32) {
    Status seen = earlier >= 0 ? poll(statuses + earlier) : Status(kRunningSum) << 32;
    complete = __ballot_sync(~0u, seen >> 32 == kRunningSum);
    if ((complete & (1u << lane()) - 1) == 0) sum += unsigned(seen);
  }
  return __shfl_sync(~0u, scan_warp(sum), 31);
}

// `tickets` and `statuses` start as zeros.
__global__ void __launch_bounds__(kThreads, 4)
    single_pass_scan(const unsigned* __restrict__ in, unsigned* __restrict__ out, unsigned* tickets,
                     Status* statuses) {
  __shared__ unsigned totals[kWarps], before_tile;
  int tile = take_tile(tickets), first = tile * (kTile / 4) + warp() * 32 * kVectors + lane();
  uint4 items[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) items[i] = reinterpret_cast<const uint4*>(in)[first + 32 * i];

  unsigned total = 0;
#pragma unroll
  for (uint4& each : items) {
    unsigned own = each.x + each.y + each.z + each.w, running = scan_warp(own);
    each.x += total + running - own;
    each.w += each.z += each.y += each.x;
    total += __shfl_sync(~0u, running, 31);
  }

  unsigned before = sum_of_earlier_warps(total, totals);
  if (warp() == kWarps - 1) {
    if (lane() == 0) publish(statuses + tile, kOwnSum, before + total);
    unsigned earlier = look_back(statuses, tile);
    if (lane() == 0) {
      publish(statuses + tile, kRunningSum, earlier + before + total);
      before_tile = earlier;
    }
  }
  __syncthreads();

  before += before_tile;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    auto [x, y, z, w] = items[i];
    reinterpret_cast<uint4*>(out)[first + 32 * i] = {x + before, y + before, z + before,
                                                     w + before};
  }
}
