// The cache's slots and the tables that find them. The host side is arrays/slots.py.
//
// Each page of an array has one 32-bit entry: absent, loading, or resident in a slot. A slot's
// stamp holds the address of its page's entry and a version, and is read and written whole.
//
// Invariants
// - Only the thread that turned an entry to `loading` turns it to anything else, so concurrent
//   misses make one read. Only the thread that has locked a slot takes its entry from `resident`.
// - A slot is locked only when it has no references. Its stamp changes only under the lock, and
//   its bytes under the lock or a reference.
// - The version grows before another page's bytes come in, and the stamp names a page only once
//   they are all there. So a reader needs a reference, or the same stamp around its read.
// - An entry is a hint. What a slot holds is decided by its stamp.
// - A writer marks the slot dirty under its reference. The mark is cleared only by one who knows
//   that no writer holds a reference, and it comes back if the page's write fails.
// - A dirty page stays resident until the host has written it, so the file is current for every
//   page that is not resident.
// - A page has one write at a time: under the lock, or under `flushing` and a reference.
//
// Pairs, all but the last two on `state`
// - The acquire in try_reference() pairs with the release in publish(): the bytes.
// - The acquires in try_lock() and begin_flush() pair with the release in unreference(): readers
//   are done before the bytes are overwritten, and what was written is there to copy.
// - The acquires in is_written() and begin_flush() pair with the releases in end_flush() and
//   publish(): the host has had the page.
// - The acquire of the stamp in peek() pairs with the fence in publish(): the bytes.
// - The acquire of the data in Cursor, and the gather's fence, pair with the fence that follows
//   drop_page(): a reader that saw a new byte sees the new version. PTX promises this only for
//   accesses of one size by the loader. For the rest it rests on the GPU's single, coherent L2.
#pragma once

#include "lanes.cuh"

namespace ws {
namespace detail {

// An entry. Below kLoading it is absent, and its bits are the gather's.
constexpr u32 kResident = 1u << 31;  // plus the slot's index
constexpr u32 kLoading = 1u << 30;
constexpr u32 kStaged = kLoading + 1;  // plus a channel: absent, but see prefetch.cuh

__device__ __forceinline__ bool is_absent(u32 entry) {
  return entry < kResident && entry != kLoading;
}

// A slot's state, over its count of references.
constexpr u32 kLocked = 1u << 31, kDirty = 1u << 30, kFlushing = 1u << 29;

constexpr u32 kNoSlot = ~0u;

struct ArrayState;

struct alignas(32) Slot {
  u128 stamp;  // low: the entry's address, or zero; high: the version
  u32 state;
  u32 used;                 // since the clock's hand last passed
  const ArrayState* owner;  // whose page this is

  __device__ void touch() {
    if (!load_relaxed(&used)) store_relaxed(&used, 1);
  }

  // The version under which this slot holds the page of `entry`, or zero.
  __device__ u64 peek(const u32* entry) const {
    u128 seen = load_acquire(&stamp);
    return seen.low == reinterpret_cast<u64>(entry) ? seen.high : 0;
  }

  __device__ u64 version() const { return load_relaxed(&stamp).high; }
  __device__ u32* entry() const { return reinterpret_cast<u32*>(load_relaxed(&stamp).low); }

  [[nodiscard]] __device__ bool try_reference(const u32* wanted, u32 count) {
    bool locked = fetch_add_acquire(&state, count) & kLocked;
    if (!locked && entry() == wanted) return true;
    add_relaxed(&state, -count);
    return false;
  }

  __device__ void unreference() { add_release(&state, -1u); }

  __device__ bool is_dirty() const { return load_relaxed(&state) & kDirty; }

  // Under a reference or the lock.
  __device__ void mark_dirty() {
    if (!is_dirty()) or_relaxed(&state, kDirty);
  }

  // Whether the host has all that was written here before this call.
  __device__ bool is_written() const { return !(load_acquire(&state) & (kDirty | kFlushing)); }

  // Under a reference. False if another flush is under way.
  [[nodiscard]] __device__ bool begin_flush() {
    if (fetch_or_acquire(&state, kFlushing) & kFlushing) return false;
    // Any other reference may be a writer's, and then the page stays dirty.
    replace_acquire(&state, kDirty | kFlushing | 1, kFlushing | 1);
    return true;
  }

  __device__ void end_flush(bool written) {
    if (!written) or_relaxed(&state, kDirty);
    add_release(&state, -kFlushing);
  }

  // `idle` is zero or kDirty.
  [[nodiscard]] __device__ bool try_lock(u32 idle) {
    return replace_acquire(&state, idle, idle | kLocked);
  }

  // Under the lock, once the host has the page. True if there was one to drop.
  __device__ bool drop_page() {
    u128 old = load_relaxed(&stamp);
    store_relaxed(&stamp, {0, old.high + 1});
    store_relaxed(&used, 0);
    // Release, so that whoever loads the page anew has seen it leave this slot and reach the host.
    if (old.low) store_release(reinterpret_cast<u32*>(old.low), 0);
    return old.low;
  }

  // Turns the lock into `count` references, so that the page reaches those who asked for it.
  __device__ void publish(u32* entry, u32 index, const ArrayState* array, u32 count) {
    owner = array;
    u64 current = version();
    fence();
    store_relaxed(&stamp, {reinterpret_cast<u64>(entry), current});
    // Still under the lock: with no references, the page may be dropped as soon as that is gone.
    store_relaxed(entry, kResident | index);
    // Release, so that whoever takes a reference sees the stamp.
    add_release(&state, count - kLocked);
  }

  __device__ void unlock() { add_release(&state, -kLocked); }
};

struct Clock {
  alignas(128) u64 hand;
  alignas(128) u64 loads;  // low half: requests for pages under way; high half: those finished
  alignas(128) u32 pins;
  alignas(128) u64 epoch;  // no other cache has had it, and it changes when pages are forgotten

  __device__ void begin_transfer() { add_relaxed(&loads, 1ull); }
  __device__ void end_transfer() { add_relaxed(&loads, (1ull << 32) - 1); }
};

// Locks a slot, or gives kNoSlot after a bounded search. First comes CLOCK. If the hand is in a
// stretch of pages in use, random slots follow: idle ones, and then any.
__device__ inline u32 claim_slot(Slot* slots, u32 count, Clock* clock, bool takes_dirty, u32 salt) {
  u32 probes = min(count, 16u) * 2;
  for (u32 probe = 0; probe < 3 * probes; ++probe) {
    bool sweeping = probe < probes;
    u32 index = sweeping ? take_ticket(&clock->hand) % count
                         : noise_below(thread_noise(salt * 128 + probe), count);
    Slot* slot = &slots[index];
    u32 state = load_relaxed(&slot->state), used = load_relaxed(&slot->used);
    if (state & ~(takes_dirty ? kDirty : 0)) continue;
    if (probe < 2 * probes && used) {
      if (sweeping) store_relaxed(&slot->used, 0);
    } else if (slot->try_lock(state)) {
      return index;
    }
  }
  return kNoSlot;
}

}  // namespace detail
}  // namespace ws
