// Barriers of a block and of a warp. A full one raises its floor, and a partial one is logged.
//
// Invariants
// - A BarrierSlot is written before its barrier and read after it. It is next written after the
//   following barrier, which no thread passes until all have read it. Its clock only grows.
// - A thread that exits with an access that no barrier has ordered flags the next BarrierSlot. The
//   barrier waits for the exit, so every thread that passes it sees the flag, and can read the
//   exited thread's Thread.
//
// Pairs
// - The barrier that an exit releases pairs with the fence in leave_block(). They order those
//   flags.
#pragma once

#include "coarse.cuh"

namespace ws {
namespace detail {
namespace checking {

// Gives the lanes one clock that is later than all of theirs, and returns it.
__device__ __forceinline__ u32 merge_clocks(Thread& me, LaneGroup team) {
  u32 clock = me.clock(), time = team.from_leader(clock);
  while (u32 ahead = team.those(clock > time).mask) time = team.from(__ffs(ahead) - 1, clock);
  return advance(me, time);
}

// Flags the block if an absent lane has a dropped access. The entries that subsume that access are
// ordered by this sync, but the access itself is not.
__device__ __noinline__ inline void check_exited_lanes(Self self, u32 absent) {
  u32 first = rank_of(thread(self).self) & ~31u;
  for (; absent; absent &= absent - 1) {
    const Thread& lane = thread(Thread::address_of(first + __ffs(absent) - 1));
    if (lane.cold().dropped_until > max(lane.warp_floor(), lane.cold().team_floor)) {
      block().has_exited_lanes = true;
      note(kLaneExited);
    }
  }
}

// Synchronises the lanes in `mask` and merges their clocks. Returns the lanes that arrived.
__device__ __noinline__ inline u32 sync_warp(Self self, u32 mask, u32 tag) {
  Thread& me = thread(self);
  log_pending(self);
  LaneGroup team = LaneGroup{mask}.those(true);
  team.sync();
  u32 time = merge_clocks(me, team);
  u32 everyone = lanes_of_warp(me), flags = 0;
  if (team.any(me.flags & (kMayHaveAcquired | kLogged))) {
    for (u32 flag = kMayHaveAcquired; flag <= kLogged; flag *= 2) {
      flags |= team.any(me.flags & flag) ? flag : 0;
    }
  }
  bool whole = team.mask == everyone;
  if (!whole || (flags & kLogged && config().has_locks)) {
    if (team.leads()) {
      if (mask & everyone & ~team.mask) check_exited_lanes(self, mask & everyone & ~team.mask);
      if (team.size() > 1) append(self, kTeam, me.entry(tag), 0, team.mask);
    }
    team.sync();
  }
  if (kPhases && whole && team.any(me.flags & kNewToWarp)) {
    uint4* join = join_of(block().rank, kFirstWarpJoin + rank_of(me.self) / 32, 0);
    if (me.flags & kNewToWarp) publish(self, join, kOrders);
    team.sync();
    acquire(self, join, kOrders);
    team.sync();
    me.change(0, kNewToWarp);
  }
  if (whole) {
    me.cold().warp_floor = time;
  } else {
    me.cold().team = team.mask, me.cold().team_floor = time;
    flags |= kMayHaveAcquired | kRecentAcquire;
  }
  me.change((flags & (kMayHaveAcquired | kRecentAcquire)) | kStalePolls, kLastSite);
  return team.mask;
}

// Logs `free` as an arrival, or `malloc` as a departure, at a barrier that stands for the heap.
__device__ __forceinline__ void log_heap_call(Self self, Kind kind) {
  Thread& me = thread(self);
  append(self, kind, me.entry(0), 0, 0);
  advance(me, me.clock());
  me.change(kind == kDepart ? kMayHaveAcquired | kRecentAcquire | kStalePolls : kStalePolls);
}

__device__ __forceinline__ BarrierSlot& barrier_slot_of(const Thread& me) {
  return block().barrier_slots[me.flags & kOddBarrier];
}

// Publishes the thread's clock before a barrier. If `aligned`, every thread must arrive at this
// same instruction.
__device__ __noinline__ inline void arrive_at_barrier(Self self, u32 tag, bool aligned) {
  const Thread& me = thread(self);
  BarrierSlot& slot = barrier_slot_of(me);
  log_pending(self);
  if (me.clock() > me.block_floor()) atomicMax(&slot.clock, me.clock());
  if (me.flags & ~slot.flags & kMayHaveAcquired) atomicOr(&slot.flags, kMayHaveAcquired);
  if (kAsync) announce_copies(me, me.block_floor(), me.cold().oldest_copy);
  if (kPhases && me.flags & kNewToBlock) {
    publish(self, join_of(block().rank, kBlockJoin, me.flags), kOrders);
    block().learned_at_barrier[me.flags & kOddBarrier] = me.floor;
  }
  // Any one thread's store is enough.
  if (aligned) slot.arrival = me.entry(tag);
}

// Logs the threads that exited early. One thread calls it, before raising its floor.
__device__ __noinline__ inline void log_early_exits(Self self, u32 tag) {
  const Thread& me = thread(self);
#pragma unroll 1
  for (u32 rank = 0; rank < block_threads(); ++rank) {
    Thread& other = thread(Thread::address_of(rank));
    if (!(other.flags & kExitNotLogged) || other.floor > me.floor) continue;
    other.flags &= ~kExitNotLogged;
    Entry identity = other.self & ~(~0ull << config().time_shift), time = ordered_until(rank);
    u32 number = append(self, kEarlyExit, identity | time << config().time_shift, 0, me.entry(tag));
    if (site_of(identity)) note(number ? kSuspects : kSuspectLost);
  }
}

__device__ __noinline__ inline void pass_barrier(Self self, u32 tag, bool aligned) {
  Thread& me = thread(self);
  BarrierSlot slot = barrier_slot_of(me);
  u32 flags = me.flags;
  if (aligned && site_of(slot.arrival ^ tag)) report(self, slot.arrival, me.entry(tag), 0);
  if (slot.flags & kExitNotLogged &&
      atomicAnd(&barrier_slot_of(me).flags, ~kExitNotLogged) & kExitNotLogged) {
    log_early_exits(self, tag);
  }
  if (kPhases && block().learned_at_barrier[flags & kOddBarrier] == me.floor) {
    acquire(self, join_of(block().rank, kBlockJoin, flags), kOrders);
    me.change(0, kNewToWarp | kNewToBlock);
  }
  u32 floor = me.block_floor();
  if (do_keys_wrap(floor, advance(me, max(floor, slot.clock)))) clear_coarse_readers();
  me.floor = (me.self & ~config().thread_bits) >> 32;
  me.flags = ((me.flags ^ kOddBarrier) & ~(kRecentAcquire | kLogged | kExitPending | kLastSite)) |
             (slot.flags & ~kExitNotLogged) | kStalePolls;
  if (flags & kLogged && config().has_locks) append(self, kPassed, me.entry(tag), 0, 0);
}

// Marks the thread as exited. `tag` is that of its last access, if that is in code after a barrier.
__device__ __forceinline__ void leave_block(Self self, u32 tag) {
  Thread& me = thread(self);
  me.flags |= kExited | (me.flags & kExitPending ? kExitNotLogged : 0);
  if (!(me.flags & kExitPending)) return;
  me.self |= tag & ~kSpare;
  if (u32* flags = &barrier_slot_of(me).flags; !(load_volatile(flags) & kExitNotLogged)) {
    atomicOr(flags, kBlockHasEarlyExit | kExitNotLogged);
  }
  block_fence();
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
