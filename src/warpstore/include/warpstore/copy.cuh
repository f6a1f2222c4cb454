// Cooperative copies, with several loads in flight for each lane.
#pragma once

#include "lanes.cuh"

namespace ws {
namespace detail {

constexpr u32 kLoadsInFlight = 4;

// An access policy says how a copy loads and stores.
struct PlainAccess {
  template <class Word>
  __device__ static Word load(const Word* source) {
    return *source;
  }
  template <class Word>
  __device__ static void store(Word* target, Word value) {
    *target = value;
  }
};

// Seqlock readers, which hold no reference, may be reading the slot.
struct IntoSlot : PlainAccess {
  template <class Word>
  __device__ static void store(Word* target, Word value) {
    store_relaxed(target, value);
  }
};

// Other threads may be writing to a page that is being flushed.
struct OutOfSlot : PlainAccess {
  __device__ static u128 load(const u128* source) { return load_relaxed(source); }
};

template <class Word, class Policy = PlainAccess>
__device__ __forceinline__ void copy_words(LaneGroup group, char* target, const char* source,
                                           u32 count) {
  u32 step = group.size();
#pragma unroll 1
  for (u32 first = group.rank(); first < count; first += step * kLoadsInFlight) {
    Word words[kLoadsInFlight];
#pragma unroll
    for (u32 k = 0; k < kLoadsInFlight; ++k) {
      u32 index = first + k * step;
      if (index < count) words[k] = Policy::load(reinterpret_cast<const Word*>(source) + index);
    }
#pragma unroll
    for (u32 k = 0; k < kLoadsInFlight; ++k) {
      u32 index = first + k * step;
      if (index < count) Policy::store(reinterpret_cast<Word*>(target) + index, words[k]);
    }
  }
}

// Copies in the widest words that both addresses allow. A null source gives zeros.
template <class Policy = PlainAccess>
__device__ inline void copy_bytes(LaneGroup group, char* target, const char* source, u32 bytes) {
  u64 alignment = reinterpret_cast<u64>(target) | reinterpret_cast<u64>(source);
  u32 done = 0;
  if (source && alignment % 16 == 0) {
    copy_words<u128, Policy>(group, target, source, bytes / 16);
    done = bytes & ~15u;
  } else if (source && alignment % 4 == 0) {
    copy_words<u32, Policy>(group, target, source, bytes / 4);
    done = bytes & ~3u;
  }
#pragma unroll 1
  for (u32 at = done + group.rank(); at < bytes; at += group.size()) {
    u8 byte = source ? Policy::load(reinterpret_cast<const u8*>(source) + at) : 0;
    Policy::store(reinterpret_cast<u8*>(target) + at, byte);
  }
}

// Makes the copy of each lane that `has` one. Both ends have room for whole 16-byte words. The
// loads in flight run on from one copy into the next, since a small page has too few to hide the
// bus.
template <class Policy>
__device__ __noinline__ void copy_each(LaneGroup group, bool has, char* target, const char* source,
                                       u32 bytes) {
  u32 done = 0;
#pragma unroll 1
  for (u32 lanes = group.those(has).mask; lanes;) {
    u128 words[kLoadsInFlight];
    u128* targets[kLoadsInFlight];
#pragma unroll
    for (u32 k = 0; k < kLoadsInFlight; ++k) {
      targets[k] = nullptr;
      if (!lanes) continue;
      u32 lane = __ffs(lanes) - 1, length = group.from(lane, bytes), at = done + 16 * group.rank();
      u64 from = group.from(lane, u64(source)), to = group.from(lane, u64(target));
      if (at < length) {
        words[k] = Policy::load(reinterpret_cast<const u128*>(from + at));
        targets[k] = reinterpret_cast<u128*>(to + at);
      }
      done += 16 * group.size();
      if (done >= length) lanes &= lanes - 1, done = 0;
    }
#pragma unroll
    for (u32 k = 0; k < kLoadsInFlight; ++k) {
      if (targets[k]) Policy::store(targets[k], words[k]);
    }
  }
}

}  // namespace detail
}  // namespace ws
