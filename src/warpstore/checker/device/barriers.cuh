// Barriers. A whole block or a whole warp only raises its floor. Any other meeting goes to the log.
//
// Invariants
// - A Meeting is written before its barrier and read after it. It is next written after the barrier
//   that follows, which no thread passes until all have read it. Its clock only grows.
// - A thread that exits with an access that no barrier has ended marks the next Meeting. The
// barrier
//   waits for its exit, so all who pass it know the block to be irregular, and can read its Thread.
//
// Pairs
// - The barrier that an exit lets go pairs with the fence in leave_block(): the marks.
#pragma once

#include "reports.cuh"

namespace ws {
namespace detail {
namespace checking {

// The places of a block's barriers lie above its shared memory.
constexpr u32 kFirstBarrier = (1u << kBlockPlaceShift) - 32;

__device__ __forceinline__ u32 lanes_of_warp(const Thread& me) {
  u32 lanes = block_threads() - (rank_of(me.self) & ~31u);
  return lanes < 32 ? (1u << lanes) - 1 : kWholeWarp;
}

// Entries may stand for an access of a lane that has gone, and it did not come here as they did.
__device__ __noinline__ inline void look_for_leavers(Self self, u32 absent) {
  u32 first = rank_of(thread(self).self) & ~31u;
  for (; absent; absent &= absent - 1) {
    const Thread& lane = thread(Thread::address_of(first + __ffs(absent) - 1));
    if (lane.rest().forgotten > max(lane.warp_floor(), lane.rest().team_floor)) {
      block().has_leavers = true;
      note(kLeftWarp);
    }
  }
}

// Gives the lanes that came.
__device__ __noinline__ inline u32 meet_in_warp(Self self, u32 mask, u32 tag) {
  Thread& me = thread(self);
  log_pending(self);
  Team team = Team{mask}.those(true);
  team.sync();
  u32 clock = me.clock(), time = team.from_leader(clock);
  while (u32 ahead = team.those(clock > time).mask) time = team.from(__ffs(ahead) - 1, clock);
  time = advance(me, time);
  u32 everyone = lanes_of_warp(me), flags = 0;
  if (team.any(me.flags & (kInformed | kLogged))) {
    for (u32 flag = kInformed; flag <= kLogged; flag *= 2) {
      flags |= team.any(me.flags & flag) ? flag : 0;
    }
  }
  bool whole = team.mask == everyone;
  if (!whole || (flags & kLogged && config().has_locks)) {
    if (team.leads()) {
      if (mask & everyone & ~team.mask) look_for_leavers(self, mask & everyone & ~team.mask);
      if (team.size() > 1) append(self, kTeam, me.entry(tag), 0, team.mask);
    }
    team.sync();
  }
  if (whole) {
    me.rest().warp_floor = time;
  } else {
    me.rest().team = team.mask, me.rest().team_floor = time;
    flags |= kInformed | kFresh;
  }
  me.change((flags & (kInformed | kFresh)) | kStalePolls, kLastSite);
  return team.mask;
}

// One thread's side of a meeting that the host matches up by its place.
__device__ __noinline__ inline void log_meeting(Self self, Kind kind, u64 place, u32 tag) {
  Thread& me = thread(self);
  append(self, kind, me.entry(tag), place, 0);
  advance(me, me.clock());
  me.change(kind == kDepart ? kInformed | kFresh | kStalePolls : kStalePolls);
}

// A warp waits at a barrier as one, so one lane logs for it.
__device__ __noinline__ inline void log_warp_meeting(Self self, Kind kind, u32 barrier, u32 tag) {
  if (Team{meet_in_warp(self, kWholeWarp, tag)}.leads()) {
    log_meeting(self, kind, thread(self).shared_place(kFirstBarrier + barrier), tag);
  }
  if (kind == kDepart) meet_in_warp(self, kWholeWarp, tag);
}

__device__ __forceinline__ Meeting& meeting_of(const Thread& me) {
  return block().meetings[me.flags & kOddMeeting];
}

// `aligned` says that every thread must come to this very instruction.
__device__ __noinline__ inline void arrive_at_barrier(Self self, u32 tag, bool aligned) {
  const Thread& me = thread(self);
  Meeting& meeting = meeting_of(me);
  log_pending(self);
  if (me.clock() > me.block_floor()) atomicMax(&meeting.clock, me.clock());
  if (me.flags & ~meeting.flags & kInformed) atomicOr(&meeting.flags, kInformed);
  // Any one of these stores will do.
  if (aligned) meeting.arrival = me.entry(tag);
}

// By one thread, which has not yet raised its floor.
__device__ __noinline__ inline void log_stragglers(Self self, u32 tag) {
  const Thread& me = thread(self);
#pragma unroll 1
  for (u32 rank = 0; rank < block_threads(); ++rank) {
    Thread& other = thread(Thread::address_of(rank));
    if (!(other.flags & kUnlisted) || other.floor > me.floor) continue;
    other.flags &= ~kUnlisted;
    Entry identity = other.self & ~(~0ull << config().time_shift), time = vouched_time(rank);
    u32 number = append(self, kStraggler, identity | time << config().time_shift, 0, me.entry(tag));
    if (site_of(identity)) note(number ? kSuspects : kSuspectLost);
  }
}

__device__ __noinline__ inline void pass_barrier(Self self, u32 tag, bool aligned) {
  Thread& me = thread(self);
  Meeting meeting = meeting_of(me);
  u32 flags = me.flags;
  if (aligned && site_of(meeting.arrival ^ tag)) report(self, meeting.arrival, me.entry(tag), 0);
  if (meeting.flags & kUnlisted && atomicAnd(&meeting_of(me).flags, ~kUnlisted) & kUnlisted) {
    log_stragglers(self, tag);
  }
  advance(me, max(me.block_floor(), meeting.clock));
  me.floor = (me.self & ~config().thread_bits) >> 32;
  me.flags = ((me.flags ^ kOddMeeting) & ~(kFresh | kLogged | kStraggling | kLastSite)) |
             (meeting.flags & ~kUnlisted) | kStalePolls;
  if (flags & kLogged && config().has_locks) append(self, kPassed, me.entry(tag), 0, 0);
}

// `tag` is of the thread's last access, if that is in code which follows a barrier.
__device__ __forceinline__ void leave_block(Self self, u32 tag) {
  Thread& me = thread(self);
  me.flags |= kGone | (me.flags & kStraggling ? kUnlisted : 0);
  if (!(me.flags & kStraggling)) return;
  me.self |= tag & ~kSpare;
  if (u32* flags = &meeting_of(me).flags; !(peek(flags) & kUnlisted)) {
    atomicOr(flags, kIrregular | kUnlisted);
  }
  block_fence();
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
