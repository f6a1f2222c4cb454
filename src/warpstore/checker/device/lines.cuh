// Shared memory in a kernel with phases. Above the cells is a coarse shadow of one Line a KiB.
//
// A copy of many KiB has one thread to check it, which cannot visit every cell. So a copy that
// covers a whole line is recorded there, and the line summarises all other accesses to it. Only
// where the summary cannot prove them ordered does the copy look at the cells. The operands of
// wgmma are recorded by their descriptors, and summarised in the same way.
//
// Invariants
// - Every access first records itself, then fences, and then checks the others' records. So of two
//   that run at once, at least one sees the other.
// - A summary's times and groups are at least those of what it stands for.
// - A line's `write` and `read` subsume what they replace, or their race has been reported.
//
// Pairs
// - The fences between recording and checking are sequentially consistent, and pair with each
// other.
#pragma once

#include "footprints.cuh"
#include "readers.cuh"

namespace ws {
namespace detail {
namespace checking {

constexpr u32 kLineShift = 10, kLineBytes = 1 << kLineShift, kChunkBytes = 16;

// An access that is over once a token has passed a value.
struct alignas(16) Pending {
  Entry entry;
  u32 token, value;
};

struct alignas(16) LineUse {
  Entry read;  // the last copy from the whole line
  // By whether they write: the warps with other accesses since the last copy to the whole line.
  u32 warps[2];
};

// A mask of warps has a bit for each remainder by 32.
struct alignas(16) Line {
  Pending write;  // the last copy to the whole line
  LineUse use;
  uint4 groups[2];  // for each warpgroup: 1 + the last group of products that read the line
  // The warps with a ReaderSet of reads in `x`, and with one of atomics in `y`. If `z` is set, its
  // chunks have had copies.
  uint4 sets;
  // After it, by whether they write and then by warp: the time of the last access.

  __device__ __forceinline__ u32* times(bool writes) {
    return reinterpret_cast<u32*>(this + 1) + writes * arena().reader_warps;
  }
};

__device__ __forceinline__ u32 offset_of(u64 place) {
  return u32(place) % (1u << kBlockPlaceShift);
}

// Returns the rank of the block whose shared memory holds a place.
__device__ __forceinline__ u32 owner_of(u64 place) {
  return block_rank_of(place >> kBlockPlaceShift << config().block_shift);
}

// Fixes where the cluster's lines start, unless that is done. Tiles need only be aligned to 128
// bytes, so if a copy comes before any other access, the lines start where its tile does.
__device__ __forceinline__ void align_lines(u32 offset) {
  if (load_volatile(&block().line_bias)) return;
  u32 wanted = kLineBytes + -offset % kLineBytes / 128 * 128;
  u32 found = atomicCAS(&cluster_header().line_bias, 0, wanted);
  store_volatile(&block().line_bias, found ? found : wanted);
}

// Returns an offset from the start of the first line.
__device__ __forceinline__ u32 in_lines(u64 place) {
  return offset_of(place) + load_volatile(&block().line_bias) % kLineBytes;
}

__device__ __forceinline__ Line& line_at(u64 place) {
  u32 offset = arena().lines_at + (in_lines(place) >> kLineShift) * arena().line_bytes;
  return *in_zeroed<Line>(owner_of(place), offset);
}

// Returns the last copy to a chunk, of those that covered only part of its line.
__device__ __forceinline__ Pending* chunk_at(u64 place) {
  return in_zeroed<Pending>(owner_of(place), arena().chunks_at) + offset_of(place) / kChunkBytes;
}

__device__ __forceinline__ Entry* shared_heads(SharedCells cells, u32 rank) {
  return kCellsInArena ? in_zeroed<Entry>(rank, sizeof(ClusterHeader))
                       : &in_shared<Entry>(cells.heads);
}

__device__ __forceinline__ Cell arena_cell(u64 place) {
  u32 index = offset_of(place) >> config().granule_shift[kShared], rank = owner_of(place);
  return {shared_heads({}, rank) + index, in_scratch<Entry>(rank, arena().extras_at) + 2 * index,
          place};
}

// A wgmma, in its warp's ring buffer. Its operands are in the order A, B.
struct alignas(16) Product {
  Entry entry;
  u32 group;
  u8 a_chunks, b_chunks;  // in units of 16
  u8 transposed;          // a bit for each operand
  u8 lap;                 // of the ring, so that one which is being replaced can be told
  u64 descriptors[2];

  __device__ __forceinline__ u32 chunks(bool is_b) const {
    return 16 * (is_b ? b_chunks : a_chunks);
  }

  // Returns the offset of a chunk. They are numbered by core matrix, of which each has eight.
  __device__ __forceinline__ u32 chunk(bool is_b, u32 number) const {
    bool is_transposed = transposed >> is_b & 1;
    if (!is_transposed) number = number / 16 * 16 + number % 8 * 2 + number / 8 % 2;
    return operand_chunk(is_b ? descriptors[1] : descriptors[0], is_transposed, number);
  }
};
constexpr u32 kProducts = 128;

__device__ __forceinline__ u8 lap_of(u32 index) { return block().generation + index / kProducts; }

__device__ __forceinline__ Product* product_at(u32 rank, u32 warp, u32 index) {
  return in_scratch<Product>(rank, arena().products_at) + warp * kProducts + index % kProducts;
}

// Returns whether an entry came before the last copy to its whole line, which then subsumes it.
__device__ __forceinline__ bool is_overwritten(Entry earlier, u64 place) {
  if (place >> kSpaceShift != kShared || !arena().has_wide_accesses || is_async(earlier))
    return false;
  u32 warps = peek(&line_at(place).use.warps[!!(earlier & kWrites)]);
  return peek(&line_at(place).write).entry && !(warps >> reader_warp(earlier) % 32 & 1);
}

__device__ __forceinline__ u32 shadowed_bytes() {
  return min(offset_of(block().cells.end), block().cells.count << config().granule_shift[kShared]);
}

// Returns whether the bytes are in shared memory, and leaves a gap if not.
__device__ __forceinline__ bool is_shadowed(u64 place, u32 bytes) {
  bool inside = u64(offset_of(place)) + bytes <= shadowed_bytes();
  if (!inside) note(kSharedOutOfBounds);
  return inside;
}

__device__ __forceinline__ bool is_over(Self self, Pending pending) {
  return !pending.entry | VectorClock(self).token(pending.token) > pending.value;
}

// Checks an access against a cell's entries, and leaves the cell as it is. With `is_proxied`, the
// access is one of the async proxy. Returns false if the cell is escalated.
__device__ __forceinline__ bool inspect_cell(Self self, Cell cell, Entry access, bool is_proxied,
                                             bool reports_races) {
  CellEntries entries = entries_of(self, cell);
  if (entries.back & kSpare) return false;
#pragma unroll 1
  for (u32 step = 0; step < 3 && entries.front; ++step, entries.rotate()) {
    Entry entry = entries.front;
    if (!conflict(entry, access)) continue;
    if (!thread(self).follows(entry, distance(entry, access))) {
      if (reports_races) suspect(self, entry, access, cell.place);
    } else if (kPhases && is_proxied) {
      require_proxy_fence(self, entry, access, cell.place);
    } else if (is_noncoherent(access)) {
      report(self, entry, access, cell.place, kStale);
    }
  }
  return true;
}

__device__ __noinline__ inline void record_in_cell(Self self, Cell cell, Entry access) {
  check_cell(self, cell, access);
}

// How check_granule() treats an access.
constexpr u32 kProxied = 1;    // it is one of the async proxy
constexpr u32 kIsInCell = 2;   // the cell has recorded it, and so checked it
constexpr u32 kIsInChunk = 4;  // it is a copy that its chunk has recorded, and subsumes the cell

// Checks an access against a granule's cell and its ReaderSets.
__device__ __noinline__ inline void check_granule(Self self, u64 place, Entry access, u32 how) {
  Cell cell = arena_cell(place);
  uint4 sets = peek(&line_at(place).sets);
  if (Pending copy = sets.z ? peek(chunk_at(place)) : Pending{};
      copy.entry != access && share_cluster(copy.entry, access) && !is_over(self, copy)) {
    suspect(self, copy.entry, access, place);
  }
  if (!(how & kIsInCell) && !inspect_cell(self, cell, access, how & kProxied, true)) {
    record_in_cell(self, cell, access);
  } else if (Entry head = how & kIsInChunk ? load_volatile(cell.head) : 0;
             head && !(head & kCellLocked) && extras_of(head) != kEscalated) {
    // Whatever came to the cell since it was inspected will see the chunk.
    atomicCAS(cell.head, head, 0);
  }
  u32 index = offset_of(place) >> config().granule_shift[kShared];
#pragma unroll 1
  for (u32 atomic = 0; atomic < 2; ++atomic) {
    u32 theirs = atomic ? kWideAtomic | kWrites : 0;
#pragma unroll 1
    for (u32 warps = atomic ? sets.y : access & kWrites ? sets.x : 0; warps; warps &= warps - 1) {
#pragma unroll 1
      for (u32 warp = __ffs(warps) - 1; warp < arena().reader_warps; warp += 32) {
        Entry identity = entry_of_warp(thread(self), warp, theirs);
        if (!conflict(identity, access)) continue;
        ReaderSet* set = sets_of(owner_of(place), atomic, warp) + index;
        ReaderSet seen = peek(set);
        if (!(seen.words[0].word | seen.words[1].word)) continue;
        check_readers(self, seen, identity, access, place);
        if (Readers last = seen.words[seen.words[1].time() > seen.words[0].time()];
            how & kProxied && atomic && !unordered_lanes(self, last, identity)) {
          require_proxy_fence(self, last.entry(identity, __ffs(last.lanes()) - 1), access, place);
        }
        if (how & (kIsInCell | kIsInChunk) && (access & kClass) == kWrites) post(set, {});
      }
    }
  }
}

// Returns the offset of a chunk of the product's operands that overlaps a range, or zero.
__device__ __forceinline__ u32 find_overlap(const Product& product, u32 first, u32 end) {
#pragma unroll 1
  for (u32 is_b = 0; is_b < 2; ++is_b) {
#pragma unroll 1
    for (u32 chunk = 0; chunk < product.chunks(is_b); ++chunk) {
      u32 offset = product.chunk(is_b, chunk);
      if (offset < end && first < offset + kChunkBytes) return max(offset, first);
      // A core matrix spans no more than a line.
      if (offset > end + kLineBytes || first > offset + kLineBytes) chunk |= 7;
    }
  }
  return 0;
}

// Checks a write against the products of a warpgroup, other than its first `finished` groups.
__device__ __noinline__ inline void search_products(Self self, u64 first, u32 bytes, Entry access,
                                                    u32 warpgroup, u32 finished) {
  const Config& c = config();
  u32 rank = owner_of(first), start = offset_of(first);
#pragma unroll 1
  for (u32 warp = 4 * warpgroup; warp < min(4 * warpgroup + 4, arena().warps); ++warp) {
    u32 count =
        peek(&counters_of(u64(rank) << c.block_shift | u64(32 * warp) << c.thread_shift).products);
#pragma unroll 1
    for (u32 index = count; index--;) {
      if (count - index > kProducts) return note(kProductsLost);
      const uint4* quads = reinterpret_cast<const uint4*>(product_at(rank, warp, index));
      uint4 both[] = {peek(quads), peek(quads + 1)};
      Product product;
      memcpy(&product, both, sizeof product);
      // Such a one has yet to look at the line, and will see this write.
      if (product.lap != lap_of(index)) continue;
      if (product.group < finished) break;
      if (u32 offset = find_overlap(product, start, start + bytes)) {
        bool is_begun = VectorClock(self).token(product_token(rank, warpgroup)) > product.group;
        return suspect(self, product.entry, access, first - start + offset,
                       is_begun ? kNoWait : kUnordered);
      }
    }
  }
}

// Checks a write to one line against the products that may still read it.
__device__ __noinline__ inline void check_products(Self self, u64 first, u32 bytes, Entry access) {
#pragma unroll 1
  for (u32 warpgroup = 0; warpgroup < warpgroups(); ++warpgroup) {
    u32 latest = peek(&line_at(first).groups[0].x + warpgroup);
    if (!latest) continue;
    u32 finished = VectorClock(self).token(product_token(owner_of(first), warpgroup) + 1);
    if (latest > finished) search_products(self, first, bytes, access, warpgroup, finished);
  }
}

__device__ __forceinline__ void set_bit(u32* mask, u32 seen, u32 warp) {
  if (u32 bit = 1u << warp % 32; !(seen & bit)) or_relaxed(mask, bit);
}

// Checks an access to part of one line. A plain read or an untracked atomic goes to a ReaderSet,
// and a copy that is over with a token's phase goes to its chunks.
__device__ __forceinline__ void check_part(Self self, u64 first, u32 bytes, u32 tag, u32 how,
                                           u32 token, u32 phase) {
  const Thread& me = thread(self);
  Entry access = me.entry(tag);
  Line& line = line_at(first);
  u32 shift = config().granule_shift[kShared], warp = reader_warp(access);
  bool writes = tag & kWrites;
  bool is_in_set = !is_async(tag) && (!(tag & kClass) || tag & kIsUntrackedAtomic);
  if (arena().has_wide_accesses) {
    // The time of an asynchronous access says nothing of when it is over.
    u32 time = is_async(tag) ? last_time() : me.clock();
    u32 *latest = line.times(writes) + warp, *warps = &line.use.warps[writes];
    u32 seen = peek(warps);
    raise(latest, peek(latest), time);
    set_bit(warps, seen, warp);
  }
  if (u32* warps = &line.sets.x + writes; is_in_set) set_bit(warps, peek(warps), warp);
  u64 start = first >> shift << shift;
  if (token) set_bit(&line.sets.z, peek(&line.sets.z), 0);
#pragma unroll 1
  for (u64 place = first; token && place < first + bytes; place += kChunkBytes) {
    Pending old = peek(chunk_at(place));
    old.entry = exchange_relaxed(&chunk_at(place)->entry, access);
    store_relaxed(reinterpret_cast<u64*>(&chunk_at(place)->token), u64(phase) << 32 | token);
    if (share_cluster(old.entry, access) && !is_over(self, old))
      suspect(self, old.entry, access, place);
  }
#pragma unroll 1
  for (u64 place = start; !token && place < first + bytes; place += 1u << shift) {
    ReaderSet* set = sets_of(owner_of(place), writes, warp) + (offset_of(place) >> shift);
    if (is_in_set && add_reader(self, set, access)) continue;
    if (how & kProxied) inspect_cell(self, arena_cell(place), access, true, false);
    record_in_cell(self, arena_cell(place), access);
  }
  cluster_fence();
  if (arena().has_wide_accesses) {
    if (Pending write = peek(&line.write); !is_over(self, write)) {
      suspect(self, write.entry, access, start);
    }
    if (Entry read = writes ? peek(&line.use).read : 0; read && !completion_time(self, read)) {
      suspect(self, read, access, start);
    }
    if (writes) check_products(self, first, bytes, access);
  }
#pragma unroll 1
  for (u64 place = start; place < first + bytes; place += 1u << shift) {
    check_granule(self, place, access, how | (token ? kIsInChunk : is_in_set ? 0 : kIsInCell));
  }
}

__device__ __noinline__ inline void check_parts(Self self, u64 first, u32 bytes, u32 tag, u32 how,
                                                u32 token = 0, u32 phase = 0) {
  if (!is_shadowed(first, bytes)) return;
  align_lines(0);
#pragma unroll 1
  for (u64 end = first + bytes, next; first < end; first = next) {
    next = min(first + kLineBytes - in_lines(first) % kLineBytes, end);
    check_part(self, first, next - first, tag, how, token, phase);
  }
}

// Empties the lines, and the ReaderSets that the last block here used. The whole block calls it.
__device__ __forceinline__ void clear_lines() {
  u32 rank = thread_in_block(), lanes = min(block_threads() - rank / 32 * 32, 32u);
  u32 cells = kLineBytes >> config().granule_shift[kShared], count = config().shared_cells / cells;
  char* lines = in_zeroed<char>(block().rank, arena().lines_at);
#pragma unroll 1
  for (u32 index = rank / 32; index < count; index += arena().warps) {
    uint4 sets = peek(&reinterpret_cast<Line*>(lines + index * arena().line_bytes)->sets);
#pragma unroll 1
    for (u64 used = u64(sets.y) << 32 | sets.x; used; used &= used - 1) {
      u32 bit = __ffsll(used) - 1;
#pragma unroll 1
      for (u32 warp = bit % 32; warp < arena().reader_warps; warp += 32) {
        // The last block's lines may have started up to a line earlier.
        ReaderSet* sets = sets_of(block().rank, bit / 32, warp);
#pragma unroll 1
        for (u32 cell = (index - !!index) * cells + rank % 32; cell < (index + 1) * cells;
             cell += lanes) {
          sets[cell] = {};
        }
      }
    }
  }
  asm volatile("barrier.sync 0;" ::: "memory");
  clear_together(lines, count * arena().line_bytes / sizeof(uint4));
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
