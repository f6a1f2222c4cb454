// x[indices]. A row is cut into chunks, a lane finds one chunk, and the warp copies all of them.
//
// Invariants
// - A cached page or row is copied with a seqlock read, as slots.cuh allows. A piece whose version
//   changed is copied again, under a reference or from the file.
//
// Pairs, which LaneGroup::sync extends from the lane that has a piece to those that copy it
// - The acquire in begin_read() pairs with the fence in publish(): the bytes.
// - The fence in copy_unreferenced() pairs with the one that follows drop_page(): a lane that saw a
//   new byte makes the new version visible, within the limits that slots.cuh states.
// - The fence in copy_pages() pairs with the release of an entry that is made absent: the host has
//   written the page.
#pragma once

#include "bypass.cuh"
#include "miss_list.cuh"
#include "row_cache.cuh"

// The layout is shared with gather_plan.py.
struct Batch {
  u64 traffic;
  MissList misses;
  Rows rows;
  RowCache row_cache;
  u64 pitch;  // from one row to the next in the file, which need not be their length
  u64 chunks, chunks_per_row;
  u64 epoch_bytes;  // zero if every miss should load its page
  u32 chunk_bytes;
  u32 cost;  // the traffic that one chunk counts as
  u32 chunks_per_warp;
  u16 allows_out_of_range;  // an index out of range gives zeros either way
  u16 is_scan;              // no row is wanted again soon, so pinned ones are not cached

  __device__ Admission admission(u64 number) const {
    return {cost, u32((traffic + number * cost) / epoch_bytes)};
  }
};

// Rows are the first to leave the GPU's L2, or they would push out the tables and tags. Loads are
// relaxed, since the slot may be getting another page.
struct StreamingAccess {
  __device__ static u128 load(const u128* source) { return load_in_passing(source); }
  __device__ static void store(u128* target, u128 value) {
    __stcs(reinterpret_cast<ulonglong2*>(target), {value.low, value.high});
  }
  template <class Word>
  __device__ static Word load(const Word* source) {
    return load_relaxed(source);
  }
  template <class Word>
  __device__ static void store(Word* target, Word value) {
    *target = value;
  }
};

// What is left to copy of one chunk.
struct Chunk {
  u64 offset = 0;
  char* target = nullptr;
  u32 left = 0;

  __device__ void advance(u32 bytes) { offset += bytes, target += bytes, left -= bytes; }
};

// Finds the chunk of each lane that `has` one. Those whose index is out of range get zeros.
__device__ __forceinline__ Chunk find_chunk(const Pages& pages, const void* indices, void* out,
                                            const Batch& batch, bool has, u64 number) {
  const Rows& rows = batch.rows;
  Chunk chunk;
  bool is_out_of_range = false;
  if (has) {
    u64 position = batch.chunks_per_row == 1 ? number : number / batch.chunks_per_row;
    u64 skip = (number - position * batch.chunks_per_row) * batch.chunk_bytes;
    u64 index = rows.index_at(indices, position), row = rows.row_of(index);
    is_out_of_range = row >= rows.count;
    if (is_out_of_range && !batch.allows_out_of_range) rows.report(pages, index);
    chunk.offset = rows.base + row * batch.pitch + skip;
    chunk.target = static_cast<char*>(out) + position * rows.bytes + skip;
    chunk.left = min(u64(batch.chunk_bytes), rows.bytes - skip);
  }
  if (kWarp.any(is_out_of_range)) {
    copy_pieces<StreamingAccess>(is_out_of_range, chunk.target, nullptr, chunk.left,
                                 batch.chunk_bytes);
    if (is_out_of_range) chunk.left = 0;
  }
  return chunk;
}

// The middle of a seqlock read, for each lane that `has` begun one.
__device__ __forceinline__ void copy_unreferenced(bool has, char* target, const char* source,
                                                  u32 bytes, u32 longest) {
  if (kWarp.any(has && (u32(u64(source) | u64(target)) | bytes) % 16)) {
    copy_pieces<StreamingAccess>(has, target, source, bytes, longest);
  } else {  // inline, since a call saves registers to memory, which costs a tenth of the rate
    const WarpScratch& scratch = share_pieces(has, target, source, bytes);
    move_words<u128, StreamingAccess>(scratch, kWarp.those(has).size(), longest);
  }
  fence();
  kWarp.sync();
}

// Copies bytes within one page if it is cached. Returns true for a lane that `wants` and has got
// them.
__device__ __forceinline__ bool copy_cached_page(const Pages& pages, bool wants, u64 offset,
                                                 u32 bytes, char* target, u32 longest) {
  const u32* entry = pages.table + (offset >> pages.page_shift);
  u32 seen = wants ? load_relaxed(entry) : 0, slot = seen & ~kResident;
  u64 version = seen & kResident ? pages.slots[slot].begin_read(entry) : 0;
  if (!kWarp.any(version)) return false;
  copy_unreferenced(version, target, pages.slot_data(slot) + pages.within_page(offset), bytes,
                    longest);
  bool copied = version && pages.slots[slot].version() == version;
  bool first_for_page = kWarp.agreeing(copied ? seen : 0).leads() && copied;
  if (first_for_page) pages.slots[slot].touch();
  u64 hits = kWarp.those(first_for_page).size();
  if (kWarp.leads()) add_relaxed(&pages.counters().hits, hits);
  return copied;
}

// Does the same for a whole row, from the row cache.
__device__ __forceinline__ bool copy_cached_row(const Pages& pages, RowCache cache, bool wants,
                                                u64 row, u32 bytes, char* target) {
  Way way = wants ? find_row(pages, cache, row) : Way{};
  if (!kWarp.any(way.data)) return false;
  copy_unreferenced(way.data, target, way.data, bytes, bytes);
  bool copied = way.data && way.is_unchanged();
  if (copied) way.count_use();
  u64 hits = kWarp.those(copied).size();
  if (kWarp.leads()) add_relaxed(&pages.counters().hits, hits);
  return copied;
}

// One try at loading a row into the row cache. Whole warps call each step.
struct RowLoad {
  Way way;
  bool is_settled = false;  // or else the lane should look for its row again
  bool reads = false;       // a lane that is settled and does not read should load its pages

  __device__ __forceinline__ void begin(const Pages& pages, RowCache cache, Admission admission,
                                        bool wants, u64 row, u32 bytes, u32 salt) {
    is_settled = wants;
    way = claim_way(pages, cache, is_settled, row, salt);
    reads = is_settled && admission.bypasses(pages, row * bytes >> pages.page_shift);
  }

  // Returns where the row is to be read to.
  __device__ char* into(char* target) const { return way.data ? way.data : target; }

  __device__ __forceinline__ void finish(bool arrived, u32 bytes, char* target) const {
    copy_pieces<StreamingAccess>(reads && way.data, target, way.data, bytes, bytes);
    if (way.data) way.finish_loading(arrived);
    kWarp.sync();
  }

  // Reads the row, and finishes.
  __device__ __forceinline__ void fetch(const ArrayState& array, u64 offset, u32 bytes,
                                        char* target) const {
    finish(fetch_rows(array, reads, offset, bytes, into(target), bytes), bytes, target);
  }
};

// Reads rows through the row cache, so that lanes which miss on one row make one read. Returns
// false for a lane that should load its row's pages instead.
__device__ __forceinline__ bool load_rows(const Pages& pages, RowCache cache, Admission admission,
                                          bool wants, u64 row, u32 bytes, char* target) {
  const ArrayState& array = *pages.state;
  u64 page = row * bytes >> pages.page_shift;
  bool is_done = false;
  PageWait wait;
  for (u32 salt = scramble(u32(row)) + admission.epoch;; ++salt) {
    wants = wants && !admission.admits(pages, load_relaxed(pages.table + page));
    if (!kWarp.any(wants) || kWarp.any(array.faults.giving_up())) return is_done;
    RowLoad load;
    load.begin(pages, cache, admission, wants, row, bytes, salt);
    load.fetch(array, row * bytes, bytes, target);
    wants &= !load.is_settled;
    is_done |= load.reads;
    while (kWarp.any(wants) && !kWarp.any(wants && !is_loading(cache, row))) {
      if (!wait.pause(array, kWarp)) return is_done;
    }
    bool hits = kWarp.any(wants) && copy_cached_row(pages, cache, wants, row, bytes, target);
    wants &= !hits;
    is_done |= hits;
    if (!kWarp.any(load.is_settled || hits) && !wait.pause(array, kWarp)) return is_done;
  }
}

__device__ __forceinline__ bool keeps_rows(const Pages& pages, const Batch& batch) {
  return batch.row_cache.table && kWarp.any(load_relaxed(&pages.state->keeps_rows));
}

__device__ __forceinline__ void copy_cached_pages(const Pages& pages, const Batch& batch,
                                                  Chunk& chunk) {
  u32 longest = min(batch.chunk_bytes, pages.page_bytes());
  for (bool hits = chunk.left; kWarp.any(hits); hits = hits && chunk.left) {
    u32 part = min(chunk.left, pages.page_bytes() - pages.within_page(chunk.offset));
    hits = copy_cached_page(pages, hits, chunk.offset, part, chunk.target, longest);
    if (hits) chunk.advance(part);
  }
}

__device__ __forceinline__ void copy_cached_rows(const Pages& pages, const Batch& batch,
                                                 Chunk& chunk) {
  if (!keeps_rows(pages, batch)) return;
  u32 bytes = batch.chunk_bytes;
  if (chunk.left) {  // the row cache has whole rows
    u32 done = bytes - chunk.left;
    chunk = {chunk.offset - done, chunk.target - done, bytes};
  }
  if (copy_cached_row(pages, batch.row_cache, chunk.left, chunk.offset / bytes, bytes,
                      chunk.target)) {
    chunk.left = 0;
  }
}

// Returns whether the file is current for a chunk, which may end on the next page. It is not for a
// page that is dirty.
__device__ __forceinline__ bool is_in_file(const Pages& pages, const Chunk& chunk) {
  u64 first = chunk.offset >> pages.page_shift;
  u64 last = (chunk.offset + chunk.left - 1) >> pages.page_shift;
  return load_relaxed(pages.table + first) < kResident &&
         (last == first || load_relaxed(pages.table + last) < kResident);
}

// Copies what is left of the chunk with this number: through its pages, or past the cache.
__device__ __forceinline__ void copy_pages(const Pages& pages, const Batch& batch, Chunk chunk,
                                           u64 number) {
  const ArrayState& array = *pages.state;
  while (kWarp.any(chunk.left)) {
    u64 page = chunk.offset >> pages.page_shift;
    if (batch.epoch_bytes || batch.is_scan) {
      bool bypasses = chunk.left && is_in_file(pages, chunk) &&
                      ((batch.is_scan && array.zero_copy.find(chunk.offset, chunk.left)) ||
                       (batch.epoch_bytes && batch.admission(number).bypasses(pages, page)));
      if (kWarp.any(bypasses)) {
        kWarp.sync();
        fence();
        fetch_rows(array, bypasses, chunk.offset, chunk.left, chunk.target, batch.chunk_bytes);
      }
      if (bypasses) chunk.left = 0;
    }
    u32 skip = pages.within_page(chunk.offset);
    u32 part = min(chunk.left, pages.page_bytes() - skip);
    u32 longest = min(batch.chunk_bytes, pages.page_bytes());
    visit_pages(pages, kWarp, chunk.left, page, false, [&](bool served, u32 slot) {
      const char* source = slot < kFailed ? pages.slot_data(slot) + skip : nullptr;
      copy_pieces<StreamingAccess>(served, chunk.target, source, part, longest);
    });
    chunk.advance(part);
  }
}

// Copies what was in neither cache.
__device__ __forceinline__ void copy_misses(const Pages& pages, const Batch& batch, Chunk chunk,
                                            u64 number) {
  if (!kWarp.any(chunk.left)) return;
  if (u32 bytes = batch.chunk_bytes;
      keeps_rows(pages, batch) &&
      load_rows(pages, batch.row_cache, batch.admission(number), chunk.left == bytes,
                chunk.offset / bytes, bytes, chunk.target)) {
    chunk.left = 0;
  }
  copy_pages(pages, batch, chunk, number);
}
