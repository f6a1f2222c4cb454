// Zero-copy reads: a kernel reads a file's pinned pages in the OS cache, with no host thread. The
// host side is arrays/zero_copy.py.
//
// Invariants
// - Only the host writes the table, at any time. It sets an entry once all of the region is pinned,
//   and never changes it again. It may take the whole table away, and then waits for every kernel
//   before it frees that and unpins.
// - The host writes pages back into the same memory. So, like the file, a pinned region is current
//   for every page that is not resident, and loads from it bypass the GPU's caches.
#pragma once

#include "copy.cuh"

namespace ws {
namespace detail {

struct ZeroCopy {
  // For each region of the array, what to add to an offset to get its address, or zero. It is null
  // if nothing is pinned.
  const u64* regions;
  u32* was_read;  // in host memory. The host notes the time and clears it
  u32 region_shift;
  u32 signal_period_ns;  // the least time between stores to `was_read`, each of which is slow

  // Returns the address of bytes that span at most two regions, or null if some are not pinned.
  __device__ const char* find(u64 offset, u32 bytes) const {
    const u64* table = regions;  // once, since the host may replace it
    if (!table) return nullptr;
    u64 first = offset >> region_shift, last = (offset + bytes - 1) >> region_shift;
    u64 base = load_relaxed(table + first);
    if (!base || (last != first && load_relaxed(table + last) != base)) return nullptr;
    return reinterpret_cast<const char*>(base + offset);
  }
};

struct FromHost : IntoSlot {
  template <class Word>
  __device__ static Word load(const Word* source) {
    return load_from_host(source);
  }
};

// Copies a page for each lane that has a `source`. A slot has room for whole 16-byte words.
__device__ __noinline__ inline void copy_pages_from_host(LaneGroup group, char* slot_data,
                                                         const char* source, u32 bytes) {
  bool is_aligned = reinterpret_cast<u64>(source) % 16 == 0;
  copy_each<FromHost>(group, source && is_aligned, slot_data, source, bytes);
  for (u32 lanes = group.those(!is_aligned).mask; lanes; lanes &= lanes - 1) {
    u32 lane = __ffs(lanes) - 1;
    copy_bytes<FromHost>(group, reinterpret_cast<char*>(group.from(lane, u64(slot_data))),
                         reinterpret_cast<const char*>(group.from(lane, u64(source))),
                         group.from(lane, bytes));
  }
  group.sync();
}

}  // namespace detail
}  // namespace ws
