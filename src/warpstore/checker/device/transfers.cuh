// Checks of bulk and tensor copies.
#pragma once

#include "accesses.cuh"
#include "phases.cuh"
#include "tiles.cuh"

namespace ws {
namespace detail {
namespace checking {

// Checks a cell of a copy that another access had claimed first.
__device__ __noinline__ inline void check_claimed(Self self, u64 index, u64 granule, Entry access) {
  const Config& c = config();
  Cell cell{c.heads + index, c.extras + 2 * index, granule << c.granule_shift[kGlobal]};
  inspect_cell(self, cell, access, true, false);
  record_in_cell(self, cell, access);
}

// Checks `rows` runs of `count` cells, which lie `stride` cells apart. One thread checks a whole
// copy and must not wait for each cell in turn, so it claims a batch from each of two rows at once.
__device__ __noinline__ inline void check_runs(Self self, u64 index, u64 granule, u32 count,
                                               u32 rows, u64 stride, Entry access) {
  // Two reads in different clusters subsume a third.
  constexpr u32 kCovered = 1 << kExtrasShift | kOtherBlock << kCoverShift, kRun = 8;
  Entry* heads = config().heads + index;
  __builtin_assume(__isGlobal(heads));
#pragma unroll 1
  for (u32 row = 0; row < rows; row += 2) {
#pragma unroll 1
    for (u32 first = 0; first < count; first += kRun) {
      auto offset = [&](u32 step) { return (row + step / kRun) * stride + first + step % kRun; };
      Entry seen[2 * kRun];
#pragma unroll
      for (u32 step = 0; step < 2 * kRun; ++step) {
        bool exists = row + step / kRun < rows && first + step % kRun < count;
        seen[step] = exists ? atomicCAS(heads + offset(step), 0, access) : 0;
      }
      u32 taken = 0;
#pragma unroll
      for (u32 step = 0; step < 2 * kRun; ++step) {
        bool is_covered = (seen[step] & (kClass | kSpare)) == (kCovered | (access & kClass));
        taken |= (seen[step] && seen[step] != access && !is_covered) << step;
      }
#pragma unroll 1
      for (; taken; taken &= taken - 1) {
        u64 at = offset(__ffs(taken) - 1);
        check_claimed(self, index + at, granule + at, access);
      }
    }
  }
}

// Checks rows of global memory. In a window, their cells are as regular as they are.
__device__ __forceinline__ void check_rows(Self self, Rows rows, u32 bytes, Entry access) {
  u32 shift = config().granule_shift[kGlobal];
  u64 first = rows.address & kWithinSpace, extent = (rows.count - 1) * rows.stride + bytes;
  bool is_regular = false;
#pragma unroll 1
  for (const Window& window : config().windows) {
    is_regular |=
        first - window.first < window.bytes && first + extent - window.first <= window.bytes;
  }
  u32 together = is_regular && rows.stride % (1 << shift) == 0 ? rows.count : 1;
#pragma unroll 1
  for (u32 row = 0; row < rows.count; row += together, first += rows.stride) {
    u64 granule = first >> shift, end = (first + bytes - 1 >> shift) + 1;
#pragma unroll 1
    for (u64 count; granule < end; granule += count) {
      u64 index = find_cell(self, granule << shift);
      if (index == kNoCell) return;
      count =
          min(end - granule, is_regular ? ~0ull : (1u << kPageShift) - index % (1u << kPageShift));
      check_runs(self, index, granule, count, together, rows.stride >> shift, access);
    }
  }
}

// The global side of a copy: the box of a tensor, or else consecutive bytes.
__device__ __noinline__ inline void check_global_side(Self self, Box* box, u64 address, u32 bytes,
                                                      u32 tag) {
  Entry access = thread(self).entry(tag);
#pragma unroll 1
  for (u32 left = box ? box->rows : 1; left;) {
    Rows rows = box ? box->next_rows(left) : Rows{address, 0, 1};
    if (rows.address) check_rows(self, rows, box ? box->inside : bytes, access);
    left -= rows.count;
  }
}

// The operands of a copy, other than its box. A tag of zero stands for a side that needs no check.
struct Copy {
  u64 target, source;
  u32 bytes;  // that its mbarrier counts, and that its tile has unless it has a box
  u32 barrier, blocks;
  u32 target_tag, source_tag, signal_tag;
};

__device__ __forceinline__ void check_source(Self self, const Copy& copy, Box* box,
                                             u32 tile_bytes) {
  if (copy.source_tag & kCheckedInGlobal) {
    check_global_side(self, box, copy.source, copy.bytes, copy.source_tag);
  } else if (copy.source_tag & kCheckedInShared) {
    check_tile(self, thread(self).shared_place(copy.source), tile_bytes, copy.source_tag, 0, 0);
  }
}

// Checks a copy. Without a `signal_tag` it goes to global memory, in a bulk group. `blocks` is the
// mask of a multicast, or zero. Only st.async and red.async have no source, and are generic.
__device__ __noinline__ inline void check_copy(Self self, Copy copy, Box* box, bool is_proxied) {
  Thread& me = thread(self);
  u32 tile_bytes = box ? box->rows * box->pitch : copy.bytes;
  if (!copy.bytes) return;
  if (tile_bytes >> kBlockPlaceShift) return note(kSharedOutOfBounds);
  if (!copy.signal_tag) {
    check_source(self, copy, box, tile_bytes);
    if (copy.target_tag & kCheckedInGlobal) {
      check_global_side(self, box, copy.target, copy.bytes, copy.target_tag);
    }
    return;
  }
  u32 blocks =
      kClusters && copy.blocks ? copy.blocks : 1u << rank_at(copy.target, kMayBeRemote) % 32;
  // The source is free once the issuer's own part has landed, or if it has none the first.
  u32 source_rank = blocks >> block().rank & 1 ? block().rank : __ffs(blocks) - 1;
#pragma unroll 1
  for (; blocks; blocks &= blocks - 1) {
    u32 rank = __ffs(blocks) - 1, barrier = rank << kRankShift | offset_of(copy.barrier);
    Pending signal = signal_mbarrier(self, barrier, copy.bytes, copy.signal_tag);
    if (!signal.token) continue;
    bool needs_group =
        rank == source_rank && copy.source_tag & (kCheckedInGlobal | kCheckedInShared);
    if (needs_group) check_source(self, copy, box, tile_bytes);
    if (u32 tag = as_shared(copy.target_tag); tag & kCheckedInShared) {
      u64 place = me.cluster_place(rank, copy.target);
      tag |= tag & kStrength ? 0 : signal.entry & kFirstPhase;
      if (!is_proxied) check_parts(self, place, tile_bytes, tag, 0);
      needs_group |=
          !is_proxied || check_tile(self, place, tile_bytes, tag, signal.token, signal.value);
    }
    if (needs_group) {
      end_group(self, kSignalled, signal.token, signal.value);
    } else {
      advance(me, me.clock());
    }
  }
  cluster_fence();
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
