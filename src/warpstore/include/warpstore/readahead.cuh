// Read-ahead for the two usual ways to scan an array: sequentially, and in a grid-stride loop.
#pragma once

#include "page_fault.cuh"

namespace ws {
namespace detail {

// Returns how many pages a group may read ahead. If every group took as many, they would fill a
// quarter of the cache.
__device__ __forceinline__ u32 share_of_cache(const ArrayState& array, LaneGroup group) {
  constexpr u64 kMostResidentThreads = 1 << 18;
  return u64(array.slot_count / 4) * group.size() / min(grid_threads(), kMostResidentThreads);
}

__device__ __forceinline__ bool is_worth_reading(const Pages& pages, u64 page) {
  return page << pages.page_shift < pages.bytes && load_relaxed(pages.table + page) < kLoading;
}

// Reads ahead for a cursor that has missed on `page` after reading the `run` pages before it.
__device__ __noinline__ inline void read_ahead_sequential(const ArrayState& array, u64 page,
                                                          u32 run) {
  LaneGroup group = LaneGroup::sharing(array.pages.table + page);
  u64 next = page + 1 + group.rank();
  bool wants =
      group.rank() < min(share_of_cache(array, group), 2 * min(run, array.pages_per_request())) &&
      is_worth_reading(array.pages, next);
  prefetch_pages(array, group, group.first_of(wants, array.pages_per_request()), next);
}

// Reads ahead after a miss on one element. In a grid-stride loop many warps share each page, and
// all but one would only wait for it. So each loads a window of the pages that later iterations
// will need.
__device__ __noinline__ inline void read_ahead_strided(const ArrayState& array, LaneGroup group,
                                                       u64 offset, u32 element_bytes) {
  const Pages& pages = array.pages;
  u64 stride = grid_threads() * element_bytes, iterations = offset / stride;
  bool strides = iterations && offset % stride == thread_in_grid() * element_bytes &&
                 load_relaxed(pages.table + ((offset - stride) >> pages.page_shift)) >= kResident;
  u32 window = min(min(array.pages_per_request(), group.size()), share_of_cache(array, group));
  if (group.any(!strides) || !window) return;

  offset = group.from_leader(offset);
  u64 page = offset >> pages.page_shift;
  // Long requests are for the service's sake. With pinned pages they make the whole grid load and
  // compute in turns, and the bus idles meanwhile.
  constexpr u32 kPinnedWindowBytes = 8192;
  if (group.any(array.pinned_page(page))) {
    window = min(window, max(kPinnedWindowBytes >> pages.page_shift, 1u));
  }
  window = 1 << 31 - __clz(window);
  u64 ahead = pages.within_page(offset) / (32 * element_bytes) * window + page % window;
  u64 next = (offset + ahead * stride >> pages.page_shift) / window * window + group.rank();
  bool wants = ahead <= 2 * iterations && group.rank() < window && is_worth_reading(pages, next);
  visit_pages(pages, group, wants, next, false, [](bool, u32) {});
}

}  // namespace detail
}  // namespace ws
