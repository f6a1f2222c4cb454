// The cache's slots and the tables that find them. The host side is arrays/pool.py.
//
// Each page of an array has one 32-bit entry: absent, loading, or resident in a slot. A slot's
// stamp holds the address of its page's entry and a version, and is read and written whole.
//
// Invariants
// - Only the thread that turned an entry to `loading` turns it to anything else, so concurrent
//   misses make one read. Only the thread that has locked a slot takes its entry from `resident`.
// - A slot is locked only when it has no references. Its stamp and bytes change only under the
// lock.
// - The version grows before any byte changes, and the stamp names a page only once all its bytes
//   are there. So a reader needs either a reference, or the same stamp before and after its read.
// - An entry is a hint. What a slot holds is decided by its stamp.
//
// Pairs
// - The acquire of `references` in try_reference() pairs with the fence in publish(): the bytes.
// - The acquire of `references` in try_lock() pairs with the release in unreference(): the
//   readers are done before the bytes are overwritten.
// - The acquire of the stamp in peek() pairs with the fence in publish(): the bytes.
// - The acquire of the data in Cursor pairs with the fence that loaders make before they copy: a
//   reader that saw a new byte sees the new version. PTX promises this only for accesses of one
//   size. For a narrower load within a 16-byte store it rests on the GPU's single, coherent L2.
// - The acquire of an entry that starts a load pairs with nothing: the entry guards no data.
#pragma once

#include "lanes.cuh"

namespace ws {
namespace detail {

constexpr u32 kResident = 1u << 31;  // over the slot's index
constexpr u32 kLoading = 1u << 30;   // an entry below this is absent, and its bits are the gather's
constexpr u32 kLocked = 1u << 31;    // over a slot's count of references
constexpr u32 kNoSlot = ~0u;
constexpr u32 kCounterStripes = 128;

struct Counters {
  u64 hits, misses, evictions, bytes_read;
};

// A stripe for each multiprocessor, so that counting does not serialise hits.
__device__ __forceinline__ Counters* own_stripe(Counters* stripes) {
  u32 multiprocessor;
  asm("mov.u32 %0, %%smid;" : "=r"(multiprocessor));
  return stripes + multiprocessor % kCounterStripes;
}

struct alignas(32) Slot {
  u128 stamp;  // low: the entry's address, or zero; high: the version
  u32 references;
  u32 used;            // since the clock's hand last passed
  Counters* counters;  // of the array whose page this is

  __device__ void touch() {
    if (!load_relaxed(&used)) store_relaxed(&used, 1);
  }

  // The version under which this slot holds the page of `entry`, or zero.
  __device__ u64 peek(const u32* entry) const {
    u128 seen = load_acquire(&stamp);
    return seen.low == reinterpret_cast<u64>(entry) ? seen.high : 0;
  }

  __device__ u64 version() const { return load_relaxed(&stamp).high; }

  [[nodiscard]] __device__ bool try_reference(const u32* entry, u32 count) {
    bool locked = fetch_add_acquire(&references, count) & kLocked;
    if (!locked && load_relaxed(&stamp).low == reinterpret_cast<u64>(entry)) return true;
    add_relaxed(&references, -count);
    return false;
  }

  __device__ void unreference() { add_release(&references, -1u); }

  [[nodiscard]] __device__ bool try_lock() { return replace_acquire(&references, 0, kLocked); }

  // Under the lock. True if there was a page to drop.
  __device__ bool drop_page() {
    u128 old = load_relaxed(&stamp);
    store_relaxed(&stamp, {0, old.high + 1});
    store_relaxed(&used, 0);
    if (old.low) store_relaxed(reinterpret_cast<u32*>(old.low), 0);
    return old.low;
  }

  // Turns the lock into `count` references, so that the page reaches those who asked for it.
  __device__ void publish(u32* entry, u32 index, Counters* owner, u32 count) {
    counters = owner;
    u64 current = version();
    fence();
    store_relaxed(&stamp, {reinterpret_cast<u64>(entry), current});
    // Release, so that whoever takes a reference sees the stamp.
    add_release(&references, count - kLocked);
    store_relaxed(entry, kResident | index);
  }

  __device__ void unlock_empty() { add_release(&references, -kLocked); }
};

struct Clock {
  alignas(128) u64 hand;
  alignas(128) u64 loads;  // low half: requests for pages under way; high half: those finished
};

// Locks and empties a slot, or gives kNoSlot after a bounded search. First comes CLOCK. If the
// hand is in a stretch of pages in use, random slots follow: idle ones, and then any.
__device__ inline u32 claim_slot(Slot* slots, u32 count, Clock* clock, u32 salt) {
  u32 probes = min(count, 16u) * 2;
  for (u32 probe = 0; probe < 3 * probes; ++probe) {
    bool sweeping = probe < probes;
    u32 index = sweeping ? atomicAdd(&clock->hand, 1) % count
                         : noise_below(thread_noise(salt * 128 + probe), count);
    Slot* slot = &slots[index];
    if (load_relaxed(&slot->references)) continue;
    if (probe < 2 * probes && load_relaxed(&slot->used)) {
      if (sweeping) store_relaxed(&slot->used, 0);
    } else if (slot->try_lock()) {
      if (slot->drop_page()) add_relaxed(&own_stripe(slot->counters)->evictions, 1ull);
      return index;
    }
  }
  return kNoSlot;
}

}  // namespace detail
}  // namespace ws
