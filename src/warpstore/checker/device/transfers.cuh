// Checks of the wide asynchronous accesses: bulk and tensor copies, and the operands of wgmma.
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

// The first and the last chunk of a core matrix between them lie in every line that it touches. So
// a thread takes half of one, and answers for the line of that half's outer chunk.
__device__ __forceinline__ u32 outer_chunk(const Product& product, bool is_b, u32 half) {
  return product.chunk(is_b, half / 2 * 8 + half % 2 * 7);
}

// Checks half of a core matrix against the cells, in a line that has had other writes.
__device__ __noinline__ inline void check_chunks(Self self, Product product, bool is_b, u32 half) {
  u32 outer = outer_chunk(product, is_b, half);
  bool is_split = (in_lines(outer_chunk(product, is_b, half ^ 1)) ^ in_lines(outer)) >> kLineShift;
#pragma unroll 1
  for (u32 step = 0; step < 8; ++step) {
    u32 offset = product.chunk(is_b, half / 2 * 8 + step);
    if (is_split ? (in_lines(offset) ^ in_lines(outer)) >> kLineShift : step / 4 != half % 2)
      continue;
#pragma unroll 1
    for (u32 at = 0; at < kChunkBytes; at += 1u << config().granule_shift[kShared]) {
      check_granule(self, thread(self).shared_place(offset + at), product.entry, kProxied);
    }
  }
}

// Checks the reads of a wgmma. The threads of its warpgroup share B, and each warp has its own rows
// of A.
__device__ __forceinline__ void check_product(Self self, u64 a, u64 b, u32 a_rows, u32 b_rows,
                                              u32 transposed, u32 tag) {
  const Thread& me = thread(self);
  Counters& counters = counters_of(me.self);
  u32 rank = Thread::rank_at(self), in_group = rank % 128, index = counters.products++;
  Product product{me.entry(tag),  counters.groups[0], u8(a_rows / 8), u8(b_rows / 8),
                  u8(transposed), lap_of(index),      {a, b}};
  u32 halves[] = {in_group / 32 * 8 + rank % 32, (in_group * (b_rows / 2) + 127) / 128};
  bool has_half[] = {rank % 32 < a_rows / 8, 128 * halves[1] < (in_group + 1) * (b_rows / 2)};
  if (rank % 32 == 0) *product_at(block().rank, rank / 32, index) = product;
  learn(self, product_token(block().rank, rank / 128), product.group + 1);
  align_lines(0);
  u32 offsets[2];
  Line* lines[2];
#pragma unroll
  for (u32 is_b = 0; is_b < 2; ++is_b) {
    offsets[is_b] = has_half[is_b] ? outer_chunk(product, is_b, halves[is_b]) : 0;
    if (offsets[is_b] + kChunkBytes > shadowed_bytes()) {
      note(kSharedOutOfBounds);
      offsets[is_b] = has_half[is_b] = 0;
    }
    lines[is_b] =
        in_zeroed<Line>(block().rank, arena().lines_at + (in_lines(offsets[is_b]) >> kLineShift) *
                                                             arena().line_bytes);
    if (has_half[is_b]) max_relaxed(&lines[is_b]->groups[0].x + rank / 128, product.group + 1);
  }
  // Lane 0's record must be there before any lane looks.
  __syncwarp();
  cluster_fence();
  Pending writes[] = {peek(&lines[0]->write), peek(&lines[1]->write)};
  u32 writers[] = {peek(&lines[0]->use.warps[1]), peek(&lines[1]->use.warps[1])};
  bool are_over[] = {is_over(self, writes[0]), is_over(self, writes[1])};
#pragma unroll
  for (u32 is_b = 0; is_b < 2; ++is_b) {
    if (!has_half[is_b]) continue;
    if (!are_over[is_b])
      suspect(self, writes[is_b].entry, product.entry, me.shared_place(offsets[is_b]));
    if (writers[is_b]) check_chunks(self, product, is_b, halves[is_b]);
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
