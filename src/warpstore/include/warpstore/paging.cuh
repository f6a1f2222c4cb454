// Getting a reference to a page, and loading the page if need be. The layouts are shared with
// arrays/paged_file.py.
//
// Invariants
// - A team works in rounds. A round takes a channel, entries and slots, in that order, and tries
//   each once: what it cannot get, it leaves for a later round, and it keeps nothing in between.
//   So the only thing awaited while anything is held is the host, and any cache makes progress.
// - A round that finds a page resident loads nothing, so no lane holds one page while its team
//   waits for another.
// - Lanes that want the same page act through one of them, which takes a reference for each.
//   Team::sync passes its acquire on to the others.
#pragma once

#include "channel.cuh"
#include "copying.cuh"
#include "slots.cuh"

namespace ws {
namespace detail {

struct ArrayState;

// All that a hit needs. It travels in the kernel's parameters.
struct Pages {
  const ArrayState* state;
  u32* table;
  Slot* slots;
  char* data;
  Counters* counters;
  u64 bytes;
  u32 page_shift;

  __device__ u32 page_bytes() const { return 1u << page_shift; }
  __device__ u32 within_page(u64 offset) const { return u32(offset) & (page_bytes() - 1); }
  __device__ char* slot_data(u32 slot) const { return data + (u64(slot) << page_shift); }
  __device__ u32 bytes_of(u64 page) const {
    return min(u64(page_bytes()), bytes - (page << page_shift));
  }
};

// The rest, in GPU memory.
struct ArrayState {
  Pages pages;
  Faults faults;
  Service service;
  Clock* clock;
  u64 pin_patience_ns;
  u32 slot_count;
  u32 file;
  u64 ndim;
  u64 shape[64];
};

// What a round gives a lane, if not a slot.
constexpr u32 kFailed = kNoSlot - 1;
constexpr u32 kTryAgain = kNoSlot;

// Fills the slots that lanes have claimed. False for a lane whose page could not be read.
__device__ __forceinline__ bool fill_slots(const ArrayState& array, Team team,
                                           const Channel& channel, u64 page, u32 slot) {
  const Pages& pages = array.pages;
  bool good = slot != kNoSlot;
  u32 bytes = good ? pages.bytes_of(page) : 0;
  u32 step = min(pages.page_bytes(), array.service.staging_bytes);
  u32 place = team.those(good).rank() * step;
  fence();
  for (u32 done = 0; team.any(good && done < bytes); done += step) {
    bool asks = good && done < bytes;
    u32 part = min(step, bytes - done);
    Extent extent{(page << pages.page_shift) + done, part, u16(array.file),
                  u16(place / kStagingUnit)};
    bool arrived = channel.exchange(array.faults, asks, extent);
    good = asks ? arrived : good;
    for (u32 lanes = team.those(arrived).mask; lanes; lanes &= lanes - 1) {
      u32 lane = __ffs(lanes) - 1;
      char* target = pages.slot_data(team.from(lane, slot)) + done;
      const char* source = channel.staged(team.from(lane, place));
      copy_words<u128, RelaxedStore>(team, target, source, (team.from(lane, part) + 15) / 16);
    }
  }
  return good;
}

// One attempt to load the absent pages for which lanes want `references`.
__device__ __noinline__ inline u32 try_load(const ArrayState& array, Team team, u64 page,
                                            u32 references, u32 attempt) {
  const Pages& pages = array.pages;
  if (team.any(array.faults.giving_up())) return references ? kFailed : kTryAgain;
  u32 salt = scramble(u32(page)) + attempt;
  // More loaders than slots would only fight over them.
  Channel channel(array.service, team, min(array.service.channels, array.slot_count), salt);
  if (!channel.is_open()) return kTryAgain;

  u32* entry = pages.table + page;
  u32 room = max(array.service.staging_bytes >> pages.page_shift, 1u);
  u32 slot = kNoSlot;
  if (team.those(references).rank() < room && references) {
    u32 seen = load_relaxed(entry);
    if (seen < kLoading && replace_acquire(entry, seen, kLoading)) {
      slot = claim_slot(pages.slots, array.slot_count, array.clock, salt);
      if (slot == kNoSlot) store_relaxed(entry, seen);
    }
  }
  team.sync();
  if (!team.any(slot != kNoSlot)) {
    channel.close();
    return kTryAgain;
  }

  if (team.leads()) add_relaxed(&array.clock->loads, 1ull);
  bool filled = fill_slots(array, team, channel, page, slot);
  channel.close();
  if (team.leads()) add_relaxed(&array.clock->loads, (1ull << 32) - 1);
  if (slot == kNoSlot) return kTryAgain;
  if (!filled) {
    pages.slots[slot].unlock_empty();
    store_relaxed(entry, 0);
    return kFailed;
  }
  pages.slots[slot].publish(entry, slot, pages.counters, references);
  Counters* counters = own_stripe(pages.counters);
  add_relaxed(&counters->misses, 1ull);
  add_relaxed(&counters->bytes_read, u64(pages.bytes_of(page)));
  return slot;
}

// One round. A lane that `wants` its page gets a referenced slot, kFailed or kTryAgain.
__device__ __forceinline__ u32 try_reference(const Pages& pages, Team team, bool wants, u64 page,
                                             u32 attempt) {
  Team peers = team.agreeing(wants ? page : ~0ull);
  u32 result = kTryAgain;
  bool absent = false;
  if (wants && peers.leads()) {
    const u32* entry = pages.table + page;
    u32 seen = load_relaxed(entry);
    absent = seen < kLoading;
    if (seen & kResident && pages.slots[seen - kResident].try_reference(entry, peers.size())) {
      result = seen - kResident;
      pages.slots[result].touch();
    }
  }
  if (Team hits = team.those(result != kTryAgain); hits.mask) {
    if (team.leads()) add_relaxed(&own_stripe(pages.counters)->hits, u64(hits.size()));
  } else if (team.any(absent)) {
    result = try_load(*pages.state, team, page, absent ? peers.size() : 0, attempt);
  }
  team.sync();
  return team.from(peers.leader(), result);
}

// The pause between rounds that got nothing.
class PageWait {
 public:
  __device__ u32 attempt() const { return wait_.naps(); }

  // False, with an error on record, if the lane should stop trying.
  [[nodiscard]] __device__ __noinline__ bool pause(const ArrayState& array) {
    if (!wait_.nap(backoff_ns(wait_.naps()))) return true;
    if (array.faults.giving_up() || array.faults.aborted()) return false;
    u64 loads = load_relaxed(&array.clock->loads);
    u64 hand = load_relaxed(&array.clock->hand);
    if (!wait_.stalled(loads >> 32, u32(loads), array.pin_patience_ns)) {
      hand_ = hand;
      return true;
    }
    // Nothing has loaded for long. The cause is pins only if the hand goes round in vain.
    if (hand - hand_ < 3ull * array.slot_count) return true;
    array.faults.give_up(Cause::kAllPinned);
    return false;
  }

 private:
  Wait wait_;
  u64 hand_ = 0;
};

// Calls `visit(served, slot)` on the whole team until each lane that `wants` a page has been served
// once. The slot is referenced during the call. It is kFailed if the page could not be had.
template <class Visit>
__device__ __forceinline__ void visit_pages(const Pages& pages, Team team, bool wants, u64 page,
                                            Visit visit) {
  PageWait wait;
  for (u32 attempt = 0; team.any(wants); ++attempt) {
    u32 slot = try_reference(pages, team, wants, page, attempt);
    if (!team.any(slot != kTryAgain)) {
      if (!team.any(team.leads() && !wait.pause(*pages.state))) continue;
      slot = wants ? kFailed : kTryAgain;
    }
    visit(slot != kTryAgain, slot);
    team.sync();
    if (slot < kFailed) pages.slots[slot].unreference();
    wants &= slot == kTryAgain;
  }
}

}  // namespace detail
}  // namespace ws
