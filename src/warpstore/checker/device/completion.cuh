// When asynchronous accesses complete, and when proxy fences cover ordinary ones.
//
// An asynchronous access has an entry like any other, with the time of its issue. Each thread keeps
// a ring buffer of Groups for each queue, where others look up how its accesses completed: at one
// of its waits, which then stands for the access, or with the phase of an mbarrier. A proxy fence
// is a group that completes at once.
//
// Invariants
// - Only its thread writes a ring. Whatever orders a Group's completion before another thread also
//   makes the Group visible to it.
// - A thread's clock advances after each Group, so a time belongs to one Group of each ring.
// - A Group's stamp tells its index, so one that is being replaced is never mistaken for another.
// - If an access is older than the ring, and no later Group shows that it is over, the host
// decides.
#pragma once

#include "clocks.cuh"

namespace ws {
namespace detail {
namespace checking {

constexpr u32 kGroups = 16;
// A thread's rings: one for each Queue, and then one of proxy fences for each of two Spaces.
constexpr u32 kFirstFenceRing = kSignalled + 1, kRings = kFirstFenceRing + 2;

struct alignas(16) Group {
  u32 until;  // the time of its last access
  u32 done;   // the time of the wait that completed it, or zero
  u32 phase;  // of its mbarrier; without one, the time of the wait that completed its reads
  u32 word;   // from the top: a stamp, a flag, and the token of its mbarrier or zero

  __device__ __forceinline__ u32 token() const { return word % 1024; }
};
// The flag: the phase waits for these copies only if it has not ended before.
constexpr u32 kNotCounted = 1 << 10, kStampShift = 11;

struct alignas(16) Counters {
  u32 groups[kRings];  // the first counts groups of products, which need no ring
  u32 cluster_steps;   // its arrivals and waits at the cluster's barrier
  u32 products;
};

__device__ __forceinline__ Queue queue_of(Entry entry) {
  return Queue((entry & kQueue) >> kQueueShift);
}

__device__ __forceinline__ Counters& counters_of(Entry entry) {
  return in_scratch<Counters>(block_rank_of(entry), arena().counters_at)[rank_of(entry)];
}

struct Ring {
  Group* first;
  u32* count;
  u32 generation;

  __device__ __forceinline__ Ring(Entry owner, u32 ring)
      : first(in_scratch<Group>(block_rank_of(owner), arena().rings_at) +
              (ring - 1) * kGroups * block_threads() + rank_of(owner)),
        count(&counters_of(owner).groups[ring]),
        generation(block().generation) {}

  // The thread's own ring of `cp.async`, in a launch without clusters.
  __device__ __forceinline__ Ring(Self self, const Config& c)
      : first(in_scratch<Group>(0, c.arena.rings_at) + Thread::rank_at(self)),
        count(&in_scratch<Counters>(0, c.arena.counters_at)[Thread::rank_at(self)].groups[kCopies]),
        generation(block().generation) {}

  __device__ __forceinline__ Group* at(u32 index) const {
    return first + index % kGroups * block_threads();
  }

  __device__ __forceinline__ u32 stamp(u32 index) const {
    return generation + index << kStampShift;
  }

  __device__ __forceinline__ void put(u32 index, Group group) const {
    group.word |= stamp(index);
    post(at(index), group);
    post(count, index + 1);
  }

  __device__ __forceinline__ void push(Group group) const { put(peek(count), group); }
};

// Returns the time at which an access completed in a ring, if that happens before now, or zero.
__device__ __noinline__ inline u32 search_ring(Self self, Entry earlier, u32 number) {
  const Thread& me = thread(self);
  Ring ring(earlier, number);
  u32 count = peek(ring.count), oldest = count - min(count, kGroups);
  u32 time = time_of(earlier), dist = distance(earlier, me.self), found = 0;
  bool has_lost = oldest;
#pragma unroll 1
  for (u32 index = count; index-- > oldest;) {
    Group group = peek(ring.at(index));
    if ((group.word ^ ring.stamp(index)) >> kStampShift) {
      has_lost = true;  // its thread has gone round the ring since `count` was read
      continue;
    }
    if (group.until < time) return found;
    u32 done = number == kBulk && !(earlier & kWrites) ? group.phase : group.done;
    bool is_waited_for = group.word & kNotCounted || !group.token();
    if (kPhases && group.token()) {
      if (number == kSignalled && group.until != time) continue;
      done = VectorClock(self).token(group.token()) > group.phase ? group.until : 0;
      if (number == kSignalled) return done;
    }
    if (!done || (is_waited_for && !me.follows_issue(at_time(earlier, done) | kWrites, dist))) {
      continue;
    }
    // A proxy fence must follow the first completion of a copy. Otherwise any will do.
    if (!kPhases || number != kCopies) return done;
    found = done;
  }
  if (!found && has_lost) defer_to_host(self);
  return found;
}

// Returns the time at which an asynchronous access completed, if that happens before now, or zero.
__device__ __noinline__ inline u32 completion_time(Self self, Entry earlier) {
  const Thread& me = thread(self);
  if (!share_cluster(earlier, me.self)) return 0;
  if (!kPhases && time_of(earlier) < me.copy_floor()) return me.block_floor();
  return search_ring(self, earlier, queue_of(earlier));
}

__device__ __forceinline__ Cause cause_of_race(Self self, Entry earlier) {
  const Thread& me = thread(self);
  bool is_issued = is_async(earlier) && me.follows_issue(earlier, distance(earlier, me.self));
  return is_issued ? kNoWait : kUnordered;
}

// A thread's `oldest_copy` is twice a time below which its cp.async are all complete, or zero if
// all are. Its low bit is set while some are not committed.
__device__ __forceinline__ void begin_copy(ColdState& cold, u32 clock) {
  if (u32 oldest = cold.oldest_copy; !(oldest & 1))
    cold.oldest_copy = (oldest ? oldest : 2 * clock) | 1;
}

__device__ __forceinline__ void finish_copies(ColdState& cold, u32 until, u32 unfinished) {
  if (u32 oldest = cold.oldest_copy) {
    cold.oldest_copy = unfinished || oldest & 1 ? max(oldest, 2 * (until + 1) | (oldest & 1)) : 0;
  }
}

// Lowers the next barrier's copy floor to the thread's oldest copy. The barrier keeps a maximum: of
// the floor before it, and below that of how far the oldest copy lags behind a time a little later.
__device__ __forceinline__ void announce_copies(const Thread& me, u32 floor, u32 oldest_copy) {
  u32 oldest = min(oldest_copy ? oldest_copy / 2 : ~0u, ~load_volatile(&block().abandoned_copy));
  u32 ahead = floor + kCopiesAhead, lag = min(ahead - min(oldest, ahead), 255u);
  atomicMax(&block().copies_at_barrier[me.flags & kOddBarrier], floor * 256 + lag);
}

// Ends a group. With a `token`, it completes with that mbarrier's `phase`, and no wait counts it.
__device__ __noinline__ inline void end_group(Self self, u32 queue, u32 token, u32 phase) {
  Thread& me = thread(self);
  Ring(me.self, queue).push({me.clock(), 0, phase, token});
  if (queue == kCopies && !token) me.cold().oldest_copy &= ~1u;
  advance(me, me.clock());
}

// Completes all but the newest `unfinished` groups, or with `only_reads` their reads.
__device__ __forceinline__ void wait_for_groups(Self self, u32 queue, u32 unfinished,
                                                bool only_reads) {
  Thread& me = thread(self);
  Ring ring(me.self, queue);
  u32 count = peek(ring.count), until = 0, skipped = 0;
#pragma unroll 1
  for (u32 index = count; index-- > count - min(count, kGroups);) {
    Group group = peek(ring.at(index));
    if (group.token() || skipped++ < unfinished) continue;
    until = max(until, group.until);
    if (only_reads ? group.phase : group.done) break;
    u32 now = me.clock();
    post(ring.at(index),
         {group.until, only_reads ? 0 : now, group.phase ? group.phase : now, group.word});
  }
  if (queue == kCopies && until) finish_copies(me.cold(), until, unfinished);
}

// Records a proxy fence for the spaces in a mask. It covers whatever happens before it.
__device__ __forceinline__ void fence_proxy(Self self, u32 spaces) {
  Thread& me = thread(self);
  VectorClock clock(self);
  u32 own_warp = warp_quad(me.self), own_block = block_quad(block().rank);
  u64 key = u64(spaces) << 32 | me.clock();
  bool is_whole_warp = LaneGroup{__activemask()}.agreeing(key).mask == lanes_of_warp(me);
  u32 own = is_whole_warp ? me.clock() + 1 : max(me.cold().warp_floor, me.cold().team_floor);
#pragma unroll 4
  for (u32 quad = 0; quad < arena().warp_quads; ++quad) {
    WarpClock warp = load_whole(clock.of(quad));
    u32 time = quad == own_warp    ? max(own, warp.floor)
               : quad == own_block ? me.block_floor()
                                   : warp.ceiling;
    for (u32 space = kGlobal; space <= kShared; ++space) {
      if (spaces >> space & 1 && time > warp.fenced[space]) clock.of(quad).fenced[space] = time;
    }
  }
  for (u32 space = kGlobal; space <= kShared; ++space) {
    if (spaces >> space & 1) Ring(me.self, kFirstFenceRing + space).push({me.clock(), me.clock()});
  }
  advance(me, me.clock());
  me.change(kNewToWarp | kNewToBlock);
}

// Returns whether a known proxy fence covers the accesses of the entry's warp, up to its time.
__device__ __forceinline__ bool is_warp_fenced(Self self, Entry earlier, u32 space) {
  VectorClock clock(self);
  return time_of(earlier) < max(clock.of(warp_quad(earlier)).fenced[space],
                                clock.of(block_quad(block_rank_of(earlier))).fenced[space]);
}

// Reports a generic write that happens before an access of the async proxy, with no fence between.
__device__ __noinline__ inline void require_proxy_fence(Self self, Entry write, Entry access,
                                                        u64 place) {
  if (!(write & kWrites) || queue_of(write) > kCopies) return;
  Entry complete = is_async(write) ? at_time(write, completion_time(self, write)) : write;
  u32 space = place >> kSpaceShift;
  if (is_warp_fenced(self, complete, space)) return;
  if (search_ring(self, complete, kFirstFenceRing + space)) return;
  if (has_weak_barriers()) defer_to_host(self);
  suspect(self, write, access, place, kNoProxyFence);
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
