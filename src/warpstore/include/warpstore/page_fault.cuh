// Page faults: taking a reference to a page, and loading the page if it is absent.
//
// Invariants
// - A group of lanes works in rounds. A round tries once each for a channel, entries and slots, in
//   that order. It leaves what it cannot get for a later round, and holds nothing in between. So
//   whoever holds anything waits only for the host, and a cache of any size makes progress.
// - A round on pinned pages first tries with no channel. It needs one only for a dirty victim.
// - A round that finds a page resident loads nothing, so no lane holds one page while its group
//   waits for another.
// - Lanes that want the same page act through one of them, which takes a reference for each.
//   LaneGroup::sync passes its acquire on to the others.
//
// The acquire of an entry that starts a load pairs with the release in drop_page().
#pragma once

#include "prefetch.cuh"

namespace ws {
namespace detail {

// Flags a slot that was not read and is still locked, because its one lane will overwrite all of
// it.
constexpr u32 kUnfilled = 1u << 30;

// Reads the page of each lane that has an empty slot. Returns false for a lane whose read failed.
__device__ __forceinline__ bool fill_slots(const ArrayState& array, const Channel& channel,
                                           bool good, u64 page, u32 slot) {
  const Pages& pages = array.pages;
  LaneGroup group = channel.group();
  u32 bytes = good ? pages.bytes_of(page) : 0;
  const char* source = good ? array.pinned_page(page) : nullptr;
  if (group.any(source)) copy_pages_from_host(group, pages.slot_data(slot), source, bytes);
  good &= !source;
  u32 step = min(pages.page_bytes(), array.service.staging_bytes);
  u32 place = group.those(good).rank() * step;
  for (u32 done = 0; group.any(good && done < bytes); done += step) {
    bool asks = good && done < bytes;
    u32 part = min(step, bytes - done);
    Extent extent = array.extent((page << pages.page_shift) + done, part, place);
    bool arrived = channel.exchange(array.faults, Request::kRead, asks, extent);
    good = asks ? arrived : good;
    copy_each<IntoSlot>(group, arrived, pages.slot_data(slot) + done, channel.staged(place), part);
  }
  if (good) pages.count_misses(1, bytes);
  if (source) array.count_zero_copy(1, bytes);
  return good || source;
}

// Tries once to load the page of each lane that has its `source`. It returns kFailed for a lane
// whose victim is dirty.
__device__ __noinline__ inline u32 try_load_pinned(const ArrayState& array, LaneGroup group,
                                                   u64 page, const char* source, u32 references,
                                                   u32 salt) {
  const Pages& pages = array.pages;
  u32* entry = pages.table + page;
  u32 seen = group.first_of(source, array.pages_per_request()) ? load_relaxed(entry) : kLoading;
  bool claimed = seen < kLoading && replace_acquire(entry, seen, kLoading);
  if (!group.any(claimed)) return kTryAgain;
  u32 slot = evict_clean(array, group, claimed, false, salt);
  bool reads = slot < kFailed;
  if (claimed && !reads) store_relaxed(entry, seen);
  if (!group.any(reads)) return slot;
  u32 bytes = reads ? pages.bytes_of(page) : 0;
  copy_pages_from_host(group, pages.slot_data(slot), reads ? source : nullptr, bytes);
  if (reads) {
    pages.slots[slot].publish(entry, slot, &array, references);
    array.count_zero_copy(1, bytes);
  }
  if (group.leads()) array.clock->count_transfer();
  return slot;
}

// Tries once to load the absent pages to which lanes want `references`. `seen` is the page's entry.
__device__ __noinline__ inline u32 try_load(const ArrayState& array, LaneGroup group, u64 page,
                                            u32 seen, u32 references, bool overwrites,
                                            u32 attempt) {
  const Pages& pages = array.pages;
  if (group.any(array.faults.giving_up())) return references ? kFailed : kTryAgain;
  u32 salt = scramble(u32(page)) + attempt;
  const char* source =
      references && seen < kLoading && !overwrites ? array.pinned_page(page) : nullptr;
  if (group.any(source)) {
    u32 slot = try_load_pinned(array, group, page, source, references, salt);
    if (group.any(slot < kFailed)) return slot < kFailed ? slot : kTryAgain;
    if (!group.any(slot == kFailed || (references && !source))) return kTryAgain;
  }
  LaneGroup staged = group.those(references && seen >= kStaged);
  Channel channel = open_channel(
      array, group,
      staged.mask ? group.from(staged.leader(), seen) - kStaged : array.pick_channel(salt));
  if (!channel.is_open()) return kTryAgain;

  u32* entry = pages.table + page;
  bool claimed = false;
  if (group.first_of(references && (seen < kLoading || seen == kStaged + channel.index()),
                     array.pages_per_request())) {
    seen = load_relaxed(entry);
    claimed = (seen < kLoading || seen == kStaged + channel.index()) &&
              replace_acquire(entry, seen, kLoading);
  }
  u32 slot = group.any(claimed) ? evict(array, channel, claimed, true, salt) : kNoSlot;
  if (slot == kFailed) slot = handle_failed_eviction(array, channel.index(), salt);
  bool reads = slot < kFailed && !overwrites, filled = false;
  if (group.any(reads)) {
    if (group.leads()) array.clock->begin_transfer();
    filled = fill_slots(array, channel, reads, page, slot);
    if (group.leads()) array.clock->end_transfer();
  }
  channel.close();

  if (filled) {
    pages.slots[slot].publish(entry, slot, &array, references);
    return slot;
  }
  if (slot < kFailed && overwrites) return slot | kUnfilled;
  if (reads) pages.slots[slot].unlock();
  if (claimed) store_relaxed(entry, seen < kLoading ? seen : 0);
  return slot == kNoSlot ? kTryAgain : kFailed;
}

// Runs one round. A lane that `wants` its page gets a referenced slot, kFailed or kTryAgain. If it
// `overwrites` the whole page, it may get an unfilled slot.
__device__ __forceinline__ u32 try_reference(const Pages& pages, LaneGroup group, bool wants,
                                             u64 page, bool overwrites, u32 attempt) {
  LaneGroup peers = group.agreeing(wants ? page : ~0ull);
  u32 result = kTryAgain, seen = kLoading;
  if (wants && peers.leads()) {
    const u32* entry = pages.table + page;
    seen = load_relaxed(entry);
    if (seen & kResident && pages.slots[seen - kResident].try_reference(entry, peers.size())) {
      result = seen - kResident;
      pages.slots[result].touch();
    }
  }
  if (LaneGroup hits = group.those(result != kTryAgain); hits.mask) {
    if (group.leads()) add_relaxed(&pages.counters().hits, u64(hits.size()));
  } else if (group.any(is_absent(seen))) {
    result = try_load(*pages.state, group, page, seen, is_absent(seen) ? peers.size() : 0,
                      overwrites && peers.size() == 1, attempt);
  }
  group.sync();
  return group.from(peers.leader(), result);
}

// Calls `visit(served, slot)` on the whole group until each lane that `wants` a page has been
// served once. The slot is held during the call. It is kFailed if the page failed to load. A lane
// that `overwrites` must write every byte of its page and mark it dirty, and it is not read first.
template <class Visit>
__device__ __forceinline__ void visit_pages(const Pages& pages, LaneGroup group, bool wants,
                                            u64 page, bool overwrites, Visit visit) {
  PageWait wait;
  for (u32 attempt = 0; group.any(wants); ++attempt) {
    u32 slot = try_reference(pages, group, wants, page, overwrites, attempt);
    if (!group.any(slot != kTryAgain)) {
      if (wait.pause(*pages.state, group)) continue;
      slot = wants ? kFailed : kTryAgain;
    }
    bool unfilled = overwrites && slot < kFailed && slot & kUnfilled;
    if (unfilled) slot -= kUnfilled;
    visit(slot != kTryAgain, slot);
    group.sync();
    if (unfilled) {
      pages.slots[slot].publish(pages.table + page, slot, pages.state, 0);
    } else if (slot < kFailed) {
      pages.slots[slot].unreference();
    }
    wants &= slot == kTryAgain;
  }
}

// Looks a page up without taking a reference. Lanes that want one page load the same addresses,
// which the hardware coalesces. The line at `wanted` in the page is fetched while the tag is read.
__device__ __forceinline__ Hint look_up(const Pages& pages, u64 page, u32 wanted) {
  const u32* entry = pages.table + page;
  u32 seen = load_relaxed(entry);
  if (!(seen & kResident)) return {};
  Slot* slot = &pages.slots[seen - kResident];
  prefetch_to_l2(pages.slot_data(seen - kResident) + wanted);
  u32 used = load_relaxed(&slot->used);  // first, since later loads wait for the acquire
  u64 version = slot->begin_read(entry);
  if (!version) return {};
  LaneGroup group = LaneGroup::briefly_sharing(pages.state);
  bool first_for_page = group.agreeing(seen).leads();
  if (first_for_page && !used) store_relaxed(&slot->used, 1);
  u64 hits = group.those(first_for_page).size();
  if (group.leads()) add_relaxed(&pages.counters().hits, hits);
  return {page, version, seen - kResident};
}

// Returns a referenced slot, or kFailed. A lane returns as soon as it has its page, and so can
// release it while the rest of its warp still waits.
__device__ __noinline__ inline u32 pin_page(const ArrayState& array, u64 page) {
  PageWait wait;
  for (u32 attempt = 0;; ++attempt) {
    LaneGroup group = LaneGroup::sharing(&array);
    u32 slot = try_reference(array.pages, group, true, page, false, attempt);
    bool progress = group.any(slot != kTryAgain);
    if (slot != kTryAgain) return slot;
    if (!progress && !wait.pause(array)) return kFailed;
  }
}

}  // namespace detail
}  // namespace ws
