// The readers of a shared-memory granule, in a kernel with phases.
//
// Each reader may be released by an arrival of its own, so none subsumes another, and three entries
// are too few. Instead each warp has a ReaderSet beside each cell. Untracked atomics, which do not
// conflict with each other either, have a second one.
//
// Invariants
// - Only its warp adds to a set, by compare-and-swap. A plain write that was checked against the
//   set empties it.
// - A word leaves its set only when its reads happen before one that stays. A read that finds no
//   room goes to the cell.
#pragma once

#include "cells.cuh"

namespace ws {
namespace detail {
namespace checking {

// The lanes that read at one time. From the top: the time, the first one's site, and the lanes.
struct Readers {
  u64 word;

  __device__ __forceinline__ static u32 time_shift() {
    return 32 + config().thread_shift - kSiteShift;
  }
  __device__ __forceinline__ u32 lanes() const { return u32(word); }
  __device__ __forceinline__ u32 time() const { return word >> time_shift(); }

  __device__ __forceinline__ static Readers of(Entry access, u32 lanes) {
    return {u64(time_of(access)) << time_shift() | u64(site_of(access)) << 32 | lanes};
  }

  // Returns the entry of a lane. `warp` has the identity of its warp, and its class.
  __device__ __forceinline__ Entry entry(Entry warp, u32 lane) const {
    u32 site = (word & ~(~0ull << time_shift())) >> 32;
    return at_time(warp, time()) | u64(lane) << config().thread_shift | site << kSiteShift;
  }
};

struct alignas(16) ReaderSet {
  Readers words[2];
};

// Sets belong to the warps of one block, or of the whole cluster if its memory is distributed.
__device__ __forceinline__ u32 reader_warp(Entry entry) {
  return (kClusters && arena().is_distributed ? block_rank_of(entry) * arena().warps : 0) +
         rank_of(entry) / 32;
}

// Returns the entry of lane 0 of such a warp, with no time and no site.
__device__ __forceinline__ Entry entry_of_warp(const Thread& me, u32 warp, u32 access_class) {
  const Config& c = config();
  Entry identity = me.self & c.block_bits;
  if (kClusters && arena().is_distributed) {
    identity = (me.self & c.cluster_bits) | u64(warp / arena().warps) << c.block_shift;
    warp %= arena().warps;
  }
  return identity | u64(32 * warp) << c.thread_shift | access_class | kSyncInBlock;
}

__device__ __forceinline__ ReaderSet* sets_of(u32 rank, bool atomic, u32 warp) {
  u32 row = atomic * arena().reader_warps + warp;
  return in_zeroed<ReaderSet>(rank, arena().readers_at) + u64(row) * config().shared_cells;
}

// Returns the lanes whose reads are not known to happen before now.
__device__ __noinline__ inline u32 unordered_lanes(Self self, Readers readers, Entry warp) {
  if (!readers.lanes() || follows_warp(self, readers.entry(warp, 0))) return 0;
  const Thread& me = thread(self);
  u32 unordered = 0;
#pragma unroll 1
  for (u32 lanes = readers.lanes(); lanes; lanes &= lanes - 1) {
    Entry entry = readers.entry(warp, __ffs(lanes) - 1);
    if (!me.follows_issue(entry, distance(entry, me.self))) unordered |= lanes & -lanes;
  }
  return unordered;
}

// Adds the access of some lanes to their warp's set, and returns whether there was room.
__device__ __forceinline__ bool add_lanes(Self self, ReaderSet* set, Entry access, u32 lanes) {
  const Thread& me = thread(self);
  Readers mine = Readers::of(access, lanes);
#pragma unroll 1
  for (;;) {
    ReaderSet seen = peek(set);
    bool second_is_newer = seen.words[1].time() > seen.words[0].time();
    Readers newer = second_is_newer ? seen.words[1] : seen.words[0];
    Readers older = second_is_newer ? seen.words[0] : seen.words[1];
    bool keeps_newer = true;
    u64 word = mine.word;
    if (newer.time() == mine.time()) {
      keeps_newer = false, word = newer.word | mine.lanes();
    } else if (older.time() == mine.time()) {
      word = older.word | mine.lanes();
    } else if (older.lanes() & ~(newer.lanes() | mine.lanes()) && older.time() >= me.warp_floor()) {
      Entry warp = entry_of_warp(me, reader_warp(access), access & kClass);
      if (unordered_lanes(self, {older.word & ~u64(newer.lanes() | mine.lanes())}, warp)) {
        return false;
      }
    }
    u64 old = keeps_newer ? older.word : newer.word;
    if (word == old ||
        atomicCAS(&set->words[second_is_newer != keeps_newer].word, old, word) == old) {
      return true;
    }
  }
}

// Adds an access as add_lanes() does. Of the lanes that make it together, one adds all.
__device__ __forceinline__ bool add_reader(Self self, ReaderSet* set, Entry access) {
  LaneGroup here{__activemask()};
  LaneGroup alike{here.agreeing(reinterpret_cast<u64>(set)).mask &
                  here.agreeing(access & ~config().thread_bits).mask};
  return alike.any(alike.leads() && add_lanes(self, set, access, alike.mask));
}

// Checks an access against one warp's set, which it conflicts with.
__device__ __forceinline__ void check_readers(Self self, ReaderSet seen, Entry warp, Entry access,
                                              u64 place) {
#pragma unroll 1
  for (u32 which = 0; which < 2; ++which) {
    Readers readers = which ? seen.words[1] : seen.words[0];
    if (!readers.lanes()) continue;
    u32 lanes = unordered_lanes(self, readers, warp);
#pragma unroll 1
    for (; lanes; lanes &= lanes - 1) {
      suspect(self, readers.entry(warp, __ffs(lanes) - 1), access, place);
    }
  }
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
