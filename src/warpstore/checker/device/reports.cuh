// What the device reports to the host: status flags (notes), certain races, and the log.
//
// Invariants
// - A thread reserves its log record before its action is visible to another, so the log's order
//   agrees with happens-before, and any prefix of it can be analysed alone.
// - Notes, certain races and the start of the log are mirrored in host memory, which survives a
//   kernel that traps or hangs. A record there is complete if its checksum matches.
//
// Pairs
// - The acquire of `recent` in suspect() pairs with its release there. They order the record that
//   it names.
#pragma once

#include "state.cuh"

namespace ws {
namespace detail {
namespace checking {

constexpr u32 kPairs = 2048, kMirroredRecords = 16384, kRecent = 8192, kStripes = 32768;
constexpr u32 kArrays = 1 << (kSpaceShift - kArrayPlaceShift), kSharedVariables = 256;

enum Note : u32 {
  kRaces,
  kSuspects,
  kContested,  // an escalated cell has had accesses that can conflict
  kSuspectLost,
  kAccessLost,
  kShadowFull,
  kClockFull,
  kPairsFull,
  kSharedOutOfBounds,
  kLaneExited,          // a lane with a dropped access exited before its warp's sync
  kSubsumptionUnsound,  // an access was checked against entries that may subsume such a lane's
  kArraysFull,
  kMbarriersFull,
  kLifetimeUnjudged,
  kProductsLost,  // a write was checked against products that had left their ring
};

enum Kind : u32 {
  kSuspect = 1,  // detail: the earlier entry
  kCellEntry,    // an entry that a cell had when it was escalated
  kAccess,       // a later access to that cell
  kRead,         // detail: one more than the index of the last write that it can have seen
  kWrite,        // detail: hashes of the value before and after
  kFence,
  kTeam,       // a warp sync; detail: the lanes; the entry has their time after it
  kArrive,     // detail: the phase
  kDepart,     // detail: the phase that has ended
  kPassed,     // a full barrier, passed by a thread that may hold a lock
  kEarlyExit,  // an early exit, at its ordered_until(); detail: the skipped barrier's entry
  kSignal,     // asynchronous accesses will complete with a phase; detail: the phase
  kGroup,      // a commit, or a wait; detail: the groups that may stay in flight
  kProxyFence,
};
constexpr u32 kRecentAcquireRecord = 1 << 8;
constexpr u32 kCommit = ~0u;  // the detail of a kGroup record that is no wait

// What a certain race lacks, where the device can tell. It is stored above the record's kind.
enum Cause : u32 { kUnordered, kNoWait, kNoProxyFence, kStale, kBlockNotRunning };
constexpr u32 kCauseShift = 16;

struct alignas(16) Record {
  Entry entry;
  u64 place, detail;
  u32 block_floor, warp_floor;
  u32 kind, count;
  u64 checksum;
};

struct Header {
  u64 records;
  alignas(128) u32 notes;
  u32 has_clean_block;  // see symmetry.cuh
  alignas(128) u32 pages;
  alignas(128) u64 arrays[kArrays];
  u64 pair_keys[kPairs], pair_counts[kPairs];
  u32 recent[kRecent];
  u32 stripes[kStripes];
};

struct Mirror {
  u32 notes[32];
  u64 arrays[kArrays];
  u32 shared_variables[kSharedVariables];
  Record pairs[kPairs];
  Record log[kMirroredRecords];
};

__device__ __noinline__ inline void note(Note what) {
  u32* notes = &config().header->notes;
  if (load_relaxed(notes) >> what & 1 || atomicOr(notes, 1u << what) >> what & 1) return;
  store_volatile(&config().mirror->notes[what], 1u);
}

__device__ __forceinline__ Record make_record(const Thread& me, u32 kind, Entry entry, u64 place,
                                              u64 detail) {
  kind |= me.flags & kRecentAcquire ? kRecentAcquireRecord : 0;
  u64 floors = u64(me.warp_floor()) << 32 | me.block_floor();
  u64 checksum = entry + 3 * place + 5 * detail + 7 * floors + (u64(config().nonce) << 32 | kind);
  return {entry, place, detail, u32(floors), u32(floors >> 32), kind, 1, checksum};
}

__device__ __forceinline__ u32 log_flags(u64 records) {
  const Config& c = config();
  return (records >= c.tracked_events ? kUntracked : 0) |
         (records >= c.log_capacity / 4 * 3 ? kAccessLogFull : 0);
}

__device__ __noinline__ inline u32 write_record(Self self, Kind kind, Entry entry, u64 place,
                                                u64 detail) {
  const Config& c = config();
  Thread& me = thread(self);
  u64 index = take_ticket(&c.header->records);
  me.change(log_flags(index), kLastSite | kPending);
  if (index >= c.log_capacity) return 0;
  Record record = make_record(me, kind, entry, place, detail);
  c.log[index] = record;
  if (index < kMirroredRecords) c.mirror->log[index] = record;
  return index + 1;
}

// Logs the deferred poll, if any. Deferring it means that a spin loop logs only its last read.
__device__ __forceinline__ void log_pending(Self self) {
  const Thread& me = thread(self);
  if (!(me.flags & kPending)) return;
  const ColdState& cold = me.cold();
  write_record(self, kRead, me.entry(cold.poll_tag), cold.poll_place, cold.poll_stripe >> 1);
}

// Appends a record. Returns its index plus one, or zero if the log is full.
__device__ __forceinline__ u32 append(Self self, Kind kind, Entry entry, u64 place, u64 detail) {
  log_pending(self);
  return write_record(self, kind, entry, place, detail);
}

__device__ __noinline__ inline void append_event(Self self, Kind kind, u32 tag, u64 place,
                                                 u64 detail) {
  append(self, kind, thread(self).entry(tag), place, detail);
}

// Appends a record that only the host's ordering of suspect pairs needs.
__device__ __forceinline__ void log_event(Self self, Kind kind, u32 tag, u64 place, u64 detail) {
  if (!(thread(self).flags & kUntracked)) append_event(self, kind, tag, place, detail);
}

// Handles an overflow. The clock saturates, and the log closes, since its times would mislead.
__device__ __noinline__ inline void overflow_clock() {
  note(kClockFull);
  atomicOr(&config().header->records, 1ull << 62);
}

// Sets the clock to just after `time`, and returns the new time.
__device__ __forceinline__ u32 advance(Thread& me, u32 time) {
  if (time >= last_time() - 1) overflow_clock();
  time = min(time, last_time() - 1) + 1;
  me.self = (me.self & config().thread_bits) | u64(time) << config().time_shift;
  return time;
}

// Counts a certain race. The first for each pair of sites and distance is kept as the example.
__device__ __noinline__ inline void report(Self self, Entry earlier, Entry later, u64 place,
                                           Cause cause = kUnordered) {
  const Config& c = config();
  u64 key = u64(site_of(earlier)) << 36 | u64(site_of(later)) << 8 | cause << 5 |
            !!((earlier | later) & kFirstPhase) << 4 | place >> kSpaceShift << 2 |
            distance(earlier, later);
#pragma unroll 1
  for (u32 probe = 0, slot = hash32(key); probe < kPairs; ++probe, ++slot) {
    u64* held = &c.header->pair_keys[slot % kPairs];
    u64 seen = load_relaxed(held);
    if (!seen && !(seen = atomicCAS(held, 0, key))) {
      c.mirror->pairs[slot % kPairs] =
          make_record(thread(self), kSuspect | cause << kCauseShift, later, place, earlier);
      note(kRaces);
      __threadfence_system();
    } else if (seen != key) {
      continue;
    }
    add_relaxed(&c.header->pair_counts[slot % kPairs], 1ull);
    return;
  }
  note(kPairsFull);
}

__device__ __forceinline__ Cause cause_of_race(Self self, Entry earlier);
__device__ __forceinline__ bool is_overwritten(Entry earlier, u64 place);

// Reports two conflicting accesses that barriers do not order: as a certain race, or to the log if
// other synchronisation may order them.
__device__ __noinline__ inline void suspect(Self self, Entry earlier, Entry later, u64 place,
                                            Cause cause = kUnordered) {
  const Config& c = config();
  const Thread& me = thread(self);
  if (me.clock() == last_time()) return;
  if (kPhases && is_overwritten(earlier, place)) return;
  if (kAsync && !cause) cause = cause_of_race(self, earlier);
  if (!(me.flags & kMayHaveAcquired)) return report(self, earlier, later, place, cause);

  // If the two blocks can synchronise only as wholes, one pair of threads represents all.
  bool representative = !(earlier & kSyncInBlock) && !(me.flags & kRecentAcquire) &&
                        distance(earlier, later) == kOtherBlock;
  u64 block_mask = ~c.thread_bits | c.block_bits;
  u32* recent =
      &c.header->recent[hash32((earlier & block_mask) * 31 + (later & block_mask)) % kRecent];
  if (u32 number = representative ? load_acquire(recent) : 0) {
    Record& duplicate = c.log[number - 1];
    if (!((duplicate.detail ^ earlier) & block_mask) && !((duplicate.entry ^ later) & block_mask) &&
        duplicate.place >> kSpaceShift == place >> kSpaceShift) {
      return add_relaxed(&duplicate.count, 1u);
    }
  }
  u32 number = append(self, kSuspect, later, place, earlier);
  note(number ? kSuspects : kSuspectLost);
  if (number && representative) store_release(recent, number);
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
