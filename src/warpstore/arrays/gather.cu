// x[indices]. A row is cut into chunks, a lane finds one chunk, and the warp copies all of them.
//
// Invariants
// - A cached page is copied with a seqlock read, as slots.cuh allows. A piece whose slot's version
//   changed is copied again, under a reference or from the file.
//
// Pairs, which LaneGroup::sync extends from the lane that has a piece to those that copy it
// - The acquire in begin_read() pairs with the fence in publish(): the bytes.
// - The fence in copy_cached() pairs with the one that follows drop_page(): a lane that saw a new
//   byte makes the new version visible, within the limits that slots.cuh states.
// - The fence in fetch_directly() pairs with the release of an entry that is made absent: the host
//   has written the page.
#include "rows.cuh"

// The layout is shared with gather.py.
struct Batch {
  Rows rows;
  u64 pitch;  // from one row to the next in the file, which need not be their length
  u64 chunks, chunks_per_row;
  u64 traffic, epoch_bytes;  // epoch_bytes is zero if every miss should load its page
  u32 chunk_bytes;
  u32 cost;  // the traffic that one chunk counts as
  u32 chunks_per_warp;
  u32 allows_out_of_range;  // an index out of range gives zeros either way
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

// Copies bytes within one page if it is cached. Returns true for a lane that `wants` and has got
// them.
__device__ __forceinline__ bool copy_cached(const Pages& pages, bool wants, u64 offset, u32 bytes,
                                            char* target, u32 longest) {
  const u32* entry = pages.table + (offset >> pages.page_shift);
  u32 seen = wants ? load_relaxed(entry) : 0, slot = seen & ~kResident;
  u64 version = seen & kResident ? pages.slots[slot].begin_read(entry) : 0;
  if (!kWarp.any(version)) return false;
  const char* source = pages.slot_data(slot) + pages.within_page(offset);
  if (kWarp.any(version && (u32(u64(source) | u64(target)) | bytes) % 16)) {
    copy_pieces<StreamingAccess>(version, target, source, bytes, longest);
  } else {  // inline, since a call saves registers to memory, which costs a tenth of the rate
    const WarpScratch& scratch = share_pieces(version, target, source, bytes);
    move_words<u128, StreamingAccess>(scratch, kWarp.those(version).size(), longest);
  }
  fence();
  kWarp.sync();
  bool copied = version && pages.slots[slot].version() == version;
  bool first_for_page = kWarp.agreeing(copied ? seen : 0).leads() && copied;
  if (first_for_page) pages.slots[slot].touch();
  u64 hits = kWarp.those(first_for_page).size();
  if (kWarp.leads()) add_relaxed(&pages.counters().hits, hits);
  return copied;
}

// The admission policy. An absent entry counts the bytes requested from its page in this epoch,
// which lasts for as much traffic as the cache holds. A page is worth loading whole once most of
// its size has been requested. An update that keeps colliding is dropped, which only delays the
// page.
__device__ bool should_bypass_cache(const Pages& pages, u64 page, u32 cost, u32 epoch) {
  constexpr u32 kHeatBits = 22, kAttempts = 16;
  u32* entry = pages.table + page;
  epoch %= kLoading >> kHeatBits;
  u32 seen = load_relaxed(entry);
#pragma unroll 1
  for (u32 attempt = 0; attempt < kAttempts; ++attempt) {
    if (seen >= kLoading) return false;
    u32 heat = cost + (seen >> kHeatBits == epoch ? seen % (1u << kHeatBits) : 0);
    if (heat >= pages.page_bytes() / 4 * 3) return false;
    u32 old = atomicCAS(entry, seen, epoch << kHeatBits | heat);
    if (old == seen) break;
    seen = old;
  }
  return true;
}

// Reads from the file to the output, bypassing the cache.
__device__ __noinline__ void fetch_directly(const ArrayState& array, bool wants, u64 offset,
                                            u32 bytes, char* target, u32 longest) {
  u32 units = (longest + kStagingUnit - 1) / kStagingUnit;
  u32 most_lanes = array.service.staging_bytes / kStagingUnit / units;
  PageWait wait;
  fence();
  for (u32 salt = scramble(u32(offset)); kWarp.any(wants); ++salt) {
    Channel channel = open_channel(array, kWarp, array.service.pick(array.service.channels, salt));
    if (!channel.is_open()) {
      if (wait.pause(array, kWarp)) continue;
      copy_pieces<StreamingAccess>(wants, target, nullptr, bytes, longest);
      return;
    }
    u32 rank = kWarp.those(wants).rank();
    bool asks = wants && rank < most_lanes;
    Extent extent = array.extent(offset, bytes, rank * units * kStagingUnit);
    bool arrived = !kWarp.any(array.faults.giving_up()) &&
                   channel.exchange(array.faults, Request::kRead, asks, extent);
    const char* source = arrived ? channel.staged(rank * units * kStagingUnit) : nullptr;
    copy_pieces<StreamingAccess>(asks, target, source, bytes, longest);
    channel.close();

    u32 total = arrived ? bytes : 0;
    for (u32 distance = 16; distance; distance /= 2) {
      total += __shfl_xor_sync(kWholeWarp, total, distance);
    }
    u32 misses = kWarp.those(arrived).size();
    if (kWarp.leads()) array.pages.count_misses(misses, total);
    wants &= !asks;
  }
}

extern "C" __global__ void __launch_bounds__(kBlockThreads, 8)
    gather(View<const void> view, const void* indices, void* out, Batch batch) {
  const Pages& pages = view.pages;
  const Rows& rows = batch.rows;
  u64 chunk = thread_index() / 32 * batch.chunks_per_warp + lane_id();
  u64 offset = 0;
  char* target = nullptr;
  u32 left = 0;
  bool is_out_of_range = false;
  if (lane_id() < batch.chunks_per_warp && chunk < batch.chunks) {
    u64 position = batch.chunks_per_row == 1 ? chunk : chunk / batch.chunks_per_row;
    u64 skip = (chunk - position * batch.chunks_per_row) * batch.chunk_bytes;
    u64 index = rows.index_at(indices, position), row = rows.row_of(index);
    is_out_of_range = row >= rows.count;
    if (is_out_of_range && !batch.allows_out_of_range) rows.report(pages, index);
    offset = rows.base + row * batch.pitch + skip;
    target = static_cast<char*>(out) + position * rows.bytes + skip;
    left = min(u64(batch.chunk_bytes), rows.bytes - skip);
  }
  if (kWarp.any(is_out_of_range)) {
    copy_pieces<StreamingAccess>(is_out_of_range, target, nullptr, left, batch.chunk_bytes);
    if (is_out_of_range) left = 0;
  }

  u32 longest = min(batch.chunk_bytes, pages.page_bytes());
  for (bool hits = left; kWarp.any(hits); hits = hits && left) {
    u32 part = min(left, pages.page_bytes() - pages.within_page(offset));
    hits = copy_cached(pages, hits, offset, part, target, longest);
    if (hits) offset += part, target += part, left -= part;
  }
  while (kWarp.any(left)) {
    u64 page = offset >> pages.page_shift;
    if (batch.epoch_bytes) {
      u32 epoch = (batch.traffic + chunk * batch.cost) / batch.epoch_bytes;
      // The file is not current for a page that is dirty, and a row may end on the next page.
      u64 last_page = (offset + left - 1) >> pages.page_shift;
      bool direct = left && should_bypass_cache(pages, page, batch.cost, epoch) &&
                    (last_page == page || load_relaxed(pages.table + last_page) < kResident);
      if (kWarp.any(direct)) {
        fetch_directly(*pages.state, direct, offset, left, target, batch.chunk_bytes);
      }
      if (direct) left = 0;
    }
    u32 skip = pages.within_page(offset);
    u32 part = min(left, pages.page_bytes() - skip);
    visit_pages(pages, kWarp, left, page, false, [&](bool served, u32 slot) {
      const char* source = slot < kFailed ? pages.slot_data(slot) + skip : nullptr;
      copy_pieces<StreamingAccess>(served, target, source, part, longest);
    });
    offset += part, target += part, left -= part;
  }
}
