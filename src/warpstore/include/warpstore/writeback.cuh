// Flushing: writing back dirty pages while they stay in use, and having the host sync them. The
// protocol is in slots.cuh, and the rounds are those of page_fault.cuh.
#pragma once

#include "prefetch.cuh"

namespace ws {
namespace detail {

// Writes back the page of each lane's `entry`, which may be null or any array's. It returns early
// if an error is recorded. The lanes' pages must differ.
__device__ __noinline__ inline void flush_pages(const ArrayState& array, LaneGroup group,
                                                const u32* entry) {
  Slot* slots = array.pages.slots;
  PageWait wait;
  for (u32 salt = scramble(u32(u64(entry)));; ++salt) {
    // If the slot has another page by now, this one was written back when it was evicted.
    u32 seen = entry ? load_relaxed(entry) : 0, slot = seen - kResident;
    if (!(seen & kResident) || slots[slot].is_written()) entry = nullptr;
    if (!group.any(entry) || group.any(array.faults.giving_up())) return;

    bool began = false;
    if (Channel channel = open_channel(array, group, array.pick_channel(salt)); channel.is_open()) {
      bool held =
          group.first_of(entry, array.pages_per_request()) && slots[slot].try_reference(entry, 1);
      began = held && !slots[slot].is_written() && slots[slot].begin_flush();
      if (held && !began) slots[slot].unreference();
      if (group.leads()) array.clock->begin_transfer();
      bool written = write_back(array, channel, began ? slot : kNoSlot);
      if (group.leads()) array.clock->end_transfer();
      channel.close();
      if (began) {
        slots[slot].end_flush(written);
        slots[slot].unreference();
        entry = nullptr;
      }
    }
    if (!group.any(began) && !wait.pause(array, group)) return;
  }
}

// Writes back a range of bytes and syncs the file. It returns early if an error is recorded.
__device__ __noinline__ inline void flush_range(const ArrayState& array, u64 begin, u64 end) {
  const Pages& pages = array.pages;
  LaneGroup callers = LaneGroup::sharing(&array);
  LaneGroup group{callers.agreeing(begin).mask & callers.agreeing(end).mask};
  group.sync();  // each lane's own writes come before the flush of whichever lane has that page
  u32 shift = pages.page_shift;
  for (u64 first = begin >> shift; first << shift < end; first += group.size()) {
    u64 page = first + group.rank();
    flush_pages(array, group, page << shift < end ? pages.table + page : nullptr);
  }

  if (load_relaxed(&pages.stripes->has_lost_writes)) array.faults.report(Cause::kWritesLost);
  PageWait wait;
  for (u32 salt = 0; !group.any(array.faults.is_set()); ++salt) {
    u32 index = array.service.pick(array.service.channels, salt);
    if (Channel channel = open_channel(array, group, index); channel.is_open()) {
      (void)channel.exchange(array.faults, Request::kSync, group.leads(), array.extent(0, 0, 0));
      return channel.close();
    }
    if (!wait.pause(array, group)) return;
  }
}

}  // namespace detail
}  // namespace ws
