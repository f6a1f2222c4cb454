// Vector clocks, for what named barriers, mbarriers and the cluster's barrier order in a cluster.
//
// A thread's vector clock is an array of quads. The first ones are a WarpClock for each warp of the
// cluster, and one for each block as a whole. The rest hold four tokens each. A token counts the
// phases of one barrier, or the groups of one warpgroup, that are known to be over.
//
// A WarpClock cannot tell lanes apart. So each thread also leaves an Arrival at each barrier, and
// whoever knows that the phase is over can look up that one thread's time.
//
// Invariants
// - Only its thread touches a vector clock, and only its thread writes an Arrival. Both only grow.
// - A join is the maximum of the clocks that were published to it. A barrier has two, for its odd
//   and its even phases, so that an arrival at the open phase orders nothing yet.
// - Whatever is below a floor happens before now. Nothing at or above a ceiling does.
//
// Pairs
// - The kernel's own wait, or the fence that follows a relaxed one, pairs with the fence between
//   publishing and the kernel's own arrival. They order the joins and the Arrivals.
#pragma once

#include "arena.cuh"
#include "reports.cuh"

namespace ws {
namespace detail {
namespace checking {

struct alignas(16) WarpClock {
  u32 floor;      // for every lane
  u32 ceiling;    // some lane has run up to here, though its accesses need not be ordered
  u32 fenced[2];  // by Space: below this, a proxy fence followed the accesses
};

// A thread's last two times of arrival at a barrier, each plus one.
struct alignas(16) Arrival {
  u32 generation, phase, time, previous_time;
};

// The qualifiers of a barrier's operation.
constexpr u32 kOrders = 1;  // it releases or acquires

// The tokens. Each warpgroup has two, for the groups that it has begun and finished.
constexpr u32 kAcquiredToken = 0;  // not zero if something only the host can judge may order it
constexpr u32 kFirstProductToken = 1;

// A block's joins. Those of its 16 named barriers come first, and those of its mbarriers last.
constexpr u32 kBlockJoin = 16, kClusterJoin = 17, kExitJoin = 18;
constexpr u32 kFirstWarpJoin = 19;

__device__ __forceinline__ u32 warpgroups() { return (arena().warps + 3) / 4; }

__device__ __forceinline__ u32 product_token(u32 rank, u32 warpgroup) {
  return kFirstProductToken + 2 * (rank * warpgroups() + warpgroup);
}

// The cluster's barrier has the first token after the warpgroups', and mbarriers have the rest.
__device__ __forceinline__ u32 cluster_token() { return product_token(arena().blocks, 0); }

__device__ __forceinline__ u32 barriers_in_use() {
  return min(1 + peek(&cluster_header().mbarriers), u32(arena().dimensions));
}

__device__ __forceinline__ u32 quads_in_use() {
  return arena().warp_quads + (cluster_token() + barriers_in_use() + 3) / 4;
}

__device__ __forceinline__ u32 block_quad(u32 rank) {
  return rank * (arena().warps + 1) + arena().warps;
}

__device__ __forceinline__ u32 warp_quad(Entry entry) {
  return block_rank_of(entry) * (arena().warps + 1) + rank_of(entry) / 32;
}

__device__ __forceinline__ uint4* join_of(u32 rank, u32 barrier, u32 phase) {
  return in_scratch<uint4>(rank, arena().joins_at) + (2 * barrier + phase % 2) * arena().quads;
}

struct VectorClock {
  uint4* first;
  u32 stride;

  __device__ __forceinline__ explicit VectorClock(Self self)
      : first(in_scratch<uint4>(block().rank, arena().clocks_at) + Thread::rank_at(self)),
        stride(block_threads()) {}

  __device__ __forceinline__ uint4& operator[](u32 quad) const { return first[quad * stride]; }

  __device__ __forceinline__ WarpClock& of(u32 quad) const {
    return reinterpret_cast<WarpClock&>((*this)[quad]);
  }

  __device__ __forceinline__ u32& token(u32 number) const {
    return (&(*this)[arena().warp_quads + number / 4].x)[number % 4];
  }
};

__device__ __forceinline__ void learn(Self self, u32 token, u32 value) {
  if (u32& known = VectorClock(self).token(token); value > known) {
    known = value;
    thread(self).change(kNewToWarp | kNewToBlock);
  }
}

__device__ __forceinline__ void raise(u32* word, u32 seen, u32 value) {
  if (value > seen) max_relaxed(word, value);
}

// Loops over quads take this many at a time, so that their loads overlap.
constexpr u32 kBatch = 4;

// Returns the quads in use, and fetches those of a clock and a join. Whole warps' would not fit L1.
__device__ __forceinline__ u32 prefetch_quads(VectorClock clock, const uint4* join) {
  u32 count = quads_in_use();
  prefetch(join, 2 * sizeof(uint4), (count + 1) / 2);
  if (__popc(__activemask()) <= 2) prefetch(clock.first, clock.stride * sizeof(uint4), count);
  return count;
}

// Joins the thread's vector clock into `join`. Without kOrders, only ceilings and tokens go.
__device__ __noinline__ inline void publish(Self self, uint4* join, u32 form) {
  VectorClock clock(self);
  __builtin_assume(__isGlobal(join));
  if (thread(self).flags & (kMayHaveAcquired | (kClusters ? kBlockHasEarlyExit : 0)))
    clock.token(kAcquiredToken) = 1;
  u32 first_whole = form & kOrders ? 0 : arena().warp_quads;
#pragma unroll 1
  for (u32 first = 0, end = prefetch_quads(clock, join); first < end; first += kBatch) {
    uint4 mine[kBatch], seen[kBatch];
#pragma unroll
    for (u32 step = 0; step < kBatch; ++step) {
      mine[step] = clock[first + step], seen[step] = peek(join + first + step);
    }
#pragma unroll
    for (u32 step = 0; step < kBatch; ++step) {
      uint4 *quad = join + first + step, own = mine[step], old = seen[step];
      if (!(own.x > old.x | own.y > old.y | own.z > old.z | own.w > old.w)) continue;
      u32 mask = first + step >= first_whole ? ~0u : 0;
      raise(&quad->x, old.x, own.x & mask);
      raise(&quad->y, old.y, own.y);
      raise(&quad->z, old.z, own.z & mask);
      raise(&quad->w, old.w, own.w & mask);
    }
  }
}

// Joins the thread's own accesses into `join`. Every lane's are ordered below `floor`.
__device__ __forceinline__ void publish_own(const Thread& me, uint4* join, u32 form, u32 floor,
                                            u32 ceiling) {
  max_relaxed(&join[warp_quad(me.self)].y, ceiling);
  if (form & kOrders) max_relaxed(&join[warp_quad(me.self)].x, max(floor, me.cold().warp_floor));
  if (!kClusters) return;
  max_relaxed(&join[block_quad(block().rank)].y, me.block_floor());
  if (form & kOrders && !(me.flags & kBlockHasEarlyExit))
    max_relaxed(&join[block_quad(block().rank)].x, me.block_floor());
}

// Joins `join` into the thread's vector clock. Without kOrders, only ceilings and tokens come.
__device__ __noinline__ inline void acquire(Self self, const uint4* join, u32 form) {
  VectorClock clock(self);
  u32 warp_quads = arena().warp_quads, first_whole = form & kOrders ? 0 : warp_quads;
  u32 flags = 0;
#pragma unroll 1
  for (u32 first = 0, end = prefetch_quads(clock, join); first < end; first += kBatch) {
    uint4 mine[kBatch], seen[kBatch];
#pragma unroll
    for (u32 step = 0; step < kBatch; ++step) {
      mine[step] = clock[first + step], seen[step] = peek(join + first + step);
    }
#pragma unroll
    for (u32 step = 0; step < kBatch; ++step) {
      u32 quad = first + step, mask = quad >= first_whole ? ~0u : 0;
      uint4 old = mine[step], now = seen[step];
      now = {max(old.x, now.x & mask), max(old.y, now.y), max(old.z, now.z & mask),
             max(old.w, now.w & mask)};
      if (quad == warp_quads && now.x) flags |= kMayHaveAcquired;
      if ((now.x ^ old.x) | (now.y ^ old.y) | (now.z ^ old.z) | (now.w ^ old.w)) {
        clock[quad] = now;
        flags |= kNewToWarp | kNewToBlock | kRecentAcquire | kStalePolls;
      }
    }
  }
  thread(self).change(flags);
}

__device__ __forceinline__ Arrival* arrival_of(Entry entry, u32 token) {
  return in_scratch<Arrival>(block_rank_of(entry), arena().arrivals_at) +
         (token - cluster_token()) * block_threads() + rank_of(entry);
}

__device__ __forceinline__ void record_arrival(const Thread& me, u32 token, u32 phase) {
  Arrival* arrival = arrival_of(me.self, token);
  Arrival last = peek(arrival);
  u32 generation = block().generation;
  u32 previous = last.phase == phase ? last.previous_time : last.time;
  post(arrival, {generation, phase, me.clock() + 1, last.generation == generation ? previous : 0});
}

// Leaves a pair that the device cannot order to the host.
__device__ __forceinline__ void defer_to_host(Self self) {
  thread(self).change(kMayHaveAcquired | kRecentAcquire);
}

// Returns the floor and the ceiling of an entry's warp. Its block's own barriers count only for a
// peer, since a thread that exited early is behind none of them.
__device__ __forceinline__ WarpClock bounds_of(Self self, Entry earlier) {
  VectorClock clock(self);
  WarpClock warp = load_whole(clock.of(warp_quad(earlier)));
  if (kClusters && block_rank_of(earlier) != block().rank) {
    WarpClock whole = load_whole(clock.of(block_quad(block_rank_of(earlier))));
    warp.floor = max(warp.floor, whole.floor), warp.ceiling = max(warp.ceiling, whole.ceiling);
  }
  return warp;
}

// Returns whether a barrier may order more than vector clocks can tell.
__device__ __forceinline__ bool has_weak_barriers() {
  return arena().has_fenced_barriers || arena().has_relaxed_mbarriers;
}

// Returns whether the entry is a peer's write that may have come by an mbarrier of too narrow a
// scope. Pipelines release a peer's buffer with such an arrival, which is enough for its reads.
__device__ __forceinline__ bool is_out_of_scope(Entry earlier) {
  return kClusters && block_rank_of(earlier) != block().rank && earlier & kWrites &&
         arena().has_narrow_mbarriers;
}

// Returns whether the vector clock orders an entry of this cluster.
__device__ __noinline__ inline bool is_known(Self self, Entry earlier) {
  WarpClock bounds = bounds_of(self, earlier);
  u32 time = time_of(earlier);
  bool needs_scope = is_out_of_scope(earlier);
  if (time < bounds.floor && !needs_scope) return true;
  if (time >= bounds.ceiling) return false;
  bool unsure = needs_scope || has_weak_barriers();
  VectorClock clock(self);
  u32 end =
      cluster_token() + (needs_scope || arena().has_relaxed_mbarriers ? 1 : barriers_in_use());
#pragma unroll 1
  for (u32 token = cluster_token(); token < end; ++token) {
    u32 known = clock.token(token);
    Arrival arrival = peek(arrival_of(earlier, token));
    if (arrival.generation != block().generation) continue;
    u32 until = known > arrival.phase ? arrival.time : arrival.previous_time;
    if (time < until && known >= arrival.phase) return true;
    unsure |= time < until && known > 1;
  }
  if (unsure) defer_to_host(self);
  return false;
}

// Returns whether the accesses of every lane of the entry's warp are ordered, up to its time.
__device__ __forceinline__ bool follows_warp(Self self, Entry earlier) {
  const Thread& me = thread(self);
  u32 time = time_of(earlier), dist = distance(earlier, me.self);
  if (dist != kOtherBlock && !(me.flags & kBlockHasEarlyExit)) {
    if (time < (dist == kSameBlock ? me.block_floor() : me.warp_floor())) return true;
  }
  return time < bounds_of(self, earlier).floor && !is_out_of_scope(earlier);
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
