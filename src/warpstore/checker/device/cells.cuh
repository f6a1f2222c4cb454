// Checks an access against the earlier accesses in its granule's shadow cell.
//
// A cell is a head, which holds the newest entry, and two extras. No write is smaller than a
// granule, so entries need no byte masks.
//
// Invariants
// - An access that is not in its cell has been reported, or is subsumed: whatever races with it
//   also races with an entry. Either that entry happened after it, or two entries lie on both sides
//   of it in the tree of threads, warps and blocks. The head's `cover` is the distance between
//   those two.
// - A cell that needs more than three entries is escalated. Its entries go to the log, and so does
//   every later access. The head then has a bit for each access class seen since.
// - A head with no extras changes by compare-and-swap. Everything else changes under the head's
//   lock, whose holder never waits.
// - A shared-memory cell whose head has expired is empty, unless a thread of the block has exited
//   early. One that an earlier cluster left in the arena is always empty.
//
// Pairs
// - The fences after taking the lock, and around the unlocked read of an extra, pair with the fence
//   before unlocking. They order the extras, and the log records of an escalation.
#pragma once

#include "completion.cuh"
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

__device__ __forceinline__ bool covers_cluster(Entry atomic) {
  return (atomic & kStrength) == kWideAtomic || atomic & kClusterScope;
}

__device__ __forceinline__ bool conflict(Entry a, Entry b) {
  bool atomic = a & b & kBlockAtomic;
  bool covers = (a & b & kStrength) == kWideAtomic || !((a ^ b) & config().block_bits);
  if (kClusters && share_cluster(a, b)) covers |= covers_cluster(a) && covers_cluster(b);
  return (a | b) & kWrites && !(atomic && covers);
}

// Returns whether everything that conflicts with `weaker` conflicts as severely with `entry`.
__device__ __forceinline__ bool subsumes(Entry entry, Entry weaker) {
  u32 strength = entry & kStrength;
  if (weaker & ~entry & kWrites) return false;
  u64 scope = config().block_bits | (kClusters ? kClusterScope : 0);
  if (strength == kBlockAtomic && (entry ^ weaker) & scope) return false;
  return !strength || strength == (weaker & kStrength);
}

// Returns whether only full barriers can order the entry before a thread at that distance.
__device__ __forceinline__ bool barrier_only(Entry entry, u32 dist) {
  return !(entry & (dist == kOtherBlock ? kSyncAcrossBlocks : kSyncInBlock));
}

// Returns whether any two access classes of an escalated head can conflict.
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
  __device__ __forceinline__ void order() const {
    is_shared() && !kClusters ? block_fence() : fence();
  }

  __device__ __forceinline__ bool is_empty(const Thread& me, Entry seen) const {
    if (!seen || !is_shared()) return !seen;
    if (me.flags & kBlockHasEarlyExit) return kCellsInArena && !share_cluster(seen, me.self);
    return me.has_expired(seen);
  }
};

__device__ __noinline__ inline void log_access(Self self, Kind kind, Entry entry, u64 place) {
  if (thread(self).flags & kAccessLogFull || !append(self, kind, entry, place, 0))
    note(kAccessLost);
}

// Records that other entries subsume this one. Skips a redundant store, so the CPU device can still
// detect a spin loop.
__device__ __forceinline__ void mark_dropped(Entry entry) {
  u32& dropped_until = cold_state_of(rank_of(entry)).dropped_until;
  if (u32 time = time_of(entry) + 1; dropped_until != time) dropped_until = time;
}

// Tries to check the access without changing the cell, and returns whether it did.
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
  u32 dist = distance(newest, access);
  bool concurrent = !me.follows(newest, dist);
  bool races = concurrent && conflict(newest, access);
  // Without this, a line that certainly races with itself would queue for the lock.
  bool certain = races && (access & kStrength) != kVolatile && !(me.flags & kMayHaveAcquired) &&
                 site_of(newest) == site_of(access);
  bool covered =
      cover == kOtherBlock || (concurrent && dist <= cover && barrier_only(access, cover));
  if (!certain && !covered) return false;
  if (!certain && extras_of(head) == 2) {
    cell.order();
    Entry third = load_volatile(&cell.extras[1]);
    cell.order();
    if (load_volatile(cell.head) != head) return false;
    if (conflict(third, access) && !me.follows(third, distance(third, access)))
      suspect(self, third, access, cell.place);
  }
  if (races) suspect(self, newest, access, cell.place);
  if (!certain && cover != kOtherBlock) mark_dropped(access);
  return true;
}

__device__ __forceinline__ Entry escalated(Entry head) {
  if (contested(head)) note(kContested);
  return head;
}

// A cell's entries, some of them zero. Loops rotate them rather than index, to stay in registers.
struct CellEntries {
  Entry front, middle, back;

  __device__ __forceinline__ void rotate() { *this = {middle, back, front}; }
};

// Reads a cell's entries as a seqlock read would. An escalated cell gives only its head, in `back`.
__device__ __forceinline__ CellEntries entries_of(Self self, Cell cell) {
#pragma unroll 1
  for (u32 failures = 0;; ++failures) {
    if (failures > 1) back_off(self, failures / 2);
    Entry head = load_volatile(cell.head);
    if (head & kCellLocked) continue;
    if (cell.is_empty(thread(self), head)) return {};
    if (extras_of(head) == kEscalated) return {0, 0, head};
    if (!extras_of(head)) return {head & ~Entry(kSpare)};
    cell.order();
    CellEntries entries{head & ~Entry(kSpare), load_volatile(&cell.extras[0]),
                        extras_of(head) > 1 ? load_volatile(&cell.extras[1]) : 0};
    cell.order();
    if (load_volatile(cell.head) == head) return entries;
  }
}

// Checks the access with the cell's lock held, and returns the new head.
__device__ __forceinline__ Entry check_locked(Self self, Cell cell, Entry head, Entry access,
                                              bool escalate) {
  const Thread& me = thread(self);
  if (cell.is_empty(me, head)) return access;
  if (extras_of(head) == kEscalated) {
    log_access(self, kAccess, access, cell.place);
    return escalated(head | class_bit(access));
  }
  CellEntries entries{head & ~Entry(kSpare),
                      extras_of(head) > 0 ? load_volatile(&cell.extras[0]) : 0,
                      extras_of(head) > 1 ? load_volatile(&cell.extras[1]) : 0};
  if (u32 cover = u32(head) >> kCoverShift & 3; cover && cover != kOtherBlock) {
    bool unsure = block().has_exited_lanes || distance(head, access) == kOtherBlock;
    if (unsure && conflict(entries.front, access)) note(kSubsumptionUnsound);
  }
  // The farthest entry that has the access's class and is concurrent with it.
  Entry partner = 0;
  u32 cover = 0;
#pragma unroll 1
  for (u32 step = 0; step < 3; ++step, entries.rotate()) {
    Entry entry = entries.front;
    if (!entry) continue;
    u32 dist = distance(entry, access);
    bool ordered = me.follows(entry, dist);
    bool races = !ordered && conflict(entry, access);
    if (races) suspect(self, entry, access, cell.place);
    bool before_barrier =
        dist != kOtherBlock && me.is_before_barrier(entry) && (!is_async(entry) || ordered);
    bool both_strong = entry & kStrength && access & kStrength;
    bool too_narrow = races && entry & access & kBlockAtomic && !(me.flags & kMayHaveAcquired);
    bool weaker = subsumes(access, entry);
    // A thread's groups complete in order.
    bool same_queue = is_async(entry) && !dist && !((entry ^ access) & (kQueue | kClass)) &&
                      queue_of(entry) != kSignalled;
    if (too_narrow || same_queue || (!kPhases && before_barrier && cell.is_shared())) {
      entries.front = 0;
    } else if (weaker && (ordered || (races && !both_strong))) {
      // The entry may have held other locks, so the host must compare it with later accesses.
      bool differs = !ordered || (site_of(entry ^ access) && (dist || time_of(entry ^ access)));
      bool wanted = config().keeps_sites && !before_barrier && differs;
      escalate |= wanted;
      entries.front = wanted ? entry : 0;
    } else if (weaker && !ordered && !((entry ^ access) & kClass) && dist > cover &&
               barrier_only(entry | access, dist) &&
               !(kClusters && dist == kOtherBlock && share_cluster(entry, access))) {
      partner = entry, cover = dist;
    }
  }
  // The partner comes first, so that only the last extra can conflict with what the pair covers.
  Entry first = partner, second = 0, classes = class_bit(access);
  u32 kept = partner != 0;
#pragma unroll 1
  for (u32 step = 0; step < 3; ++step, entries.rotate()) {
    Entry entry = entries.front;
    if (!entry || entry == partner) continue;
    if (partner && subsumes(access, entry) && distance(entry, access) <= cover &&
        (cover == kOtherBlock || barrier_only(entry, cover))) {
      if (cover != kOtherBlock) mark_dropped(entry);
      entries.front = 0;
    } else {
      classes |= class_bit(entry);
      second = kept ? entry : 0;
      first = kept++ ? first : entry;
    }
  }
  if (escalate || kept > 2) {
#pragma unroll 1
    for (u32 step = 0; step < 3; ++step, entries.rotate()) {
      if (entries.front) log_access(self, kCellEntry, entries.front, cell.place);
    }
    log_access(self, kCellEntry, access, cell.place);
    Entry when = me.self & (~config().thread_bits | config().block_bits);
    return escalated(when | classes | kEscalated << kExtrasShift);
  }
  if (kept > 0) store_volatile(&cell.extras[0], first);
  if (kept > 1) store_volatile(&cell.extras[1], second);
  return access | kept << kExtrasShift | cover << kCoverShift;
}

// Tries the lock-free path, for a cell that is empty or holds only this thread's last access.
__device__ __forceinline__ bool check_lock_free(const Thread& me, Cell cell, Entry head,
                                                Entry access) {
  if (!cell.is_empty(me, head)) {
    if ((head ^ access) & config().thread_bits || head & kSpare) return false;
    if (is_async(head | access)) return false;
    bool same_time = !time_of(head ^ access);
    if (same_time && subsumes(head, access)) return true;
    if (!subsumes(access, head) || (!same_time && config().keeps_sites)) return false;
  }
  return atomicCAS(cell.head, head, access) == head;
}

// Makes one attempt, after `failures` failed ones, and returns whether it succeeded. Never waits.
__device__ __forceinline__ bool try_check(Self self, Cell cell, Entry access, u32 failures) {
  const Thread& me = thread(self);
  Entry head = load_volatile(cell.head);
  if (head & kCellLocked) return false;
  if (check_lock_free(me, cell, head, access)) return true;
  if (!cell.is_empty(me, head) && check_unchanged(self, cell, head, access)) return true;
  if (atomicOr(reinterpret_cast<u32*>(cell.head), kCellLocked) & kCellLocked) return false;
  cell.order();
  // For a word with many contending writers, the log is faster than the lock.
  bool escalate =
      failures >= kFailuresToEscalate && me.flags & kMayHaveAcquired && conflict(access, access);
  head = check_locked(self, cell, load_volatile(cell.head) & ~Entry(kCellLocked), access, escalate);
  cell.order();
  store_volatile(cell.head, head);
  return true;
}

// Checks an access, with retries. Of converged lanes that make the same access with the same
// history, two subsume the rest.
__device__ __forceinline__ void check_cell(Self self, Cell cell, Entry access) {
  const Thread& me = thread(self);
  if (barrier_only(access, kSameWarp) && !conflict(access, access) &&
      me.clock() == me.warp_floor()) {
    LaneGroup here{__activemask()};
    LaneGroup alike{here.agreeing(reinterpret_cast<u64>(cell.head)).mask &
                    here.agreeing(access & ~config().thread_bits).mask};
    if (alike.rank() >= 2) return mark_dropped(access);
  }
#pragma unroll 1
  for (u32 failures = 0; !try_check(self, cell, access, failures); ++failures) {
    if (failures > 1) back_off(self, failures / 2);
  }
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
