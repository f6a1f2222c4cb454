// Guessing the next pages of the two usual ways to scan an array.
#pragma once

#include "page_fault.cuh"

namespace ws {
namespace detail {

// The pages that a team may read ahead. If every team took as many, they would fill a quarter of
// the cache.
__device__ __forceinline__ u32 share_of_cache(const ArrayState& array, Team team) {
  constexpr u64 kMostResidentThreads = 1 << 18;
  return u64(array.slot_count / 4) * team.size() / min(grid_threads(), kMostResidentThreads);
}

__device__ __forceinline__ bool is_worth_reading(const Pages& pages, u64 page) {
  return page << pages.page_shift < pages.bytes && load_relaxed(pages.table + page) < kLoading;
}

// For a cursor that has come to `page` through the `run` pages before it, and missed.
__device__ __noinline__ inline void read_along_run(const ArrayState& array, u64 page, u32 run) {
  Team team = Team::sharing(array.pages.table + page);
  u64 next = page + 1 + team.rank();
  bool wants = team.rank() < min(share_of_cache(array, team), 2 * min(run, array.room())) &&
               is_worth_reading(array.pages, next);
  prefetch_pages(array, team, team.first_of(wants, array.room()), next);
}

// For a miss on one element. In a grid-stride loop many warps share each page, and all but one
// would only wait for it. So each loads a group of the pages that they will come to in later turns.
__device__ __noinline__ inline void read_along_stride(const ArrayState& array, Team team,
                                                      u64 offset, u32 element_bytes) {
  const Pages& pages = array.pages;
  u64 stride = grid_threads() * element_bytes, turns = offset / stride;
  bool strides = turns && offset % stride == thread_in_grid() * element_bytes &&
                 load_relaxed(pages.table + ((offset - stride) >> pages.page_shift)) >= kResident;
  u32 group = min(min(array.room(), team.size()), share_of_cache(array, team));
  if (team.any(!strides) || !group) return;

  group = 1 << 31 - __clz(group);
  offset = team.from_leader(offset);
  u64 page = offset >> pages.page_shift;
  u64 ahead = pages.within_page(offset) / (32 * element_bytes) * group + page % group;
  u64 next = (offset + ahead * stride >> pages.page_shift) / group * group + team.rank();
  bool wants = ahead <= 2 * turns && team.rank() < group && is_worth_reading(pages, next);
  visit_pages(pages, team, wants, next, false, [](bool, u32) {});
}

}  // namespace detail
}  // namespace ws
