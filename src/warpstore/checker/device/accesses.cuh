// Maps an instruction's address to the shadow cells that it touches, and checks them.
#pragma once

#include "cells.cuh"

namespace ws {
namespace detail {
namespace checking {

// Returns the shadow cell of a place. Its head is null if no cell is available.
__device__ __forceinline__ Cell cell_at(Self self, u64 place) {
  if (place >> kSpaceShift == kShared) {
    // Both are truncated to a place's width, since a shared address's high bits name a block.
    SharedCells cells = load_whole(block().cells);
    u32 offset = (u32(place) - cells.first) % (1u << kBlockPlaceShift);
    if (u32 index = offset >> config().granule_shift[kShared]; index < cells.count) {
      Entry* heads = &in_shared<Entry>(cells.heads);
      return {heads + index, heads + cells.count + 2 * index, place};
    }
    if (u32(place) % (1u << kBlockPlaceShift) >= cells.end % (1u << kBlockPlaceShift)) {
      note(kSharedOutOfBounds);
      return {};
    }
  }
  u64 index = find_cell(self, place);
  return {index == kNoCell ? nullptr : config().heads + index, config().extras + 2 * index, place};
}

// Returns the tag for shared memory, where an atomic of any scope covers every thread.
__device__ __forceinline__ u32 as_shared(u32 tag) {
  return tag & kBlockAtomic ? tag | kWideAtomic : tag;
}

__device__ __noinline__ inline void check_places(Self self, u64 first, u64 bytes, u32 tag) {
  Thread& me = thread(self);
  me.change(tag & kMayExitEarly ? kExitPending : 0, kLastSite);
  u64 space = first >> kSpaceShift, granule = 1u << config().granule_shift[space];
  Entry access = me.entry(space == kShared ? as_shared(tag) : tag);
#pragma unroll 1
  for (u64 place = first & -granule; place < first + bytes; place += granule) {
    if (Cell cell = cell_at(self, place); cell.head) check_cell(self, cell, access);
  }
}

__device__ __forceinline__ u64 place_of(Self self, const void* address) {
  if (__isShared(address)) return thread(self).shared_place(shared_address(address));
  return reinterpret_cast<u64>(address) & kWithinSpace;
}

__device__ __forceinline__ void check_generic(Self self, const void* address, u32 bytes, u32 tag) {
  if (__isShared(address) ? tag & kCheckedInShared
                          : tag & kCheckedInGlobal && __isGlobal(address)) {
    check_places(self, place_of(self, address), bytes, tag);
  }
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
