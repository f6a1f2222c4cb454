// Atomic and volatile accesses, and fences. The log records exactly which write each read saw.
//
// Addresses are hashed to stripes, and each stripe is a seqlock. Its low bit is the lock, and the
// rest is the log record number of the last write to any of its addresses.
//
// Invariants
// - A write, its record and its check all happen under the stripe's lock, whose holder waits for no
//   other stripe. So the log has each address's writes in coherence order.
// - An attempt never waits. The kernel retries only after the attempt has finished in all the lanes
//   that made it, so no lane holds a stripe while it waits for its warp to reconverge.
// - A read is a seqlock read: it repeats until the stripe is unlocked and unchanged on both sides.
// - An atomic that would leave the value unchanged runs as a read, so a spin loop takes no lock. A
//   repeated read that can have seen nothing new stores nothing.
//
// Pairs
// - The acquires of a stripe pair with the release that unlocks it. They order the value and the
//   log.
// - The fence after a read pairs with the fence after locking, so a reader that saw the new value
//   also sees that the stripe has changed.
#pragma once

#include "elements.cuh"

namespace ws {
namespace detail {
namespace checking {

constexpr u32 kStripeLocked = 1;
constexpr u32 kNotTracked = ~0u;  // returned for a stripe; kStripeLocked means retry
constexpr u32 kExactIterations = 4, kMaxSpinBackoff = 6;

// The condition under which an atomic with a given operand changes nothing.
enum NoOp : u32 { kNever, kIfOther, kIfSame, kIfZero, kIfSubset, kIfSuperset };

// An atomic or volatile access.
struct Signal {
  Self self;
  const void* address;
  u32 bytes, tag;

  __device__ __forceinline__ bool on_element() const { return is_on_element(self, address, tag); }

  __device__ __forceinline__ u64 place() const {
    return on_element() ? element_of(self).place : place_of(self, address);
  }

  __device__ __forceinline__ u32* stripe() const {
    return &config().header->stripes[hash32(place()) % kStripes];
  }

  __device__ __forceinline__ void check() const {
    if (tag & kWrites && on_element()) return check_element(self);
    if (tag & (kCheckedInGlobal | kCheckedInShared)) check_generic(self, address, bytes, tag);
  }

  // Returns the current value, or zero for sizes that a lock cannot have.
  __device__ __forceinline__ u64 value() const {
    if (bytes == 8) return load_volatile(static_cast<const u64*>(address));
    return bytes == 4 ? load_volatile(static_cast<const u32*>(address)) : 0;
  }
};

// Begins an attempt, after `failures` failed ones. Returns the stripe, kStripeLocked or
// kNotTracked.
__device__ __forceinline__ u32 read_stripe(Signal signal, u32 failures) {
  Thread& me = thread(signal.self);
  if (!__isGlobal(signal.address) && !is_shared(signal.address)) return kNotTracked;
  if (failures) {
    back_off(signal.self, failures / kFailuresPerStep);
    me.change(log_flags(load_relaxed(&config().header->records)));
  }
  if (me.flags & kUntracked) {
    // Synchronisation that the log misses must not make a race look certain.
    if (config().releases) me.change(kMayHaveAcquired | kRecentAcquire);
    return kNotTracked;
  }
  u32 seen = load_acquire(signal.stripe());
  return seen & kStripeLocked ? kStripeLocked : seen;
}

__device__ __forceinline__ void sleep_in_spin(Self self) {
  ColdState& cold = thread(self).cold();
  back_off(self, cold.spins);
  if (cold.spins < kMaxSpinBackoff) ++cold.spins;
}

// Validates and checks a read. Returns false if it must be retried.
__device__ __noinline__ inline bool finish_read(Signal signal, u32 stripe) {
  Thread& me = thread(signal.self);
  if (stripe == kNotTracked) {
    signal.check();
    return true;
  }
  if (stripe == kStripeLocked) return false;
  fence();
  if (load_relaxed(signal.stripe()) != stripe) return false;
  ColdState& cold = me.cold();
  u64 place = signal.place();
  u32 poll = hash32(place + (u64(scramble(signal.tag)) << 32)) + stripe;
  if (u32 which = poll == cold.polls[1]; which || poll == cold.polls[0]) {
    if (me.flags & kStalePoll << which) {
      me.change(0, kStalePoll << which);
      signal.check();
    }
    sleep_in_spin(signal.self);
    return true;
  }
  // Any write since a spin loop's last iteration has been checked against that iteration.
  bool spinning = (me.flags & kLastSite) == as_last_site(signal.tag) && place == cold.poll_place;
  if (!spinning) {
    log_pending(signal.self);
    cold.polls[1] = cold.polls[0], cold.spins = 0;
    me.change((me.flags & kStalePoll) << 1, kStalePolls);
  }
  cold.polls[0] = poll;
  cold.poll_place = place, cold.poll_tag = signal.tag, cold.poll_stripe = stripe;
  if (stripe && !(me.flags & kPending)) advance(me, me.clock());
  me.change(stripe ? kPending | kMayHaveAcquired | kRecentAcquire : 0);
  if (!spinning) signal.check();
  me.change(as_last_site(signal.tag), kLastSite);
  return true;
}

enum Outcome : u32 {
  kProceed,
  kNoOp,  // it changes nothing, and `before` is its result
  kFailed,
};

struct Update {
  u64 before;
  u32 stripe;  // as it was before it was locked, or kNotTracked
  Outcome outcome;
};

__device__ __forceinline__ bool is_no_op(NoOp rule, u64 value, u64 operand) {
  u64 after = rule == kIfSame ? operand : rule == kIfSuperset ? value & operand : value | operand;
  if (rule == kIfOther || rule == kIfZero) return rule == kIfZero ? !operand : value != operand;
  return after == value;
}

__device__ __forceinline__ Update begin_update(Signal signal, NoOp rule, u64 operand,
                                               u32 failures) {
  u32 stripe = read_stripe(signal, failures);
  if (stripe == kNotTracked) {
    signal.check();
    return {0, kNotTracked, kProceed};
  }
  if (stripe == kStripeLocked) return {0, kNotTracked, kFailed};
  u64 value = rule ? signal.value() : 0;
  if (rule && is_no_op(rule, value, operand)) {
    return {value, kNotTracked, finish_read(signal, stripe) ? kNoOp : kFailed};
  }
  if (!replace_acquire(signal.stripe(), stripe, stripe | kStripeLocked)) {
    return {0, kNotTracked, kFailed};
  }
  fence();
  return {rule ? value : signal.value(), stripe, kProceed};
}

__device__ __forceinline__ void finish_update(Signal signal, bool reads, u64 before, u32 stripe) {
  if (stripe == kNotTracked) return;
  Thread& me = thread(signal.self);
  u64 values = u64(hash32(before)) << 32 | hash32(signal.value());
  u32 tag = signal.on_element() ? element_of(signal.self).tag : signal.tag;
  u32 number = append(signal.self, kWrite, me.entry(tag), signal.place(), values);
  me.change(kLogged | kStalePolls |
            (reads && (stripe || !number) ? kMayHaveAcquired | kRecentAcquire : 0));
  signal.check();
  advance(me, me.clock());
  store_release(signal.stripe(), (number ? number : config().log_capacity) << 1);
}

__device__ __forceinline__ void log_fence(Self self, u32 tag) {
  Thread& me = thread(self);
  if (me.flags & kUntracked || (me.flags & kLastSite) == as_last_site(tag)) return;
  append(self, kFence, me.entry(tag), 0, 0);
  advance(me, me.clock());
  // A loop's first iterations are exact. After them, its repeated fence counts as one.
  me.change((me.cold().spins < kExactIterations ? kStalePolls : 0) | as_last_site(tag) |
            (me.flags & kMayHaveAcquired ? kRecentAcquire : 0));
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
