// Shadow memory: maps a place to its cell. Outside the windows, a page of cells is allocated at
// first touch, through a hashed page table.
//
// Invariants
// - A page table word goes from empty, to a key with kUnready, to that key with its page, and then
//   never changes. So a cached copy is either right or sends the reader to the table.
// - The host has zeroed every head, so finding a page needs no acquire.
#pragma once

#include "reports.cuh"

namespace ws {
namespace detail {
namespace checking {

constexpr u32 kPageShift = 10, kPageBits = 22;
constexpr u32 kUnready = (1u << kPageBits) - 1, kNoPage = kUnready - 1;
constexpr u64 kNoCell = ~0ull;

// Finds or allocates a page without waiting. Returns kUnready if another thread is allocating it.
__device__ __noinline__ inline u32 try_find_page(u64 key) {
  const Config& c = config();
#pragma unroll 1
  for (u32 probe = 0; probe <= c.page_table_mask; ++probe) {
    u64* word = &c.page_table[(hash32(key) + probe) & c.page_table_mask];
    u64 seen = load_relaxed(word);
    if (!seen) {
      if (load_relaxed(&c.header->pages) >= c.pages && !load_acquire(word)) break;
      if (!(seen = atomicCAS(word, 0, key << kPageBits | kUnready))) {
        u32 page = atomicAdd(&c.header->pages, 1);
        store_volatile(word,
                       seen = key << kPageBits | (page < c.pages ? c.first_page + page : kNoPage));
      }
    }
    if (seen >> kPageBits == key) return seen & kUnready;
  }
  return kNoPage;
}

__device__ __forceinline__ u64 find_cell(Self self, u64 place) {
  const Config& c = config();
#pragma unroll 1
  for (const Window& window : c.windows) {
    if (u64 offset = place - window.first; offset < window.bytes) {
      return window.heads - c.heads + (offset >> c.granule_shift[kGlobal]);
    }
  }
  u64 space = place >> kSpaceShift;
  u64 granule = (place & kWithinSpace) >> c.granule_shift[space];
  u64 key = (space + 1) << (kSpaceShift - kPageShift) | granule >> kPageShift;
  u64 seen = __ldca(&c.page_table[hash32(key) & c.page_table_mask]);
  u32 page = seen >> kPageBits == key ? seen & kUnready : kUnready;
#pragma unroll 1
  for (u32 failures = 0; page == kUnready; ++failures) {
    if (failures > 1) back_off(self, failures / 2);
    page = try_find_page(key);
  }
  if (page == kNoPage) note(kShadowFull);
  return page == kNoPage ? kNoCell : u64(page) << kPageShift | granule % (1u << kPageShift);
}

// Returns the place of an array's first byte, or zero if there are too many or it is too large.
__device__ __forceinline__ u64 place_array(u64 identity, u64 end) {
  const Config& c = config();
  for (u64 number = 0; number < kArrays && end <= 1ull << kArrayPlaceShift; ++number) {
    u64 seen = load_relaxed(&c.header->arrays[number]);
    if (!seen && !(seen = atomicCAS(&c.header->arrays[number], 0, identity))) {
      store_volatile(&c.mirror->arrays[number], seen = identity);
    }
    if (seen == identity) return u64(kArray) << kSpaceShift | number << kArrayPlaceShift;
  }
  note(kArraysFull);
  return 0;
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
