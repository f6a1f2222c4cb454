// Checks of bulk and tensor copies.
#pragma once

#include "accesses.cuh"
#include "phases.cuh"
#include "tiles.cuh"

namespace ws {
namespace detail {
namespace checking {

// One thread checks a whole copy, and must not wait for each cell in turn. So it claims the cells
// with atomics whose results it ignores, fetches them all, and then looks at what it got.
enum Pass : u32 { kClaim, kFetch, kVerify };

__device__ __forceinline__ Entry load_cached(const Entry* head) {
  Entry entry;
  asm volatile("ld.global.ca.u64 %0, [%1];" : "=l"(entry) : "l"(head) : "memory");
  return entry;
}

// Verifies the cells of a copy, and checks those that it did not get.
__device__ __noinline__ inline void verify_cells(Self self, u64 index, u64 granule, u32 count,
                                                 Entry access) {
  // Two reads in different clusters subsume a third.
  constexpr u32 kCovered = 1 << kExtrasShift | kOtherBlock << kCoverShift;
  const Config& c = config();
#pragma unroll 1
  for (u64 end = index + count; index < end; ++index, ++granule) {
    Entry head = load_cached(c.heads + index);
    if (head == access || (head & (kClass | kSpare)) == (kCovered | (access & kClass))) continue;
    Cell cell{c.heads + index, c.extras + 2 * index, granule << c.granule_shift[kGlobal]};
    if (head) inspect_cell(self, cell, access, true, false);
    record_in_cell(self, cell, access);
  }
}

// Makes one pass over `rows` runs of `count` cells, which lie `stride` cells apart.
__device__ __noinline__ inline void check_runs(Self self, u64 index, u64 granule, u32 count,
                                               u32 rows, u64 stride, Entry access, Pass pass) {
  Entry* heads = config().heads + index;
  __builtin_assume(__isGlobal(heads));
#pragma unroll 1
  for (; rows; --rows, heads += stride, index += stride, granule += stride) {
    if (pass == kClaim) {
#pragma unroll 8
      for (u32 cell = 0; cell < count; ++cell) atomicCAS(heads + cell, 0, access);
    } else if (pass == kFetch) {
#pragma unroll 1
      for (u32 cell = 0; cell < count + 3; cell += 4) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(heads + min(cell, count - 1)));
      }
    } else {
      bool is_claimed = true;
#pragma unroll 8
      for (u32 cell = 0; cell < count; ++cell) is_claimed &= load_cached(heads + cell) == access;
      if (!is_claimed) verify_cells(self, index, granule, count, access);
    }
  }
}

// Makes one pass over rows of global memory. In a window, their cells are as regular as they are.
__device__ __forceinline__ void check_rows(Self self, Rows rows, u32 bytes, Entry access,
                                           Pass pass) {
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
      check_runs(self, index, granule, count, together, rows.stride >> shift, access, pass);
    }
  }
}

// The global side of a copy: the box of a tensor, or else consecutive bytes.
__device__ __noinline__ inline void check_global_side(Self self, Box* box, u64 address, u32 bytes,
                                                      u32 tag) {
  Entry access = thread(self).entry(tag);
#pragma unroll 1
  for (u32 pass = kClaim; pass <= kVerify; ++pass) {
    if (box) box->rewind();
#pragma unroll 1
    for (u32 left = box ? box->rows : 1; left;) {
      Rows rows = box ? box->next_rows(left) : Rows{address, 0, 1};
      if (rows.address) check_rows(self, rows, box ? box->inside : bytes, access, Pass(pass));
      left -= rows.count;
    }
    if (pass == kClaim) fence();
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
