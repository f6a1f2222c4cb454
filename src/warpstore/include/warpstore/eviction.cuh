// Eviction, and the write-back of dirty pages. The protocol is in slots.cuh.
#pragma once

#include "copy.cuh"
#include "pages.cuh"

namespace ws {
namespace detail {

// Writes back the page in each lane's slot, which may be any array's. At most pages_per_request()
// lanes have a slot, locked or flushing. Returns false for a lane whose page was not written. The
// error goes to the page's own array.
__device__ __noinline__ inline bool write_back(const ArrayState& array, const Channel& channel,
                                               u32 slot) {
  LaneGroup group = channel.group();
  bool good = !channel.is_lost() && slot != kNoSlot;
  const ArrayState& owner = good ? *array.pages.slots[slot].owner : array;
  const Pages& pages = owner.pages;
  u64 page = good ? pages.slots[slot].entry() - pages.table : 0;
  u32 bytes = good ? pages.bytes_of(page) : 0;
  u32 step = min(pages.page_bytes(), array.service.staging_bytes);
  u32 place = array.service.staging_bytes + group.those(good).rank() * step;
  group.sync();
  for (u32 done = 0; group.any(good && done < bytes); done += step) {
    bool asks = good && done < bytes;
    u32 part = min(step, bytes - done);
    copy_each<OutOfSlot>(group, asks, channel.staged(place), pages.slot_data(slot) + done, part);
    Extent extent = owner.extent((page << pages.page_shift) + done, part, place);
    bool written = channel.exchange(owner.faults, Request::kWrite, asks, extent);
    good = asks ? written : good;
  }
  if (good) add_relaxed(&pages.counters().bytes_written, u64(bytes));
  return good;
}

// Empties each lane's locked, clean slot, if it has one, so that any lane may then fill it.
__device__ __forceinline__ void empty_slots(Slot* slots, LaneGroup group, u32 slot) {
  if (slot < kFailed && slots[slot].drop_page()) {
    add_relaxed(&slots[slot].owner->pages.counters().evictions, 1ull);
  }
  group.sync();
  fence();
}

// Returns a locked, empty slot, which any lane may then fill, to each of up to pages_per_request()
// lanes that `want` one. Otherwise it returns kNoSlot, or kFailed if the victim was dirty and could
// not be written back, and so is still there.
__device__ __noinline__ inline u32 evict(const ArrayState& array, const Channel& channel,
                                         bool wants, bool may_wait, u32 salt) {
  Slot* slots = array.pages.slots;
  u32 slot = wants ? claim_slot(slots, array.slot_count, array.clock, may_wait, salt) : kNoSlot;
  bool dirty = slot != kNoSlot && slots[slot].is_dirty();
  if (LaneGroup group = channel.group(); group.any(dirty)) {
    if (group.leads()) array.clock->begin_transfer();
    bool written = write_back(array, channel, dirty ? slot : kNoSlot);
    if (group.leads()) array.clock->end_transfer();
    if (written) add_release(&slots[slot].state, -kDirty);
    if (dirty && !written) slots[slot].unlock(), slot = kFailed;
  }
  empty_slots(slots, channel.group(), slot);
  return slot;
}

// Does what evict() does with no channel. It returns kFailed if the victim is dirty, or for a lane
// that takes `only_empty` slots, if it has a page.
__device__ __noinline__ inline u32 evict_clean(const ArrayState& array, LaneGroup group, bool wants,
                                               bool only_empty, u32 salt) {
  Slot* slots = array.pages.slots;
  u32 slot = wants ? claim_slot(slots, array.slot_count, array.clock, true, salt) : kNoSlot;
  if (slot != kNoSlot && (slots[slot].is_dirty() || (only_empty && slots[slot].entry()))) {
    slots[slot].unlock(), slot = kFailed;
  }
  empty_slots(slots, group, slot);
  return slot;
}

// Decides the outcome of a page fault for which evict() has just failed. Another array's bad file
// must not fail this one, so it returns kTryAgain while a sample of the slots has other victims.
// Otherwise it returns kFailed, with an error recorded for this array too.
__device__ __noinline__ inline u32 handle_failed_eviction(const ArrayState& array, u32 channel,
                                                          u32 salt) {
  constexpr u32 kSamples = 64;
  if (array.faults.giving_up() || array.faults.is_set()) return kFailed;
  u32 samples = min(array.slot_count, kSamples), victims = 0;
  u32 first = noise_below(thread_noise(salt), array.slot_count);
#pragma unroll 1
  for (u32 k = 0; k < samples; ++k) {
    const Slot& slot =
        array.pages.slots[(first + k * (array.slot_count / samples)) % array.slot_count];
    // The acquire of a tag that names a page makes its owner valid.
    victims += !slot.is_dirty() || !load_acquire(&slot.tag).low ||
               load_relaxed(&slot.owner->faults.flags->state) == kSound;
  }
  u64 pins = load_relaxed(&array.clock->pins);
  if (u64(victims) * array.slot_count > pins * samples) return kTryAgain;
  const Mailbox& mailbox = array.service.mailboxes[channel];
  u32 failures = acquire_from_host(&mailbox.completion) >> 32;
  array.faults.report(Cause::kFileFailed, mailbox.statuses[max(__ffs(failures), 1) - 1]);
  return kFailed;
}

}  // namespace detail
}  // namespace ws
