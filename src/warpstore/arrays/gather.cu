// x[indices]. A row is cut into chunks, a lane finds one chunk, and the warp copies all of them.
#include <warpstore.cuh>

using namespace ws::detail;

constexpr u32 kBlockThreads = 128;
constexpr Team kWarp{kWholeWarp};

// The layout is shared with gather.py.
struct Batch {
  u64 start, step;  // the rows, if there are no indices
  u64 chunks;
  u64 row_count, row_bytes, chunks_per_row;
  u64 traffic, epoch_bytes;  // epoch_bytes is zero if every miss should load its page
  u32 chunk_bytes;
  u32 cost;  // the traffic that one chunk counts as
  u32 chunks_per_warp;
  u32 index_bytes, index_is_signed;
};

struct alignas(16) Piece {
  const char* source;  // null for zeros
  char* target;
};

struct WarpScratch {
  Piece pieces[32];
  u32 bytes[32];
};

// The pieces are laid end to end, each as long as the longest, and dealt to lanes by the word.
template <class Word>
__device__ __forceinline__ void copy_pieces_as(const WarpScratch& scratch, u32 count, u32 longest) {
  u32 words = longest / sizeof(Word);
  u32 piece = lane_id() / words, word = lane_id() % words;
  u32 piece_step = 32 / words, word_step = 32 % words;
#pragma unroll 1
  while (piece < count) {
    Word values[kLoadsInFlight];
    Word* targets[kLoadsInFlight];
#pragma unroll
    for (u32 k = 0; k < kLoadsInFlight; ++k) {
      targets[k] = nullptr;
      if (piece < count && word * sizeof(Word) < scratch.bytes[piece]) {
        Piece ends = scratch.pieces[piece];
        __builtin_assume(__isGlobal(ends.target));
        values[k] = ends.source ? reinterpret_cast<const Word*>(ends.source)[word] : Word{};
        targets[k] = reinterpret_cast<Word*>(ends.target) + word;
      }
      piece += piece_step, word += word_step;
      if (word >= words) word -= words, ++piece;
    }
#pragma unroll
    for (u32 k = 0; k < kLoadsInFlight; ++k) {
      if (targets[k]) *targets[k] = values[k];
    }
  }
}

// Each lane that `has` a piece names it. None is longer than `longest`.
__device__ __noinline__ void copy_pieces(bool has, char* target, const char* source, u32 bytes,
                                         u32 longest) {
  __shared__ WarpScratch scratches[kBlockThreads / 32];
  WarpScratch& scratch = scratches[threadIdx.x / 32];
  Team owners = kWarp.those(has);
  if (has) {
    scratch.pieces[owners.rank()] = {source, target};
    scratch.bytes[owners.rank()] = bytes;
  }
  kWarp.sync();
  u32 alignment = has ? u32(u64(source) | u64(target)) | bytes : 0;
  if (!kWarp.any(alignment % 16)) {
    copy_pieces_as<u128>(scratch, owners.size(), longest + 15);
  } else if (!kWarp.any(alignment % 4)) {
    copy_pieces_as<u32>(scratch, owners.size(), longest + 3);
  } else {
    copy_pieces_as<u8>(scratch, owners.size(), longest);
  }
  kWarp.sync();
}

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
    Channel channel(array.service, kWarp, array.service.channels, salt);
    if (!channel.is_open()) {
      if (!kWarp.any(kWarp.leads() && !wait.pause(array))) continue;
      copy_pieces(wants, target, nullptr, bytes, longest);
      return;
    }
    u32 turn = kWarp.those(wants).rank();
    bool asks = wants && turn < room;
    Extent extent{offset, bytes, u16(array.file), u16(turn * units)};
    bool arrived =
        !kWarp.any(array.faults.giving_up()) && channel.exchange(array.faults, asks, extent);
    const char* source = arrived ? channel.staged(turn * units * kStagingUnit) : nullptr;
    copy_pieces(asks, target, source, bytes, longest);
    channel.close();

    u32 total = arrived ? bytes : 0;
    for (u32 distance = 16; distance; distance /= 2) {
      total += __shfl_xor_sync(kWholeWarp, total, distance);
    }
    u32 misses = kWarp.those(arrived).size();
    if (kWarp.leads()) {
      add_relaxed(&own_stripe(array.pages.counters)->misses, u64(misses));
      add_relaxed(&own_stripe(array.pages.counters)->bytes_read, u64(total));
    }
    wants &= !asks;
  }
}

__device__ u64 index_at(const void* indices, u64 position, const Batch& batch) {
  if (!indices) return batch.start + position * batch.step;
  if (batch.index_bytes == 8) return static_cast<const u64*>(indices)[position];
  u64 bits = batch.index_bytes == 4   ? static_cast<const u32*>(indices)[position]
             : batch.index_bytes == 2 ? static_cast<const u16*>(indices)[position]
                                      : static_cast<const u8*>(indices)[position];
  u32 spare = 64 - 8 * batch.index_bytes;
  return batch.index_is_signed ? static_cast<long long>(bits << spare) >> spare : bits;
}

// `view` has the layout of a ws::Array.
struct View {
  static constexpr int __ws_shape = 2;
  using __ws_element = const void;
  Pages pages;
};

extern "C" __global__ void __launch_bounds__(kBlockThreads, 8)
    gather(View view, const void* indices, void* out, Batch batch) {
  const Pages& pages = view.pages;
  u64 warp = (u64(blockIdx.x) * kBlockThreads + threadIdx.x) / 32;
  u64 chunk = warp * batch.chunks_per_warp + lane_id();
  u64 offset = 0;
  char* target = nullptr;
  u32 left = 0;
  bool stray = false;
  if (lane_id() < batch.chunks_per_warp && chunk < batch.chunks) {
    u64 position = batch.chunks_per_row == 1 ? chunk : chunk / batch.chunks_per_row;
    u64 skip = (chunk - position * batch.chunks_per_row) * batch.chunk_bytes;
    u64 index = index_at(indices, position, batch);
    bool negative = batch.index_is_signed && static_cast<long long>(index) < 0;
    u64 row = negative ? index + batch.row_count : index;
    stray = row >= batch.row_count;
    if (stray) pages.state->faults.report(Cause::kRowOutOfRange, index, negative);
    offset = row * batch.row_bytes + skip;
    target = static_cast<char*>(out) + position * batch.row_bytes + skip;
    left = min(u64(batch.chunk_bytes), batch.row_bytes - skip);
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
      bool direct = left && stays_out(pages, page, batch.cost, epoch);
      if (kWarp.any(direct)) {
        fetch_directly(*pages.state, direct, offset, left, target, batch.chunk_bytes);
      }
      if (direct) left = 0;
    }
    u32 skip = pages.within_page(offset);
    u32 part = min(left, pages.page_bytes() - skip);
    visit_pages(pages, kWarp, left, page, [&](bool served, u32 slot) {
      const char* source = slot < kFailed ? pages.slot_data(slot) + skip : nullptr;
      copy_pieces(served, target, source, part, longest);
    });
    offset += part, target += part, left -= part;
  }
}
