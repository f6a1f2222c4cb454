// Checking an access against those that its granule of memory has had.
//
// A cell is a head, which holds the newest entry, and two extras. No write is smaller than a
// granule, so entries need no masks of bytes.
//
// Invariants
// - An access that is not in its cell has been reported, or another stands for it: whatever races
//   with it races with an entry too. Either that entry came after it, or two entries lie on both
//   sides of it in the tree of threads, warps and blocks. The head's cover says how far apart.
// - If more than three entries are needed the cell is escalated. Its entries go to the log, and so
//   does every later access. The head then has a bit for each class of access since.
// - A head with no extras changes by compare-and-swap. All else changes under the head's lock,
//   whose holder waits for nothing.
// - A cell of shared memory whose head is from before the last barrier is empty, unless a thread
//   has left the block early.
//
// Pairs
// - The fences after taking the lock and around the unlocked read of an extra pair with the fence
//   before unlocking: the extras, and the records of an escalation.
#pragma once

#include "shadow.cuh"

namespace ws {
namespace detail {
namespace checking {

// The spare bits of a head.
constexpr u32 kCellLocked = 1;
constexpr u32 kExtrasShift = 1, kEscalated = 3;
constexpr u32 kCoverShift = 3;
constexpr u32 kFailuresToEscalate = 12;

__device__ __forceinline__ u32 extras_of(Entry head) { return u32(head) >> kExtrasShift & 3; }

__device__ __forceinline__ Entry class_bit(Entry entry) {
  return 1u << kClassShift << ((u32(entry) & kClass) >> kClassShift);
}

__device__ __forceinline__ bool conflict(Entry a, Entry b) {
  bool atomic = a & b & kBlockAtomic;
  bool covers = (a & b & kStrength) == kWideAtomic || !((a ^ b) & config().block_bits);
  return (a | b) & kWrites && !(atomic && covers);
}

// Whether all that conflicts with `weaker` conflicts as badly with `entry`.
__device__ __forceinline__ bool subsumes(Entry entry, Entry weaker) {
  u32 strength = entry & kStrength;
  if (weaker & ~entry & kWrites) return false;
  if (strength == kBlockAtomic && (entry ^ weaker) & config().block_bits) return false;
  return !strength || strength == (weaker & kStrength);
}

// Whether only whole barriers can order the entry before a thread at that distance.
__device__ __forceinline__ bool tight(Entry entry, u32 apart) {
  return !(entry & (apart == kOtherBlock ? kLooseFar : kLooseNear));
}

// Whether any two of the classes of an escalated head can conflict.
__device__ __forceinline__ bool contested(Entry head) {
  u32 classes = u32(head) >> kClassShift & 0xff;
  constexpr u32 kWriting = 0xaa, kWide = 0xc0;
  return classes & kWriting && classes & ~kWide;
}

struct Cell {
  Entry* head;
  Entry* extras;
  u64 place;

  __device__ __forceinline__ bool is_shared() const { return place >> kSpaceShift == kShared; }
  __device__ __forceinline__ void order() const { is_shared() ? block_fence() : fence(); }

  __device__ __forceinline__ bool is_empty(const Thread& me, Entry seen) const {
    return !seen || (is_shared() && !(me.flags & kIrregular) && me.is_below_floor(seen));
  }
};

__device__ __noinline__ inline void log_access(Self self, Kind kind, Entry entry, u64 place) {
  if (thread(self).flags & kCrowded || !append(self, kind, entry, place, 0)) note(kAccessLost);
}

// It stores nothing if nothing changes, so that the CPU device still sees a spin as one.
__device__ __forceinline__ void forget(Entry entry) {
  u32& forgotten = rest_of(rank_of(entry)).forgotten;
  if (u32 time = time_of(entry) + 1; forgotten != time) forgotten = time;
}

// True if the access has been dealt with and the cell can stay as it is.
__device__ __forceinline__ bool check_unchanged(Self self, Cell cell, Entry head, Entry access) {
  const Thread& me = thread(self);
  if (extras_of(head) == kEscalated) {
    if (!(head & class_bit(access))) return false;
    log_access(self, kAccess, access, cell.place);
    return true;
  }
  Entry newest = head & ~Entry(kSpare);
  if ((newest ^ access) & kClass) return false;
  u32 cover = u32(head) >> kCoverShift & 3;
  u32 apart = distance(newest, access);
  bool concurrent = !me.follows(newest, apart);
  bool races = concurrent && conflict(newest, access);
  // A line that is certain to race with itself would otherwise queue for the lock.
  bool certain = races && (access & kStrength) != kVolatile && !(me.flags & kInformed) &&
                 site_of(newest) == site_of(access);
  bool covered = cover == kOtherBlock || (concurrent && apart <= cover && tight(access, cover));
  if (!certain && !covered) return false;
  if (!certain && extras_of(head) == 2) {
    cell.order();
    Entry third = peek(&cell.extras[1]);
    cell.order();
    if (peek(cell.head) != head) return false;
    if (conflict(third, access) && !me.follows(third, distance(third, access)))
      suspect(self, third, access, cell.place);
  }
  if (races) suspect(self, newest, access, cell.place);
  if (!certain && cover != kOtherBlock) forget(access);
  return true;
}

__device__ __forceinline__ Entry escalated(Entry head) {
  if (contested(head)) note(kContested);
  return head;
}

// A cell's entries, some of them zero. Loops turn them, so that they stay in registers.
struct Held {
  Entry front, middle, back;

  __device__ __forceinline__ void turn() { *this = {middle, back, front}; }
};

// Under the lock. Gives the new head.
__device__ __forceinline__ Entry check_locked(Self self, Cell cell, Entry head, Entry access,
                                              bool escalate) {
  const Thread& me = thread(self);
  if (cell.is_empty(me, head)) return access;
  if (extras_of(head) == kEscalated) {
    log_access(self, kAccess, access, cell.place);
    return escalated(head | class_bit(access));
  }
  Held held{head & ~Entry(kSpare), extras_of(head) > 0 ? peek(&cell.extras[0]) : 0,
            extras_of(head) > 1 ? peek(&cell.extras[1]) : 0};
  if (u32 cover = u32(head) >> kCoverShift & 3; cover && cover != kOtherBlock) {
    bool unsure = block().has_leavers || distance(head, access) == kOtherBlock;
    if (unsure && conflict(held.front, access)) note(kCoverDoubted);
  }
  // The farthest entry that is like the access and concurrent with it.
  Entry partner = 0;
  u32 cover = 0;
#pragma unroll 1
  for (u32 turns = 0; turns < 3; ++turns, held.turn()) {
    Entry entry = held.front;
    if (!entry) continue;
    u32 apart = distance(entry, access);
    bool ordered = me.follows(entry, apart);
    bool races = !ordered && conflict(entry, access);
    if (races) suspect(self, entry, access, cell.place);
    bool before_barrier = apart != kOtherBlock && me.is_before_barrier(entry);
    bool both_strong = entry & kStrength && access & kStrength;
    bool too_narrow = races && entry & access & kBlockAtomic && !(me.flags & kInformed);
    bool weaker = subsumes(access, entry);
    if (too_narrow || (before_barrier && cell.is_shared())) {
      held.front = 0;
    } else if (weaker && (ordered || (races && !both_strong))) {
      // It may have held other locks, and then the host wants to see it beside later accesses.
      bool differs = !ordered || (site_of(entry ^ access) && (apart || time_of(entry ^ access)));
      bool wanted = config().keeps_sites && !before_barrier && differs;
      escalate |= wanted;
      held.front = wanted ? entry : 0;
    } else if (weaker && !ordered && !((entry ^ access) & kClass) && apart > cover &&
               tight(entry | access, apart)) {
      partner = entry, cover = apart;
    }
  }
  // The partner comes first, so that only the last extra can conflict with what the pair covers.
  Entry first = partner, second = 0, classes = class_bit(access);
  u32 kept = partner != 0;
#pragma unroll 1
  for (u32 turns = 0; turns < 3; ++turns, held.turn()) {
    Entry entry = held.front;
    if (!entry || entry == partner) continue;
    if (partner && subsumes(access, entry) && distance(entry, access) <= cover &&
        (cover == kOtherBlock || tight(entry, cover))) {
      if (cover != kOtherBlock) forget(entry);
      held.front = 0;
    } else {
      classes |= class_bit(entry);
      second = kept ? entry : 0;
      first = kept++ ? first : entry;
    }
  }
  if (escalate || kept > 2) {
#pragma unroll 1
    for (u32 turns = 0; turns < 3; ++turns, held.turn()) {
      if (held.front) log_access(self, kHeld, held.front, cell.place);
    }
    log_access(self, kHeld, access, cell.place);
    return escalated((me.self & ~config().thread_bits) | classes | kEscalated << kExtrasShift);
  }
  if (kept > 0) poke(&cell.extras[0], first);
  if (kept > 1) poke(&cell.extras[1], second);
  return access | kept << kExtrasShift | cover << kCoverShift;
}

// With no lock, where the cell is empty or has only this thread's last access.
__device__ __forceinline__ bool check_alone(const Thread& me, Cell cell, Entry head, Entry access) {
  if (!cell.is_empty(me, head)) {
    if ((head ^ access) & config().thread_bits || head & kSpare) return false;
    bool same_time = !time_of(head ^ access);
    if (same_time && subsumes(head, access)) return true;
    if (!subsumes(access, head) || (!same_time && config().keeps_sites)) return false;
  }
  return atomicCAS(cell.head, head, access) == head;
}

// One attempt, after `failures` others. It never waits.
__device__ __forceinline__ bool try_check(Self self, Cell cell, Entry access, u32 failures) {
  const Thread& me = thread(self);
  Entry head = peek(cell.head);
  if (head & kCellLocked) return false;
  if (check_alone(me, cell, head, access)) return true;
  if (!cell.is_empty(me, head) && check_unchanged(self, cell, head, access)) return true;
  if (atomicOr(reinterpret_cast<u32*>(cell.head), kCellLocked) & kCellLocked) return false;
  cell.order();
  // The log serves a word that many threads want to write sooner than its lock would.
  bool escalate =
      failures >= kFailuresToEscalate && me.flags & kInformed && conflict(access, access);
  head = check_locked(self, cell, peek(cell.head) & ~Entry(kCellLocked), access, escalate);
  cell.order();
  poke(cell.head, head);
  return true;
}

// Of lanes that are here together and make one access with the same past, two stand for all.
__device__ __forceinline__ void check_cell(Self self, Cell cell, Entry access) {
  const Thread& me = thread(self);
  if (tight(access, kSameWarp) && !conflict(access, access) && me.clock() == me.warp_floor()) {
    Team here{__activemask()};
    Team alike{here.agreeing(reinterpret_cast<u64>(cell.head)).mask &
               here.agreeing(access & ~config().thread_bits).mask};
    if (alike.rank() >= 2) return forget(access);
  }
#pragma unroll 1
  for (u32 failures = 0; !try_check(self, cell, access, failures); ++failures) {
    if (failures > 1) back_off(self, failures / 2);
  }
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
