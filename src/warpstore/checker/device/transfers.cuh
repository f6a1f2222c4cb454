// Checks of the wide asynchronous accesses: bulk and tensor copies, and the operands of wgmma.
#pragma once

#include "accesses.cuh"
#include "footprints.cuh"
#include "phases.cuh"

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

// Makes one pass over consecutive bytes of global memory.
__device__ __noinline__ inline void check_row(Self self, u64 first, u32 bytes, Entry access,
                                              Pass pass) {
  u32 shift = config().granule_shift[kGlobal];
  u64 granule = (first & kWithinSpace) >> shift,
      end = ((first & kWithinSpace) + bytes - 1 >> shift) + 1;
#pragma unroll 1
  while (granule < end) {
    u64 index = find_cell(self, granule << shift);
    if (index == kNoCell) return;
    u32 count = min(end - granule, (1u << kPageShift) - index % (1u << kPageShift));
    Entry* heads = config().heads + index;
    __builtin_assume(__isGlobal(heads));
    // Two reads in different clusters subsume a third.
    constexpr u32 kCovered = 1 << kExtrasShift | kOtherBlock << kCoverShift;
    if (pass == kClaim) {
#pragma unroll 4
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
#pragma unroll 1
      for (u32 cell = 0; cell < count && !is_claimed; ++cell) {
        Entry head = load_cached(heads + cell);
        if (head == access || (head & (kClass | kSpare)) == (kCovered | (access & kClass)))
          continue;
        Cell slow{heads + cell, config().extras + 2 * (index + cell), granule + cell << shift};
        if (head) inspect_cell(self, slow, access, true, false);
        record_in_cell(self, slow, access);
      }
    }
    granule += count;
  }
}

// The global side of a copy: the box of a tensor, or else consecutive bytes.
__device__ __forceinline__ void check_rows(Self self, Box* box, u64 address, u32 bytes, u32 tag) {
  Entry access = thread(self).entry(tag);
#pragma unroll 1
  for (u32 pass = kClaim; pass <= kVerify; ++pass) {
    if (box) box->rewind();
#pragma unroll 1
    for (u32 rows = box ? box->rows : 1; rows; --rows) {
      u64 row = box ? box->next_row() : address;
      if (row) check_row(self, row, box ? box->inside : bytes, access, Pass(pass));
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
    check_rows(self, box, copy.source, copy.bytes, copy.source_tag);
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
      check_rows(self, box, copy.target, copy.bytes, copy.target_tag);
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

// Checks the reads of a wgmma. The threads of its warpgroup share the chunks of A and of B, so that
// each warp has its own rows of A.
__device__ __forceinline__ void check_product(Self self, u64 a, u64 b, u32 a_rows, u32 b_rows,
                                              u32 transposed, u32 tag) {
  const Thread& me = thread(self);
  u32 rank = rank_of(me.self), warpgroup = rank / 128,
      token = product_token(block().rank, warpgroup);
  Pending read{me.entry(tag), token + 1, counters_of(me.self).groups[0]};
  u64 base = me.shared_place(0);
  u32 shift = config().granule_shift[kShared], end = shadowed_bytes();
  learn(self, token, read.value + 1);
#pragma unroll 1
  for (u32 step = 0; step < 4; ++step) {
    bool is_b = step % 2, checks = step >= 2;
    if (step == 2) cluster_fence();
    u32 chunks = 2 * (is_b ? b_rows : a_rows), last_line = ~0u, writers = 0;
#pragma unroll 1
    for (u32 chunk = (rank % 128 * chunks + 127) / 128; 128 * chunk < (rank % 128 + 1) * chunks;
         ++chunk) {
      u32 offset = operand_chunk(is_b ? b : a, transposed >> is_b & 1, chunk);
      if (offset + kChunkBytes > end) return note(kSharedOutOfBounds);
      u64 place = base + offset;
      if (offset >> kLineShift != last_line) {
        last_line = offset >> kLineShift;
        Line& line = line_at(place);
        if (!checks) {
          u32* group = &line.groups[0].x + warpgroup;
          raise(group, peek(group), read.value + 1);
        } else {
          writers = peek(&line.use).warps[1];
          if (Pending write = peek(&line.write); !is_over(self, write)) {
            suspect(self, write.entry, read.entry, place);
          }
        }
      }
      if (!checks) post(product_at(place, warpgroup), read);
#pragma unroll 1
      for (u32 at = 0; writers && at < kChunkBytes; at += 1u << shift) {
        check_granule(self, place + at, read.entry, kProxied);
      }
    }
  }
}

__device__ __forceinline__ void wait_for_products(Self self, u32 unfinished) {
  const Thread& me = thread(self);
  u32 groups = counters_of(me.self).groups[0];
  learn(self, product_token(block().rank, rank_of(me.self) / 128) + 1,
        groups - min(groups, unfinished));
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
