// The row cache: hot rows of one size, packed into slots of the page cache. The host side is
// row_cache.py.
//
// It is set-associative, and the sets are laid out in pages that belong to no file. Those have a
// page table of their own, and take slots and lose them to CLOCK as any page does. Each way has a
// tag, outside the slot: the row, a version, a loading flag and a count of uses. A miss replaces
// the set's least frequently used row, so rows that are seen once mostly replace each other.
//
// Invariants
// - It is used only while the array has no writer, so its rows are never dirty or stale.
// - The thread that loads a page of sets clears their tags before it publishes the slot.
// - A way's bytes change only while its tag is loading, for the thread that set the flag and made
//   the version grow. That thread has a reference to the slot, and alone changes the tag again.
// - A reader has no reference. It makes a seqlock read on both the slot's tag and the way's.
// - A lane that is loading a way waits for nothing but a channel, the host, and lanes of its own
//   block that keep this rule too.
//
// Pairs, besides those of slots.cuh
// - The acquires of a tag in find_row() and claim_way() pair with the release in finish_loading():
//   the bytes. Counts change by compare-and-swap, which keeps that pairing.
// - The reader's fence before is_unchanged() pairs with the one that ends claim_way(): a lane that
//   saw a new byte sees the new tag.
#pragma once

#include "rows.cuh"

constexpr u32 kMostWays = 8;
constexpr u64 kMostUses = 7, kWayLoading = 8, kWayVersion = 16;
constexpr u32 kRowShift = 24;  // a tag's higher bits are the row plus one, or zero
constexpr u32 kMissesPerAging = 16;
// A miss takes a slot from another page only this rarely, so that cold rows seldom do.
constexpr u32 kMissesPerEviction = 4;

// The layout is shared with row_cache.py.
struct RowCache {
  u32* table;  // null if the gather keeps no rows
  u64* tags;   // kMostWays for each set
  u32 sets;
  u32 sets_per_page, ways, way_bytes;

  __device__ u32 set_of(u64 row) const {
    return noise_below(row * 0x9e3779b97f4a7c15ull >> 32, sets);
  }
  __device__ u32* entry_of(u32 set) const { return table + set / sets_per_page; }
  __device__ u64* tags_of(u32 set) const { return tags + u64(set) * kMostWays; }
  __device__ char* data_of(const Pages& pages, u32 slot, u32 set, u32 way) const {
    return pages.slot_data(slot) + (set % sets_per_page * ways + way) * way_bytes;
  }
};

// One row's place.
struct Way {
  char* data = nullptr;  // null if it has none
  u64* tag = nullptr;
  u64 seen = 0;  // in the tag
  Slot* slot = nullptr;
  u64 slot_version = 0;

  __device__ bool is_unchanged() const {
    return slot->version() == slot_version && (load_relaxed(tag) ^ seen) <= kMostUses;
  }

  __device__ void count_use() const {
    slot->touch();
    if ((seen & kMostUses) < kMostUses) atomicCAS(tag, seen, seen + 1);
  }

  __device__ void finish_loading(bool arrived) const {
    store_release(tag, arrived ? seen - kWayLoading + 1 : seen % (1u << kRowShift) - kWayLoading);
    slot->unreference();
  }
};

// Begins a seqlock read of the row, if it is cached.
__device__ __forceinline__ Way find_row(const Pages& pages, const RowCache& cache, u64 row) {
  u32 set = cache.set_of(row), seen = load_relaxed(cache.entry_of(set)), slot = seen - kResident;
  u64 version = seen & kResident ? pages.slots[slot].begin_read(cache.entry_of(set)) : 0;
  if (!version) return {};
  u64* tags = cache.tags_of(set);
  u32 way = kMostWays;
#pragma unroll
  for (u32 k = 0; k < kMostWays; k += 2) {
    u128 pair = load_relaxed(reinterpret_cast<const u128*>(tags + k));
    if (pair.low >> kRowShift == row + 1) way = k;
    if (pair.high >> kRowShift == row + 1) way = k + 1;
  }
  u64 tag = way < kMostWays ? load_acquire(tags + way) : 0;
  if (tag >> kRowShift != row + 1 || tag & kWayLoading) return {};
  return {cache.data_of(pages, slot, set, way), tags + way, tag, &pages.slots[slot], version};
}

// Returns whether another lane seems to be loading the row or its set. It makes no ordered access,
// so that waiting is cheap, also under the race checker.
__device__ __forceinline__ bool is_loading(const RowCache& cache, u64 row) {
  u32 set = cache.set_of(row), seen = load_relaxed(cache.entry_of(set));
  bool is_found = seen == kLoading;
  for (u32 way = 0; seen & kResident && way < cache.ways; ++way) {
    u64 tag = load_relaxed(cache.tags_of(set) + way);
    is_found |= tag >> kRowShift == row + 1 && tag & kWayLoading;
  }
  return is_found;
}

// Returns a referenced slot with the set, kTryAgain, or kFailed if the set is to go without.
__device__ __forceinline__ u32 reference_set(const Pages& pages, const RowCache& cache, bool wants,
                                             u32 set, u32 salt) {
  Slot* slots = pages.slots;
  u32* entry = cache.entry_of(set);
  u32 seen = wants ? load_relaxed(entry) : kLoading, result = kTryAgain;
  if (seen & kResident && slots[seen - kResident].try_reference(entry, 1))
    result = seen - kResident;
  bool loads = !seen && replace_acquire(entry, 0, kLoading);
  if (!kWarp.any(loads)) return result;

  bool only_empty = thread_noise(salt) % kMissesPerEviction;
  u32 slot = evict_clean(*pages.state, kWarp, loads, only_empty, salt);
  if (!loads) return result;
  if (slot >= kFailed) return store_release(entry, 0), kFailed;
  u64* tags = cache.tags_of(set - set % cache.sets_per_page);
  for (u32 k = 0; k < cache.sets_per_page * kMostWays; ++k) store_relaxed(tags + k, 0ull);
  slots[slot].publish(entry, slot, pages.state, 1);
  return slot;
}

// Tries once to get a way for the row of each lane that `wants` one, which must then load it and
// call finish_loading(). It clears `wants` if the lane should look for its row again, since another
// is loading it or has changed its set. Otherwise a lane with no way reads its row uncached.
__device__ __forceinline__ Way claim_way(const Pages& pages, const RowCache& cache, bool& wants,
                                         u64 row, u32 salt) {
  u32 set = cache.set_of(row), slot = reference_set(pages, cache, wants, set, salt);
  wants = slot != kTryAgain;
  Way way;
  if (slot < kFailed) {
    u64* tags = cache.tags_of(set);
    u64 seen[kMostWays], least = kWayLoading;
    u32 victim = kMostWays;
    bool is_any_loading = false;
#pragma unroll
    for (u32 k = 0; k < kMostWays; ++k) seen[k] = load_relaxed(tags + k);
#pragma unroll
    for (u32 k = 0; k < kMostWays; ++k) {
      wants &= seen[k] >> kRowShift != row + 1;
      is_any_loading |= bool(seen[k] & kWayLoading);
      if (k < cache.ways && seen[k] % kWayVersion < least % kWayVersion)
        least = seen[k], victim = k;
    }
    // Or a burst of misses on one set would replace its hot rows too.
    if (is_any_loading && (least & kMostUses) > 1) victim = kMostWays;
    u64 version = (least + kWayVersion) % (1u << kRowShift) / kWayVersion * kWayVersion;
    u64 tag = (row + 1) << kRowShift | version | kWayLoading;
    if (wants && victim < kMostWays) wants = compare_swap(tags + victim, least, tag) == least;
    if (wants && victim < kMostWays) {
      way = {cache.data_of(pages, slot, set, victim), tags + victim, tag, &pages.slots[slot]};
      if (thread_noise(~salt) % kMissesPerAging == 0) {
#pragma unroll
        for (u32 k = 0; k < kMostWays; ++k) {
          if ((seen[k] & kMostUses) > 1) atomicCAS(tags + k, seen[k], seen[k] - 1);
        }
      }
    } else {
      pages.slots[slot].unreference();
    }
  }
  kWarp.sync();
  fence();
  return way;
}
