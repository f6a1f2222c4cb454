// A stable LSD radix sort of 64-bit keys with 32-bit payloads. The host side is radix_sort.py.
#include "scan.cuh"

constexpr u32 kDigits = 256;
constexpr u32 kKeysPerThread = 12;
constexpr u32 kTile = kKeysPerThread * kBlockThreads;
static_assert(kDigits == kBlockThreads, "each thread handles one digit");

// found[0] gets the bits in which keys differ, and found[1] whether any is out of order.
static __global__ void compare_neighbours(const u64* keys, u32 count, u64* found) {
  u64 differing = 0;
  bool is_unsorted = false;
  for (u64 at = thread_in_grid() + 1; at < count; at += grid_threads()) {
    differing |= keys[at] ^ keys[at - 1];
    is_unsorted |= keys[at] < keys[at - 1];
  }
  for (u32 distance = 16; distance; distance /= 2)
    differing |= __shfl_xor_sync(kWholeWarp, differing, distance);
  is_unsorted = __any_sync(kWholeWarp, is_unsorted);
  if (!lane_id() && differing) atomicOr(found, differing);
  if (!lane_id() && is_unsorted) atomicOr(found + 1, 1);
}

// Builds each tile's histogram. `rows` has a row for each digit and a column for each tile.
static __global__ void count_digits(const u64* keys, u32 count, u32 shift, u32* rows) {
  __shared__ u32 counts[kDigits];
  u32 start = blockIdx.x * kTile;
  counts[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (u32 item = 0; item < kKeysPerThread; ++item) {
    u32 at = start + item * kBlockThreads + threadIdx.x;
    if (at < count) atomicAdd(counts + u8(keys[at] >> shift), 1);
  }
  __syncthreads();
  rows[u64(threadIdx.x) * (gridDim.x + 1) + blockIdx.x] = counts[threadIdx.x];
}

// A tile is sorted in shared memory first, so that its writes are runs and not single words.
static __global__ void __launch_bounds__(kBlockThreads)
    scatter_by_digit(const u64* keys, const u32* payloads, u32 count, u32 shift, const u32* rows,
                     u64* moved_keys, u32* moved_payloads) {
  __shared__ u64 tile_keys[kTile];
  __shared__ u32 tile_payloads[kTile], warp_starts[kBlockWarps][kDigits], to_output[kDigits];
  u32 start = blockIdx.x * kTile, size = min(count - start, kTile), warp = threadIdx.x / 32;
  u32 warp_first = warp * 32 * kKeysPerThread;
  u64 own_keys[kKeysPerThread];
  u32 own_payloads[kKeysPerThread], ranks[kKeysPerThread];
#pragma unroll
  for (u32 item = 0; item < kKeysPerThread; ++item) {
    u32 at = start + min(warp_first + 32 * item + lane_id(), size - 1);
    own_keys[item] = keys[at], own_payloads[item] = payloads[at];
  }
  for (u32 each = 0; each < kBlockWarps; ++each) warp_starts[each][threadIdx.x] = 0;
  __syncthreads();

#pragma unroll
  for (u32 item = 0; item < kKeysPerThread; ++item) {
    if (warp_first + 32 * item >= size) break;
    bool is_valid = warp_first + 32 * item + lane_id() < size;
    u32 digit = u8(own_keys[item] >> shift), earlier = 0;
    LaneGroup equals{__match_any_sync(kWholeWarp, is_valid ? digit : kDigits)};
    if (is_valid && equals.leads()) earlier = atomicAdd(&warp_starts[warp][digit], equals.size());
    ranks[item] = __shfl_sync(kWholeWarp, earlier, equals.leader()) + equals.rank();
  }
  __syncthreads();

  u32 in_tile = 0, total;
  for (u32 each = 0; each < kBlockWarps; ++each) in_tile += warp_starts[each][threadIdx.x];
  const u32* row = rows + u64(threadIdx.x) * (gridDim.x + 1);
  u32 offset = block_exclusive_sum(in_tile, total);
  to_output[threadIdx.x] = block_exclusive_sum(row[gridDim.x], total) + row[blockIdx.x] - offset;
  for (u32 each = 0; each < kBlockWarps; ++each) {
    u32 in_warp = warp_starts[each][threadIdx.x];
    warp_starts[each][threadIdx.x] = offset;
    offset += in_warp;
  }
  __syncthreads();

#pragma unroll
  for (u32 item = 0; item < kKeysPerThread; ++item) {
    if (warp_first + 32 * item + lane_id() >= size) break;
    u32 at = warp_starts[warp][u8(own_keys[item] >> shift)] + ranks[item];
    tile_keys[at] = own_keys[item], tile_payloads[at] = own_payloads[item];
  }
  __syncthreads();
  for (u32 at = threadIdx.x; at < size; at += kBlockThreads) {
    u32 target = to_output[u8(tile_keys[at] >> shift)] + at;
    moved_keys[target] = tile_keys[at], moved_payloads[target] = tile_payloads[at];
  }
}
