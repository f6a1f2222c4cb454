// A large gather's misses, which later launches read in order of address, and each once. The GPU's
// TLB covers about a gigabyte of host memory, and past that, small rows in random order arrive at
// under half the rate.
//
// Each launch reads only what an earlier one wrote, apart from the counts and the hash table's
// keys, which change by atomics.
#pragma once

#include <warpstore/lanes.cuh>

using namespace ws::detail;

constexpr u32 kBuckets = 2048;
constexpr u32 kNoPlace = ~0u;

struct MissCounts {
  u32 sizes[kBuckets], placed[kBuckets];  // for the counting sort
  u32 misses, repeats;
  u64 epoch;  // the cache's, if rows may be kept. A failed read clears it
};

struct alignas(16) Miss {
  u64 offset;  // or for a repeat, its cell in the hash table
  u32 number;  // of the chunk
};

struct alignas(8) FirstMiss {
  u32 number;
  u32 place;  // in the list, or kNoPlace if the first launch has copied it
};

// The layout is shared with miss_list.py.
struct MissList {
  MissCounts* counts;  // zeros at first. It is null if the gather has no list
  Miss* list;          // the misses from its start, and the repeats from its end
  u32* order;          // places in the list
  u64* keys;           // a hash table of offsets plus one, and zeros at first
  FirstMiss* firsts;   // its values
  // The first rows of the list are read into here. The row cache must not take them from the
  // result, which the user can write to.
  char* staging;
  u32 staged_rows, room, cell_mask, bucket_shift;

  // Appends the chunk of each lane that `has` one, and returns its place.
  __device__ u32 append(LaneGroup group, bool has, u32 number, u64 offset) const {
    u32 place = take_places(group, has, &counts->misses);
    if (has) list[place] = {offset, number}, add_relaxed(counts->sizes + bucket_of(offset), 1u);
    return place;
  }

  __device__ void append_repeat(LaneGroup group, bool has, u32 number, u32 cell) const {
    u32 place = take_places(group, has, &counts->repeats);
    if (has) repeat(place) = {cell, number};
  }

  __device__ Miss& repeat(u32 place) const { return list[room - 1 - place]; }
  __device__ u32 bucket_of(u64 offset) const { return offset >> bucket_shift; }

  // Returns the offset's cell, or kNoPlace if the table is too full, and says if it had one before.
  __device__ u32 enter(u64 offset, bool& is_repeat) const {
    constexpr u32 kMostProbes = 8;
    u32 cell = offset * 0x9e3779b97f4a7c15ull >> 36;
#pragma unroll 1
    for (u32 probe = 0; probe < kMostProbes; ++probe) {
      u64* key = keys + (++cell & cell_mask);
      u64 seen = load_relaxed(key);
      if (!seen) seen = atomicCAS(key, 0, offset + 1);
      is_repeat = seen == offset + 1;
      if (is_repeat || !seen) return cell & cell_mask;
    }
    return kNoPlace;
  }

 private:
  __device__ static u32 take_places(LaneGroup group, bool has, u32* count) {
    LaneGroup takers = group.those(has);
    u32 first = group.leads() && takers.mask ? atomicAdd(count, takers.size()) : 0;
    first = group.from_leader(first);
    return has ? first + takers.rank() : kNoPlace;
  }
};
