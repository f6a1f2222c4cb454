// Making room for pages, and giving dirty ones to the host. The protocol is in slots.cuh.
#pragma once

#include "copy.cuh"
#include "pages.cuh"

namespace ws {
namespace detail {

// Writes the page in each lane's slot, which may be any array's. At most room() lanes have one,
// locked or flushing. False for a lane whose page the host does not have.
__device__ __noinline__ inline bool write_back(const ArrayState& array, const Channel& channel,
                                               u32 slot) {
  Team team = channel.team();
  bool good = !channel.is_lost() && slot != kNoSlot;
  const ArrayState& owner = good ? *array.pages.slots[slot].owner : array;
  const Pages& pages = owner.pages;
  u64 page = good ? pages.slots[slot].entry() - pages.table : 0;
  u32 bytes = good ? pages.bytes_of(page) : 0;
  u32 step = min(pages.page_bytes(), array.service.staging_bytes);
  u32 place = array.service.staging_bytes + team.those(good).rank() * step;
  team.sync();
  for (u32 done = 0; team.any(good && done < bytes); done += step) {
    bool asks = good && done < bytes;
    u32 part = min(step, bytes - done);
    copy_each<OutOfSlot>(team, asks, channel.staged(place), pages.slot_data(slot) + done, part);
    Extent extent = owner.extent((page << pages.page_shift) + done, part, place);
    bool written = channel.exchange(owner.faults, Request::kWrite, asks, extent);
    good = asks ? written : good;
  }
  if (good) add_relaxed(&pages.counters().bytes_written, u64(bytes));
  return good;
}

// Gives each of up to room() lanes that `want` one a slot, locked and empty, that any lane may then
// fill. Else it gives kNoSlot, or kFailed if a dirty page could not be written and so has stayed.
__device__ __noinline__ inline u32 empty_slot(const ArrayState& array, const Channel& channel,
                                              bool wants, bool may_wait, u32 salt) {
  Slot* slots = array.pages.slots;
  u32 slot = wants ? claim_slot(slots, array.slot_count, array.clock, may_wait, salt) : kNoSlot;
  bool dirty = slot != kNoSlot && slots[slot].is_dirty();
  if (Team team = channel.team(); team.any(dirty)) {
    if (team.leads()) array.clock->begin_transfer();
    bool written = write_back(array, channel, dirty ? slot : kNoSlot);
    if (team.leads()) array.clock->end_transfer();
    if (written) add_release(&slots[slot].state, -kDirty);
    if (dirty && !written) slots[slot].unlock(), slot = kFailed;
  }
  if (slot < kFailed && slots[slot].drop_page()) {
    add_relaxed(&slots[slot].owner->pages.counters().evictions, 1ull);
  }
  channel.team().sync();
  fence();
  return slot;
}

}  // namespace detail
}  // namespace ws
