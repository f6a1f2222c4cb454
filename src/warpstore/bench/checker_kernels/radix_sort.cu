// Onesweep, a radix sort of 32-bit keys: one histogram of all four digits, and then one kernel for
// each digit, with decoupled look-back in every bin. Sizes divide evenly.

#include "look_back.cuh"

constexpr int kDigits = 4;  // these two are shared with checker_real_workloads.py
constexpr int kBins = 256;

constexpr int kKeys = kTile / kThreads;
constexpr int kSumBits = 30;  // of a status, below its Flag
static_assert(kBins == kThreads);

__device__ inline unsigned bin_of(unsigned key, int digit) { return key >> 8 * digit & kBins - 1; }

__device__ inline unsigned sum_of_earlier_threads(unsigned value) {
  __shared__ unsigned totals[kWarps];
  unsigned running = scan_warp(value);
  return sum_of_earlier_warps(running, totals) + running - value;
}

// Returns the lanes that have the same bin. The `match` instruction is slower on so many values.
__device__ inline unsigned match_bin(unsigned bin) {
  unsigned same = ~0u;
#pragma unroll
  for (int bit = 1; bit < kBins; bit *= 2) {
    unsigned set = __ballot_sync(~0u, bin & bit);
    same &= bin & bit ? set : ~set;
  }
  return same;
}

__device__ inline void publish(unsigned* status, Flag flag, unsigned sum) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(status), "r"(flag << kSumBits | sum));
}

// Returns how many keys the earlier tiles have in a bin, given this tile's status for it.
__device__ inline unsigned look_back(const unsigned* status, int tile) {
  unsigned sum = 0, seen = 0;
  for (; tile > 0 && seen >> kSumBits != kRunningSum; --tile) {
    status -= kBins;
    do {
      asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(status));
    } while (seen >> kSumBits == kNothing);
    sum += seen & (1 << kSumBits) - 1;
  }
  return sum;
}

// A block for every two tiles. `counts` is kDigits x kBins, and starts as zeros.
__global__ void __launch_bounds__(kThreads)
    count_digits(const unsigned* __restrict__ keys, unsigned* counts) {
  __shared__ unsigned bins[kDigits][kBins];
  for (auto& each : bins) each[threadIdx.x] = 0;
  __syncthreads();
  auto vectors = reinterpret_cast<const uint4*>(keys + blockIdx.x * 2 * kTile) + threadIdx.x;
#pragma unroll 4
  for (int i = 0; i < 2 * kKeys / 4; ++i) {
    uint4 vector = vectors[i * kThreads];
    const unsigned four[] = {vector.x, vector.y, vector.z, vector.w};
    for (unsigned key : four) {
      for (int digit = 0; digit < kDigits; ++digit) atomicAdd(&bins[digit][bin_of(key, digit)], 1);
    }
  }
  __syncthreads();
  for (int digit = 0; digit < kDigits; ++digit) {
    atomicAdd(&counts[digit * kBins + threadIdx.x], bins[digit][threadIdx.x]);
  }
}

// A block for each digit, which replaces the counts by where the bins start.
__global__ void __launch_bounds__(kThreads) place_bins(unsigned* counts) {
  unsigned& count = counts[blockIdx.x * kBins + threadIdx.x];
  count = sum_of_earlier_threads(count);
}

// `tickets` has a zero for each digit, and `statuses` is kDigits x tiles x kBins zeros.
__global__ void __launch_bounds__(kThreads, 2)
    sort_by_digit(const unsigned* __restrict__ in, unsigned* __restrict__ out,
                  const unsigned* __restrict__ starts, unsigned* tickets, unsigned* statuses,
                  int digit) {
  __shared__ unsigned sorted[kTile], counts[kWarps][kBins], shifts[kBins];
  int t = threadIdx.x;
  for (auto& each : counts) each[t] = 0;
  int tile = take_tile(tickets + digit);
  unsigned keys[kKeys], ranks[kKeys];
  in += tile * kTile + warp() * 32 * kKeys + lane();
#pragma unroll
  for (int i = 0; i < kKeys; ++i) keys[i] = in[32 * i];

  // Rank each key among its warp's keys of the same bin.
#pragma unroll
  for (int i = 0; i < kKeys; ++i) {
    unsigned bin = bin_of(keys[i], digit), same = match_bin(bin), earlier = 0;
    int leader = 31 - __clz(same), through = __popc(same << 31 - lane());
    if (lane() == leader) {
      earlier = counts[warp()][bin];
      counts[warp()][bin] = earlier + through;
    }
    ranks[i] = __shfl_sync(~0u, earlier, leader) + through - 1;
    __syncwarp();
  }
  __syncthreads();

  // Each thread takes a bin, and finds where each warp's keys of it start in the tile.
  unsigned total = 0, before[kWarps];
#pragma unroll
  for (int each = 0; each < kWarps; ++each) before[each] = total, total += counts[each][t];
  unsigned* status = statuses + (digit * gridDim.x + tile) * kBins + t;
  publish(status, kOwnSum, total);
  unsigned start = sum_of_earlier_threads(total);
#pragma unroll
  for (int each = 0; each < kWarps; ++each) counts[each][t] = start + before[each];
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kKeys; ++i)
    sorted[counts[warp()][bin_of(keys[i], digit)] + ranks[i]] = keys[i];
  unsigned earlier = look_back(status, tile);
  publish(status, kRunningSum, earlier + total);
  shifts[t] = starts[digit * kBins + t] + earlier - start;
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kKeys; ++i) {
    unsigned place = i * kThreads + t, key = sorted[place];
    out[shifts[bin_of(key, digit)] + place] = key;
  }
}
