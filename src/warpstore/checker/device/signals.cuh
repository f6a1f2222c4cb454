// Atomic and volatile accesses, and fences. The log tells exactly which write each read saw.
//
// Addresses are hashed to stripes. A stripe is a lock bit, under the number of the last record of a
// write to any of its addresses.
//
// Invariants
// - A write, its record and its check all happen under the stripe's lock, whose holder waits for no
//   other stripe. So the log has each address's writes in their true order.
// - An attempt never waits. The kernel makes the next only after this one is finished for all the
//   lanes that made it, so no lane holds a stripe while it waits for its warp to come together.
// - A read takes no lock. It is repeated until the stripe is the same, and unlocked, on both sides.
// - An atomic that would leave the value as it is runs as a read, so a spin takes no lock. A read
//   that can have learnt nothing since it was last made stores nothing.
//
// Pairs
// - The acquires of a stripe pair with the release that unlocks it: the value, and the log's order.
// - The fence after a read pairs with the fence after locking: a reader that saw the new value sees
//   that the stripe has changed.
#pragma once

#include "elements.cuh"

namespace ws {
namespace detail {
namespace checking {

constexpr u32 kStripeLocked = 1;
constexpr u32 kNotTracked = ~0u;  // in place of a stripe, as is kStripeLocked to try again
constexpr u32 kExactTurns = 4, kLongestSpinNap = 6;

// When an atomic with a given operand changes nothing.
enum Idle : u32 { kNever, kIfOther, kIfSame, kIfZero, kIfSubset, kIfSuperset };

struct Signal {
  Self self;
  const void* address;
  u32 bytes, tag;

  __device__ __forceinline__ bool on_element() const { return is_on_element(self, address, tag); }

  __device__ __forceinline__ u64 place() const {
    return on_element() ? element_of(self).place : place_of(self, address);
  }

  __device__ __forceinline__ u32* stripe() const {
    return &config().header->stripes[digest(place()) % kStripes];
  }

  __device__ __forceinline__ void check() const {
    if (tag & kWrites && on_element()) return check_element(self);
    if (tag & (kCheckedInGlobal | kCheckedInShared)) check_generic(self, address, bytes, tag);
  }

  // Zero for the sizes that locks do not have.
  __device__ __forceinline__ u64 value() const {
    if (bytes == 8) return peek(static_cast<const u64*>(address));
    return bytes == 4 ? peek(static_cast<const u32*>(address)) : 0;
  }
};

// Begins an attempt, after `failures` others.
__device__ __forceinline__ u32 look_at_stripe(Signal signal, u32 failures) {
  Thread& me = thread(signal.self);
  if (!__isGlobal(signal.address) && !__isShared(signal.address)) return kNotTracked;
  if (failures) {
    back_off(signal.self, failures / kFailuresAStep);
    me.change(log_flags(load_relaxed(&config().header->records)));
  }
  if (me.flags & kUntracked) {
    // Order that the log cannot show must not make a race look certain.
    if (config().releases) me.change(kInformed | kFresh);
    return kNotTracked;
  }
  u32 seen = load_acquire(signal.stripe());
  return seen & kStripeLocked ? kStripeLocked : seen;
}

__device__ __forceinline__ void nap_in_spin(Self self) {
  Rest& rest = thread(self).rest();
  back_off(self, rest.spins);
  if (rest.spins < kLongestSpinNap) ++rest.spins;
}

// False if the read must be made again.
__device__ __noinline__ inline bool finish_read(Signal signal, u32 stripe) {
  Thread& me = thread(signal.self);
  if (stripe == kNotTracked) {
    signal.check();
    return true;
  }
  if (stripe == kStripeLocked) return false;
  fence();
  if (load_relaxed(signal.stripe()) != stripe) return false;
  Rest& rest = me.rest();
  u64 place = signal.place();
  u32 poll = digest(place + (u64(scramble(signal.tag)) << 32)) + stripe;
  if (u32 which = poll == rest.polls[1]; which || poll == rest.polls[0]) {
    if (me.flags & kStalePoll << which) {
      me.change(0, kStalePoll << which);
      signal.check();
    }
    nap_in_spin(signal.self);
    return true;
  }
  // A write since the last turn of a spin has been checked against that turn.
  bool spinning = (me.flags & kLastSite) == as_last_site(signal.tag) && place == rest.poll_place;
  if (!spinning) {
    log_pending(signal.self);
    rest.polls[1] = rest.polls[0], rest.spins = 0;
    me.change((me.flags & kStalePoll) << 1, kStalePolls);
  }
  rest.polls[0] = poll;
  rest.poll_place = place, rest.poll_tag = signal.tag, rest.poll_stripe = stripe;
  if (stripe && !(me.flags & kPending)) advance(me, me.clock());
  me.change(stripe ? kPending | kInformed | kFresh : 0);
  if (!spinning) signal.check();
  me.change(as_last_site(signal.tag), kLastSite);
  return true;
}

enum Outcome : u32 {
  kProceed,
  kIdle,  // it changes nothing, and `before` is its result
  kFailed,
};

struct Update {
  u64 before;
  u32 stripe;  // as it was before it was locked, or kNotTracked
  Outcome outcome;
};

__device__ __forceinline__ bool is_idle(Idle rule, u64 value, u64 operand) {
  u64 after = rule == kIfSame ? operand : rule == kIfSuperset ? value & operand : value | operand;
  if (rule == kIfOther || rule == kIfZero) return rule == kIfZero ? !operand : value != operand;
  return after == value;
}

__device__ __forceinline__ Update begin_update(Signal signal, Idle rule, u64 operand,
                                               u32 failures) {
  u32 stripe = look_at_stripe(signal, failures);
  if (stripe == kNotTracked) {
    signal.check();
    return {0, kNotTracked, kProceed};
  }
  if (stripe == kStripeLocked) return {0, kNotTracked, kFailed};
  u64 value = rule ? signal.value() : 0;
  if (rule && is_idle(rule, value, operand)) {
    return {value, kNotTracked, finish_read(signal, stripe) ? kIdle : kFailed};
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
  u64 values = u64(digest(before)) << 32 | digest(signal.value());
  u32 tag = signal.on_element() ? element_of(signal.self).tag : signal.tag;
  u32 number = append(signal.self, kWrite, me.entry(tag), signal.place(), values);
  me.change(kLogged | kStalePolls | (reads && (stripe || !number) ? kInformed | kFresh : 0));
  signal.check();
  advance(me, me.clock());
  store_release(signal.stripe(), (number ? number : config().log_capacity) << 1);
}

__device__ __forceinline__ void log_fence(Self self, u32 tag) {
  Thread& me = thread(self);
  if (me.flags & kUntracked || (me.flags & kLastSite) == as_last_site(tag)) return;
  append(self, kFence, me.entry(tag), 0, 0);
  advance(me, me.clock());
  // The first turns of a loop are exact. After them, its fence counts as one.
  me.change((me.rest().spins < kExactTurns ? kStalePolls : 0) | as_last_site(tag) |
            (me.flags & kInformed ? kFresh : 0));
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
