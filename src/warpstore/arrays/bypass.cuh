// Reading rows without their pages, and deciding when a page is worth loading after all.
#pragma once

#include "rows.cuh"

// The admission policy. An absent entry counts the bytes that were missed in its page in this
// epoch, which lasts for as much traffic as the cache holds. A page is worth loading whole once
// they come to most of its size.
struct Admission {
  u32 cost;  // of one miss
  u32 epoch;

  __device__ bool admits(const Pages& pages, u32 entry) const {
    return entry >= kLoading || heated(entry) % (1u << kHeatBits) >= pages.page_bytes() / 4 * 3;
  }

  // Counts a miss, unless the page is worth loading. Returns whether it did. An update that keeps
  // colliding is dropped, which only delays the page.
  __device__ bool bypasses(const Pages& pages, u64 page) const {
    constexpr u32 kAttempts = 16;
    u32 seen = load_relaxed(pages.table + page);
#pragma unroll 1
    for (u32 attempt = 0; attempt < kAttempts; ++attempt) {
      if (admits(pages, seen)) return false;
      u32 old = atomicCAS(pages.table + page, seen, heated(seen));
      if (old == seen) break;
      seen = old;
    }
    return true;
  }

 private:
  static constexpr u32 kHeatBits = 22;

  __device__ u32 heated(u32 entry) const {
    u32 now = epoch % (kLoading >> kHeatBits);
    return (entry >> kHeatBits == now ? entry : now << kHeatBits) + cost;
  }
};

// Counts a miss for each lane that has read some `bytes`.
__device__ __forceinline__ void count_rows(const ArrayState& array, u32 bytes, bool is_zero_copy) {
  u32 misses = kWarp.those(bytes).size();
  for (u32 distance = 16; distance; distance /= 2) {
    bytes += __shfl_xor_sync(kWholeWarp, bytes, distance);
  }
  if (!kWarp.leads()) return;
  is_zero_copy ? array.count_zero_copy(misses, bytes) : array.pages.count_misses(misses, bytes);
}

__device__ __noinline__ bool request_rows(const ArrayState& array, bool wants, u64 offset,
                                          u32 bytes, char* target, u32 longest) {
  u32 units = (longest + kStagingUnit - 1) / kStagingUnit;
  u32 most_lanes = array.service.staging_bytes / kStagingUnit / units;
  PageWait wait;
  bool has_arrived = false;
  for (u32 salt = scramble(u32(offset)); kWarp.any(wants); ++salt) {
    Channel channel = open_channel(array, kWarp, array.service.pick(array.service.channels, salt));
    if (!channel.is_open()) {
      if (wait.pause(array, kWarp)) continue;
      copy_pieces<IntoSlot>(wants, target, nullptr, bytes, longest);
      break;
    }
    u32 rank = kWarp.those(wants).rank();
    bool asks = wants && rank < most_lanes;
    Extent extent = array.extent(offset, bytes, rank * units * kStagingUnit);
    bool arrived = !kWarp.any(array.faults.giving_up()) &&
                   channel.exchange(array.faults, Request::kRead, asks, extent);
    const char* source = arrived ? channel.staged(rank * units * kStagingUnit) : nullptr;
    copy_pieces<IntoSlot>(asks, target, source, bytes, longest);
    channel.close();
    count_rows(array, arrived ? bytes : 0, false);
    has_arrived |= arrived;
    wants &= !asks;
  }
  return has_arrived;
}

// Copies pinned bytes for each lane that has a `source`.
__device__ __forceinline__ void copy_from_host(char* target, const char* source, u32 bytes,
                                               u32 longest) {
  // A warp's load that ended inside a row would split one of its lines into two requests.
  constexpr u32 kWarpBytes = 32 * sizeof(u128);
  u32 padded = 2 * longest > kWarpBytes ? longest + -longest % kWarpBytes : longest;
  copy_pieces<FromHost>(source, target, source, bytes, padded);
}

// Reads from the file to `target`, for each lane that `wants` to. A lane whose read fails gets
// zeros and false. None of the pages may be dirty.
__device__ __forceinline__ bool fetch_rows(const ArrayState& array, bool wants, u64 offset,
                                           u32 bytes, char* target, u32 longest) {
  const char* source = wants ? array.zero_copy.find(offset, bytes) : nullptr;
  if (kWarp.any(source)) {
    copy_from_host(target, source, bytes, longest);
    count_rows(array, source ? bytes : 0, true);
  }
  bool asks = wants && !source;
  return (kWarp.any(asks) && request_rows(array, asks, offset, bytes, target, longest)) || source;
}
