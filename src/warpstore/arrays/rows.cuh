// What the batch kernels share: finding a batch's rows, and moving pieces of them with a warp.
#pragma once

#include <warpstore.cuh>

using namespace ws::detail;

#ifndef WS_BLOCK_THREADS
#define WS_BLOCK_THREADS 128
#endif

constexpr u32 kBlockThreads = WS_BLOCK_THREADS;
constexpr LaneGroup kWarp{kWholeWarp};

__device__ __forceinline__ u64 thread_index() {
  return u64(blockIdx.x) * kBlockThreads + threadIdx.x;
}

// The layout is shared with rows.py.
struct Rows {
  u64 start, step;   // of the rows if there are no indices, and else of the positions among them
  u64 count, bytes;  // of the array's rows
  u64 base;          // where row 0 starts
  u32 index_bytes, index_is_signed;

  __device__ u64 index_at(const void* indices, u64 position) const {
    position = start + position * step;
    if (!indices) return position;
    if (index_bytes == 8) return static_cast<const u64*>(indices)[position];
    u64 bits = index_bytes == 4   ? static_cast<const u32*>(indices)[position]
               : index_bytes == 2 ? static_cast<const u16*>(indices)[position]
                                  : static_cast<const u8*>(indices)[position];
    u32 spare = 64 - 8 * index_bytes;
    return index_is_signed ? static_cast<long long>(bits << spare) >> spare : bits;
  }

  __device__ bool is_negative(u64 index) const { return index_is_signed && index >> 63; }

  // Returns at least `count` for an index out of range.
  __device__ u64 row_of(u64 index) const { return is_negative(index) ? index + count : index; }

  __device__ bool report(const Pages& pages, u64 index) const {
    return pages.state->faults.report(Cause::kRowOutOfRange, index,
                                      u64(is_negative(index)) << 63 | count);
  }
};

// What locate.cu gives in place of an offset for a bad index, by whether its report was the first.
constexpr u64 kReportedIndex = ~0ull, kBadIndex = kReportedIndex - 1;

struct alignas(16) Piece {
  const char* source;  // null for zeros
  char* target;
};

struct WarpScratch {
  Piece pieces[32];
  u32 bytes[32];
};

// Publishes the piece of each lane that `has` one. It stays in the scratch until the warp next
// syncs.
__device__ __forceinline__ const WarpScratch& share_pieces(bool has, char* target,
                                                           const char* source, u32 bytes) {
  __shared__ WarpScratch scratches[kBlockThreads / 32];
  WarpScratch& scratch = scratches[threadIdx.x / 32];
  u32 rank = kWarp.those(has).rank();
  if (has) scratch.pieces[rank] = {source, target}, scratch.bytes[rank] = bytes;
  kWarp.sync();
  return scratch;
}

// Copies the pieces. They are laid end to end, each padded to the longest, and lanes take words in
// turn.
template <class Word, class Policy>
__device__ __forceinline__ void move_words(const WarpScratch& scratch, u32 count, u32 longest) {
  u32 words = (longest + sizeof(Word) - 1) / sizeof(Word);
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
        values[k] =
            ends.source ? Policy::load(reinterpret_cast<const Word*>(ends.source) + word) : Word{};
        targets[k] = reinterpret_cast<Word*>(ends.target) + word;
      }
      piece += piece_step, word += word_step;
      if (word >= words) word -= words, ++piece;
    }
#pragma unroll
    for (u32 k = 0; k < kLoadsInFlight; ++k) {
      if (targets[k]) Policy::store(targets[k], values[k]);
    }
  }
}

// Copies the piece of each lane that `has` one. None is longer than `longest`.
template <class Policy>
__device__ __noinline__ void copy_pieces(bool has, char* target, const char* source, u32 bytes,
                                         u32 longest) {
  const WarpScratch& scratch = share_pieces(has, target, source, bytes);
  u32 count = kWarp.those(has).size();
  u32 alignment = has ? u32(u64(source) | u64(target)) | bytes : 0;
  if (!kWarp.any(alignment % 16)) {
    move_words<u128, Policy>(scratch, count, longest);
  } else if (!kWarp.any(alignment % 4)) {
    move_words<u32, Policy>(scratch, count, longest);
  } else {
    move_words<u8, Policy>(scratch, count, longest);
  }
  kWarp.sync();
}
