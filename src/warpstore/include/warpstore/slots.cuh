// The cache's slots, and the page tables that map pages to them. The host side is arrays/slots.py.
//
// Each page of an array has a 32-bit page table entry: absent, loading, or resident in a slot. A
// slot's tag holds the address of its page's entry and a version, and is read and written
// atomically. The tag is a seqlock: a reader with no reference checks it before and after its read.
//
// Invariants
// - Only the thread that set an entry to `loading` changes it again, so concurrent page faults make
//   one read. Only the thread that has locked a slot changes its entry from `resident`.
// - A slot is locked only when it has no references. Its tag changes only under the lock, and its
//   bytes under the lock or a reference.
// - The version grows before another page's bytes come in, and the tag names a page only once they
//   are all there. So a reader needs either a reference or a seqlock read.
// - An entry is a hint. Only a slot's tag says what it holds.
// - A writer marks the slot dirty under its reference. Only a thread that knows that no writer has
//   a reference clears the mark, and it sets it again if the write-back fails.
// - A dirty page stays resident until the host has written it, so the file is current for every
//   page that is not resident.
// - A page has one write-back at a time: under the lock, or under `flushing` and a reference.
//
// Pairs, all but the last two on `state`
// - The acquire in try_reference() pairs with the release in publish(): the bytes.
// - The acquires in try_lock() and begin_flush() pair with the release in unreference(): readers
//   are done before the bytes are overwritten, and writes are visible to the write-back.
// - The acquires in is_written() and begin_flush() pair with the releases in end_flush() and
//   publish(): the host has written the page.
// - The acquire of the tag in begin_read() pairs with the fence in publish(): the bytes.
// - The acquire of the data in Cursor, and the gather's fence, pair with the fence that follows
//   drop_page(): a reader that saw a new byte sees the new version. PTX promises this only for
//   accesses of one size by the loader. For the rest it rests on the GPU's single, coherent L2.
#pragma once

#include "lanes.cuh"

namespace ws {
namespace detail {

// A page table entry. Below kLoading the page is absent, and bypass.cuh uses the bits as a counter.
constexpr u32 kResident = 1u << 31;  // plus the slot's index
constexpr u32 kLoading = 1u << 30;
constexpr u32 kStaged = kLoading + 1;  // plus a channel: absent, but see prefetch.cuh

__device__ __forceinline__ bool is_absent(u32 entry) {
  return entry < kResident && entry != kLoading;
}

// The flags in a slot's state. The lower bits count its references.
constexpr u32 kLocked = 1u << 31, kDirty = 1u << 30, kFlushing = 1u << 29;

constexpr u32 kNoSlot = ~0u;

struct ArrayState;

struct alignas(32) Slot {
  u128 tag;  // low: the entry's address, or zero; high: the version
  u32 state;
  u32 used;                 // the CLOCK reference bit
  const ArrayState* owner;  // the array of the last page that it held

  __device__ void touch() {
    if (!load_relaxed(&used)) store_relaxed(&used, 1);
  }

  // Begins a seqlock read. Returns the version if this slot holds the page of `entry`, or else
  // zero.
  __device__ u64 begin_read(const u32* entry) const {
    u128 seen = load_acquire(&tag);
    return seen.low == reinterpret_cast<u64>(entry) ? seen.high : 0;
  }

  __device__ u64 version() const { return load_relaxed(&tag).high; }
  __device__ u32* entry() const { return reinterpret_cast<u32*>(load_relaxed(&tag).low); }

  [[nodiscard]] __device__ bool try_reference(const u32* wanted, u32 count) {
    bool locked = fetch_add_acquire(&state, count) & kLocked;
    if (!locked && entry() == wanted) return true;
    add_relaxed(&state, -count);
    return false;
  }

  __device__ void unreference() { add_release(&state, -1u); }

  __device__ bool is_dirty() const { return load_relaxed(&state) & kDirty; }

  // The caller holds a reference or the lock.
  __device__ void mark_dirty() {
    if (!is_dirty()) or_relaxed(&state, kDirty);
  }

  // Returns whether all writes to the page before this call have been written back.
  __device__ bool is_written() const { return !(load_acquire(&state) & (kDirty | kFlushing)); }

  // The caller holds a reference. Returns false if another flush is under way.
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

  // Empties a locked slot, and returns whether it had a page. That page has been written back.
  __device__ bool drop_page() {
    u128 old = load_relaxed(&tag);
    store_relaxed(&tag, {0, old.high + 1});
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
    store_relaxed(&tag, {reinterpret_cast<u64>(entry), current});
    // Still under the lock: with no references, the page may be dropped as soon as that is gone.
    store_relaxed(entry, kResident | index);
    // Release, so that whoever takes a reference sees the tag.
    add_release(&state, count - kLocked);
  }

  __device__ void unlock() { add_release(&state, -kLocked); }
};

struct Clock {
  alignas(128) u64 hand;
  alignas(128) u64 loads;  // low half: requests for pages under way; high half: those finished
  alignas(128) u32 pins;
  alignas(128) u64 epoch;  // unique among caches, and changed when pages are invalidated

  __device__ void begin_transfer() { add_relaxed(&loads, 1ull); }
  __device__ void end_transfer() { add_relaxed(&loads, (1ull << 32) - 1); }
  __device__ void count_transfer() { add_relaxed(&loads, 1ull << 32); }  // one that needs no host
};

// Locks a victim for eviction, or returns kNoSlot after a bounded search. It tries CLOCK first. If
// the hand is among pages in use, it tries random slots: those not recently used, and then any.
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
