// The arena: global memory for the state that does not fit in a block's shared memory. It has a
// slot for each cluster that can be resident, and a launch without clusters has clusters of one.
//
// Invariants
// - A cluster owns its slot from before its first access until its last thread exits.
// - The zeroed part was zero when the launch began. What an earlier cluster left there is either
//   cleared by the next, or told apart by the block in its entries. Scratch starts as anything.
//
// Pairs
// - The fence after taking a slot pairs with the one before giving it back, and through the counts
//   of exits with the fence of every thread that used it.
#pragma once

#include "state.cuh"

namespace ws {
namespace detail {
namespace checking {

// The start of a block's zeroed part. Only a cluster's first block uses it.
struct alignas(128) ClusterHeader {
  u32 mbarriers;         // how many have a dimension in the vector clocks
  u32 barrier_arrivals;  // the most that any thread has made at the cluster's barrier
  u32 finished_blocks, departed_blocks;
  u32 line_bias;  // see align_lines()
};

__device__ __forceinline__ const Arena& arena() { return config().arena; }

template <class Value>
__device__ __forceinline__ Value* in_zeroed(u32 rank, u32 offset) {
  char* start = block().zeroed + (kClusters ? u64(rank) * arena().zeroed_bytes : 0) + offset;
  __builtin_assume(__isGlobal(start));
  return reinterpret_cast<Value*>(start);
}

template <class Value>
__device__ __forceinline__ Value* in_scratch(u32 rank, u32 offset) {
  char* start = block().scratch + (kClusters ? u64(rank) * arena().scratch_bytes : 0) + offset;
  __builtin_assume(__isGlobal(start));
  return reinterpret_cast<Value*>(start);
}

__device__ __forceinline__ ClusterHeader& cluster_header() {
  return *in_zeroed<ClusterHeader>(0, 0);
}

// Relaxed accesses and a fence, at the narrowest scope that covers a cluster. A block's can hit L1.
#if WS_FEATURES & 4
#define WS_SCOPE "gpu"
#else
#define WS_SCOPE "cta"
#endif

template <class Value>
__device__ __forceinline__ Value peek(const Value* address) {
  static_assert(sizeof(Value) == sizeof(uint4));
  uint4 words;
  asm volatile("ld.relaxed." WS_SCOPE ".global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(address)
               : "memory");
  Value value;
  memcpy(&value, &words, sizeof value);
  return value;
}

template <class Value>
__device__ __forceinline__ void post(Value* address, Value value) {
  static_assert(sizeof(Value) == sizeof(uint4));
  uint4 words;
  memcpy(&words, &value, sizeof words);
  asm volatile("st.relaxed." WS_SCOPE ".global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

__device__ __forceinline__ u32 peek(const u32* address) {
  u32 word;
  asm volatile("ld.relaxed." WS_SCOPE ".global.u32 %0, [%1];"
               : "=r"(word)
               : "l"(address)
               : "memory");
  return word;
}

__device__ __forceinline__ void post(u32* address, u32 word) {
  asm volatile("st.relaxed." WS_SCOPE ".global.u32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

// Starts to bring `count` sectors into L1, so that a loop over them does not wait for each in turn.
// A cluster's loads would not find them there.
__device__ __forceinline__ void prefetch(const void* first, u32 stride, u32 count) {
#pragma unroll 4
  for (u32 index = 0; index < count && !kClusters; ++index) {
    const char* sector = static_cast<const char*>(first) + index * stride;
    asm volatile("prefetch.global.L1 [%0];" ::"l"(sector) : "memory");
  }
}

__device__ __forceinline__ void cluster_fence() {
  asm volatile("fence.sc." WS_SCOPE ";" ::: "memory");
}

#undef WS_SCOPE

// The free slots are a ring buffer after its two counters. A word holds a slot plus one, or zero.
__device__ __forceinline__ u32 take_slot(const Arena& arena) {
  u32 slot = atomicAdd(&arena.free_slots[0], 1);
  if (slot >= arena.slots) {
    u32* word = &arena.free_slots[2 + slot % arena.slots];
    while (!load_relaxed(word) || !(slot = atomicExch(word, 0))) __nanosleep(100);
    --slot;
  }
  fence();
  return slot;
}

__device__ __forceinline__ void give_slot_back() {
  fence();
  u32* word = &arena().free_slots[2 + atomicAdd(&arena().free_slots[1], 1) % arena().slots];
  while (atomicCAS(word, 0, block().slot + 1)) __nanosleep(100);
}

// Zeroes `count` quads, with all the threads of the block.
__device__ __forceinline__ void clear_together(void* start, u32 count) {
#pragma unroll 1
  for (u32 index = thread_in_block(); index < count; index += block_threads()) {
    static_cast<uint4*>(start)[index] = {};
  }
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
