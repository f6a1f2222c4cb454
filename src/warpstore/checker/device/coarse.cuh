// Coarse cells: a second, compact shadow of shared memory, for the plain accesses of one size that
// make up a kernel's inner loops. It needs no lock, and it fits in shared memory where cells of the
// smallest write do not. Every other access goes to the fine cells, and leaves a mark here. The
// fast paths are in instrument/coarse.py.
//
// A read is coarse only if nothing but the block's next barrier can order it before another thread.
// So its time does not matter, and it races with any other thread's write until that barrier.
//
// Invariants
// - `write` is the last coarse write. It subsumes the one before, or their race has been reported.
// - The two readers are those with the extreme ranks since one barrier. Each is a
//   maximum of keys, and all are emptied when the floor in the keys wraps around.
// - A mark has the low bits of the floor at a granule's last fine access.
// - An access first records itself, and then looks at the others' records. Shared memory performs
//   volatile and atomic accesses in order, and in the arena a fence does. So of two that run at
//   once, at least one sees the other.
#pragma once

#include "cells.cuh"

namespace ws {
namespace detail {
namespace checking {

// A reader's key has, from the top, the low bits of the floor, a rank, and a site.
constexpr u32 kKeyFloorShift = 21, kKeyRankShift = 11, kKeyRanks = 1023 << kKeyRankShift;

// In a kernel whose coarse reads need no record, a cell is only a write.
struct alignas(8 << kCoarseReaders) CoarseCell {
  Entry write;

  // The highest and the lowest reader follow it. The rank of the second is inverted.
  __device__ __forceinline__ u32* readers() { return reinterpret_cast<u32*>(&write + 1); }
};

// Returns how many quads the cells and their marks take.
__device__ __forceinline__ u32 coarse_quads(const Config& c) {
  return c.coarse_cells / 16 * (sizeof(CoarseCell) + 1);
}

// Returns the coarse cells, which the marks follow: below the threads' state, or else in the arena.
__device__ __forceinline__ CoarseCell* coarse_cells(const Config& c) {
  return kCoarseInArena ? in_scratch<CoarseCell>(0, 0)
                        : &in_shared<CoarseCell>(block_address() - c.coarse_offset);
}

__device__ __forceinline__ u32 coarse_index(u32 address) {
  const Config& c = config();
  return min(address % (1u << kBlockPlaceShift) >> c.coarse_shift, c.coarse_cells - 1);
}

__device__ __forceinline__ u8* mark_of(u32 index) {
  return reinterpret_cast<u8*>(coarse_cells(config()) + config().coarse_cells) + index;
}

// Returns the key of the thread's reads, without a site.
__device__ __forceinline__ u32 key_of(u32 floor, u32 rank) {
  return floor << kKeyFloorShift | rank << kKeyRankShift;
}

__device__ __forceinline__ bool do_keys_wrap(u32 floor, u32 next_floor) {
  return kCoarseReaders && (floor ^ next_floor) >> 32 - kKeyFloorShift;
}

// Empties the readers, at a barrier. Any thread may have exited, so each of the others does it all.
__device__ __forceinline__ void clear_coarse_readers() {
  CoarseCell* cells = coarse_cells(config());
#pragma unroll 4
  for (u32 index = 0; index < config().coarse_cells; ++index) {
    cells[index].readers()[0] = cells[index].readers()[1] = 0;
  }
  asm volatile("barrier.sync 0;" ::: "memory");
}

// Reports the coarse accesses that race with one, given the write that it saw or replaced.
__device__ __noinline__ inline void check_coarse_cell(Self self, u32 address, u32 tag,
                                                      Entry write) {
  const Thread& me = thread(self);
  const Config& c = config();
  u64 place = me.shared_place(address);
  if (write && !me.follows(write, distance(write, me.self))) {
    suspect(self, write, me.entry(as_shared(tag)), place);
  }
  if (!kCoarseReaders || !(tag & kWrites)) return;
  u32* readers = coarse_cells(c)[coarse_index(address)].readers();
  u32 highest = load_volatile(readers), lowest = load_volatile(readers + 1) ^ kKeyRanks;
  u32 own = key_of(me.block_floor(), rank_of(me.self));
#pragma unroll 1
  for (u32 which = 0; which < 1 + (highest != lowest); ++which) {
    u32 key = which ? lowest : highest, site = key % (1 << kKeyRankShift);
    if (!site || (key ^ own) >> kKeyFloorShift || !((key ^ own) & kKeyRanks)) continue;
    Entry read = (me.self & c.block_bits) | u64(key & kKeyRanks) >> kKeyRankShift << c.thread_shift;
    report(self, at_time(read | site << kSiteShift, me.block_floor()), me.entry(as_shared(tag)),
           place);
  }
}

// Records a coarse access, and returns the write that it saw or replaced. A read that its own
// thread's write is sure to follow needs no record.
__device__ __forceinline__ Entry record_coarse(const Thread& me, u32 address, u32 tag,
                                               bool records) {
  CoarseCell& cell = coarse_cells(config())[coarse_index(address)];
  Entry replaced = tag & kWrites ? atomicExch(&cell.write, me.entry(tag)) : 0;
  if (kCoarseReaders && !(tag & kWrites) && records) {
    u32 key = key_of(me.block_floor(), rank_of(me.self)) | tag >> kSiteShift;
    atomicMax(cell.readers(), key);
    atomicMax(cell.readers() + 1, key ^ kKeyRanks);
  }
  if (kCoarseInArena) cluster_fence();
  return tag & kWrites ? replaced : load_volatile(&cell.write);
}

// Marks the granules of a fine access that has been recorded, and checks it against the coarse
// ones.
__device__ __noinline__ inline void mark_coarse_cells(Self self, u32 first, u32 bytes, u32 tag) {
  u32 size = 1 << config().coarse_shift;
#pragma unroll 1
  for (u32 address = first; address < first + bytes; address = (address | size - 1) + 1) {
    u32 index = coarse_index(address);
    if (u8 mark = thread(self).block_floor(); load_volatile(mark_of(index)) != mark) {
      store_volatile(mark_of(index), mark);
    }
    if (kCoarseInArena) cluster_fence();
    check_coarse_cell(self, address, tag, load_volatile(&coarse_cells(config())[index].write));
  }
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
