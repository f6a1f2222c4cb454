// Maps an instruction's address to the shadow cells that it touches, and checks them.
#pragma once

#include "clusters.cuh"
#include "coarse.cuh"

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
      if (kCellsInArena) return arena_cell(place);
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

// Reports the writes that happen before an `ld.global.nc`, which need not see them.
__device__ __noinline__ inline void check_staleness(Self self, Cell cell, Entry access) {
  inspect_cell(self, cell, access, false, false);
}

__device__ __noinline__ inline void check_places(Self self, u64 first, u64 bytes, u32 tag) {
  Thread& me = thread(self);
  me.change(tag & kMayExitEarly ? kExitPending : 0, kLastSite);
  u64 space = first >> kSpaceShift, granule = 1u << config().granule_shift[space];
  if (kPhases && space == kShared) {
    u32 rank = owner_of(first);
    if (rank >= arena().blocks) return note(kSharedOutOfBounds);
    if (kClusters && rank != block().rank) visit(self, rank, {me.entry(tag)}, first);
    return check_parts(self, first, bytes, as_shared(tag), 0);
  }
  Entry access = me.entry(space == kShared ? as_shared(tag) : tag);
#pragma unroll 1
  for (u64 place = first & -granule; place < first + bytes; place += granule) {
    Cell cell = cell_at(self, place);
    if (!cell.head) continue;
    if (is_noncoherent(tag)) check_staleness(self, cell, access);
    check_cell(self, cell, access);
  }
  if (kCoarseCells && space == kShared) mark_coarse_cells(self, offset_of(first), bytes, tag);
}

// The slow path of a coarse access that has been recorded, given the write that it saw or replaced.
__device__ __noinline__ inline void finish_coarse(Self self, u32 address, u32 tag, Entry write) {
  Thread& me = thread(self);
  const Config& c = config();
  me.change(0, kLastSite);
  check_coarse_cell(self, address, tag, write);
  bool is_marked = load_volatile(mark_of(coarse_index(address))) == u8(me.block_floor());
  if (!c.shared_cells || !(is_marked || me.flags & kBlockHasEarlyExit)) return;
#pragma unroll 1
  for (u32 at = 0; at < 1 << c.coarse_shift; at += 1 << c.granule_shift[kShared]) {
    Cell cell = cell_at(self, me.shared_place(address + at));
    if (cell.head && !inspect_cell(self, cell, me.entry(tag), false, true)) {
      record_in_cell(self, cell, me.entry(tag));
    }
  }
}

// Returns whether a generic address is in the shared memory of any block of the cluster.
__device__ __forceinline__ bool is_shared(const void* address) {
  if (!kClusters) return __isShared(address);
  u32 found;
  asm("{ .reg .pred p; isspacep.shared::cluster p, %1; selp.u32 %0, 1, 0, p; }"
      : "=r"(found)
      : "l"(address));
  return found;
}

// Returns the place of an address in `shared::cluster`, which has its block's rank in the top bits.
__device__ __forceinline__ u64 remote_place(Self self, u32 address) {
  return thread(self).cluster_place(kClusters ? address >> kRankShift : 0, address);
}

__device__ __forceinline__ u64 place_of(Self self, const void* address) {
  if (__isShared(address)) return thread(self).shared_place(shared_address(address));
  if (is_shared(address)) return remote_place(self, reinterpret_cast<u64>(address));
  return reinterpret_cast<u64>(address) & kWithinSpace;
}

__device__ __forceinline__ void check_generic(Self self, const void* address, u32 bytes, u32 tag) {
  if (is_shared(address) ? tag & kCheckedInShared : tag & kCheckedInGlobal && __isGlobal(address)) {
    check_places(self, place_of(self, address), bytes, tag);
  }
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
