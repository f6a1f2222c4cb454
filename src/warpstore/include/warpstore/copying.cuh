// Copies that a team makes together, with several loads in flight for each lane.
#pragma once

#include "lanes.cuh"

namespace ws {
namespace detail {

constexpr u32 kLoadsInFlight = 4;

struct PlainStore {
  template <class Word>
  __device__ static void store(Word* target, Word value) {
    *target = value;
  }
};

// For a slot, where readers that hold no reference may be looking.
struct RelaxedStore {
  __device__ static void store(u128* target, u128 value) { store_relaxed(target, value); }
};

template <class Word, class Store = PlainStore>
__device__ __forceinline__ void copy_words(Team team, char* target, const char* source, u32 count) {
  u32 step = team.size();
#pragma unroll 1
  for (u32 first = team.rank(); first < count; first += step * kLoadsInFlight) {
    Word words[kLoadsInFlight];
#pragma unroll
    for (u32 k = 0; k < kLoadsInFlight; ++k) {
      u32 index = first + k * step;
      if (index < count) words[k] = reinterpret_cast<const Word*>(source)[index];
    }
#pragma unroll
    for (u32 k = 0; k < kLoadsInFlight; ++k) {
      u32 index = first + k * step;
      if (index < count) Store::store(reinterpret_cast<Word*>(target) + index, words[k]);
    }
  }
}

// In the widest words that both addresses allow. A null source gives zeros.
__device__ inline void copy_bytes(Team team, char* target, const char* source, u32 bytes) {
  u64 alignment = reinterpret_cast<u64>(target) | reinterpret_cast<u64>(source);
  u32 done = 0;
  if (source && alignment % 16 == 0) {
    copy_words<u128>(team, target, source, bytes / 16);
    done = bytes & ~15u;
  } else if (source && alignment % 4 == 0) {
    copy_words<u32>(team, target, source, bytes / 4);
    done = bytes & ~3u;
  }
#pragma unroll 1
  for (u32 at = done + team.rank(); at < bytes; at += team.size()) {
    target[at] = source ? source[at] : 0;
  }
}

}  // namespace detail
}  // namespace ws
