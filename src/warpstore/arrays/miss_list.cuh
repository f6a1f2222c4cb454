// A gather's misses, which a counting sort puts in order of address. The GPU's TLB covers about a
// gigabyte of host memory, and past that, small rows in random order arrive at under half the rate.
//
// One launch appends, the next sorts, and a third reads, so only the counts need atomics.
#pragma once

#include <warpstore/lanes.cuh>

using namespace ws::detail;

constexpr u32 kBuckets = 2048;

// The layout is shared with miss_list.py.
struct MissList {
  // Zeros at first: each bucket's size, how many of each have been placed, and the length. It is
  // null if the gather has no list.
  u32* counts;
  uint2* unsorted;  // a chunk's number and its bucket
  u32* sorted;      // chunks' numbers
  u64 bucket_shift;

  __device__ u32* sizes() const { return counts; }
  __device__ u32* placed() const { return counts + kBuckets; }
  __device__ u32& length() const { return counts[2 * kBuckets]; }

  // Appends the chunk of each lane that `has` one.
  __device__ void append(LaneGroup group, bool has, u32 number, u64 offset) const {
    LaneGroup missing = group.those(has);
    if (!has) return;
    u32 first = missing.leads() ? atomicAdd(&length(), missing.size()) : 0;
    u32 bucket = offset >> bucket_shift;
    unsorted[missing.from_leader(first) + missing.rank()] = {number, bucket};
    add_relaxed(sizes() + bucket, 1u);
  }
};
