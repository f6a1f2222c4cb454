// Collective operations on any subset of a warp, as in CUDA's coalesced groups.
#pragma once

#include "atomics.cuh"

namespace ws {
namespace detail {

constexpr u32 kWholeWarp = 0xffffffffu;

__device__ __forceinline__ u32 lane_id() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Every member must make the same calls on the group, in the same order.
struct LaneGroup {
  u32 mask;

  // Returns the lanes that are converged now and have the same key. It is inlined even under -G, or
  // lanes from different callers could converge in here and then diverge.
  __device__ __forceinline__ static LaneGroup sharing(const void* key) {
    return briefly_sharing(key).lasting();
  }

  // Does what sharing() does, more quickly, for a group that never waits.
  __device__ __forceinline__ static LaneGroup briefly_sharing(const void* key) {
    LaneGroup active;
    asm volatile("activemask.b32 %0;" : "=r"(active.mask));
    return active.agreeing(reinterpret_cast<u64>(key));
  }

  __device__ static LaneGroup alone() { return {1u << lane_id()}; }

  // Returns the same lanes, with a mask that the assembler cannot see through. If it sees that all
  // running lanes have one mask, as it can for a whole program, it votes among all that run. But
  // separate groups that wait can come to run together.
  __device__ LaneGroup lasting() const { return {mask | alone().mask}; }

  __device__ LaneGroup agreeing(u64 value) const { return {__match_any_sync(mask, value)}; }
  __device__ u32 size() const { return __popc(mask); }
  __device__ u32 rank_of(u32 lane) const { return __popc(mask & ((1u << lane) - 1)); }
  __device__ u32 rank() const { return rank_of(lane_id()); }
  __device__ u32 leader() const { return __ffs(mask) - 1; }
  __device__ bool leads() const { return lane_id() == leader(); }
  __device__ void sync() const { __syncwarp(mask); }
  __device__ bool any(bool vote) const { return __any_sync(mask, vote); }
  __device__ LaneGroup those(bool vote) const { return {__ballot_sync(mask, vote)}; }

  // Returns whether this lane votes, and is among the first `count` that do.
  __device__ bool first_of(bool vote, u32 count) const {
    return those(vote).rank() < count && vote;
  }

  template <class Word>
  __device__ Word from(u32 lane, Word value) const {
    return __shfl_sync(mask, value, lane);
  }
  template <class Word>
  __device__ Word from_leader(Word value) const {
    return from(leader(), value);
  }

  // Returns the exclusive prefix sum of the lanes' values, and sets `total` to the sum of all.
  __device__ u64 sum_below(u64 value, u64& total) const {
    total = value * size();
    if (agreeing(value).mask == mask) return value * rank();
    u64 below = total = 0;
    for (u32 lanes = mask; lanes; lanes &= lanes - 1) {
      u32 lane = __ffs(lanes) - 1;
      if (lane == lane_id()) below = total;
      total += from(lane, value);
    }
    return below;
  }
};

__device__ __forceinline__ u32 scramble(u32 bits) {
  bits = (bits ^ bits >> 16) * 0x9e3779b1u;
  bits = (bits ^ bits >> 15) * 0x85ebca77u;
  return bits ^ bits >> 13;
}

__device__ __forceinline__ u32 block_threads() { return blockDim.x * blockDim.y * blockDim.z; }

__device__ __forceinline__ u64 grid_threads() {
  return u64(gridDim.x) * gridDim.y * gridDim.z * block_threads();
}

__device__ __forceinline__ u32 thread_in_block() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ u64 thread_in_grid() {
  u64 block = (u64(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  return block * block_threads() + thread_in_block();
}

// Returns a hash that differs between threads and between salts, and repeats from run to run.
__device__ __forceinline__ u32 thread_noise(u32 salt) {
  return scramble(scramble(thread_in_grid()) + salt);
}

__device__ __forceinline__ u32 noise_below(u32 noise, u32 bound) { return __umulhi(noise, bound); }

}  // namespace detail
}  // namespace ws
