// x[indices]. A row is cut into chunks, a lane finds one chunk, and the warp copies all of them.
#include "rows.cuh"

// The layout is shared with gather.py.
struct Batch {
  Rows rows;
  u64 pitch;  // from one row to the next in the file, which is not their length for windows
  u64 chunks, chunks_per_row;
  u64 traffic, epoch_bytes;  // epoch_bytes is zero if every miss should load its page
  u32 chunk_bytes;
  u32 cost;  // the traffic that one chunk counts as
  u32 chunks_per_warp;
  u32 allows_strays;  // an index out of range gives zeros either way
};

// An absent entry counts the bytes asked of its page in this epoch, which lasts for as much traffic
// as the cache holds. A page that gets most of its size in that time is worth loading whole.
// An update that keeps colliding is dropped, which only delays the page.
__device__ bool stays_out(const Pages& pages, u64 page, u32 cost, u32 epoch) {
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

// From the file to the output, past the cache.
__device__ __noinline__ void fetch_directly(const ArrayState& array, bool wants, u64 offset,
                                            u32 bytes, char* target, u32 longest) {
  u32 units = (longest + kStagingUnit - 1) / kStagingUnit;
  u32 room = array.service.staging_bytes / kStagingUnit / units;
  PageWait wait;
  for (u32 salt = scramble(u32(offset)); kWarp.any(wants); ++salt) {
    Channel channel = open_channel(array, kWarp, array.service.pick(array.service.channels, salt));
    if (!channel.is_open()) {
      if (wait.pause(array, kWarp)) continue;
      copy_pieces(wants, target, nullptr, bytes, longest);
      return;
    }
    u32 turn = kWarp.those(wants).rank();
    bool asks = wants && turn < room;
    Extent extent = array.extent(offset, bytes, turn * units * kStagingUnit);
    bool arrived = !kWarp.any(array.faults.giving_up()) &&
                   channel.exchange(array.faults, Request::kRead, asks, extent);
    const char* source = arrived ? channel.staged(turn * units * kStagingUnit) : nullptr;
    copy_pieces(asks, target, source, bytes, longest);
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
  bool stray = false;
  if (lane_id() < batch.chunks_per_warp && chunk < batch.chunks) {
    u64 position = batch.chunks_per_row == 1 ? chunk : chunk / batch.chunks_per_row;
    u64 skip = (chunk - position * batch.chunks_per_row) * batch.chunk_bytes;
    u64 index = rows.index_at(indices, position), row = rows.row_of(index);
    stray = row >= rows.count;
    if (stray && !batch.allows_strays) rows.report(pages, index);
    offset = rows.base + row * batch.pitch + skip;
    target = static_cast<char*>(out) + position * rows.bytes + skip;
    left = min(u64(batch.chunk_bytes), rows.bytes - skip);
  }
  if (kWarp.any(stray)) {
    copy_pieces(stray, target, nullptr, left, batch.chunk_bytes);
    if (stray) left = 0;
  }

  u32 longest = min(batch.chunk_bytes, pages.page_bytes());
  while (kWarp.any(left)) {
    u64 page = offset >> pages.page_shift;
    if (batch.epoch_bytes) {
      u32 epoch = (batch.traffic + chunk * batch.cost) / batch.epoch_bytes;
      // The file is not current for a page that is dirty, and a row may end on the next page.
      u64 last_page = (offset + left - 1) >> pages.page_shift;
      bool direct = left && stays_out(pages, page, batch.cost, epoch) &&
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
      copy_pieces(served, target, source, part, longest);
    });
    offset += part, target += part, left -= part;
  }
}
