// Asynchronous reads. Only a kernel can move bytes into a slot, so a prefetch posts a request and
// parks it in its channel. The channel's next holder copies the pages into the cache.
//
// Invariants
// - A parked request holds no slot and no lock, so it blocks nobody.
// - Its pages' entries name the channel from before the host reads. Only that channel's holder
//   changes such an entry, and it completes or discards the request first. So the staged bytes are
//   current.
// - An entry that names a channel with nothing parked is just absent.
// - A holder from another cache, or from another epoch of this one, discards the request unread,
//   because its array may have been closed.
//
// The channel's lock orders all of this.
#pragma once

#include "eviction.cuh"

namespace ws {
namespace detail {

// Completes the channel's last request. Returns false, with an error recorded, if the host never
// answers.
__device__ __noinline__ inline bool complete_parked(const ArrayState& caller,
                                                    const Channel& channel, bool may_wait) {
  LaneGroup group = channel.group();
  u64 failures = channel.answer(caller.faults, false);
  if (failures == Channel::kLost) return false;
  Parked parked = channel.state().parked;
  u32 count = parked.owner && parked.epoch == caller.clock->epoch ? channel.extent_count() : 0;
  group.sync();
  if (group.leads()) channel.state().parked.owner = nullptr;
  // A write-back takes the mailbox's first extents, as many as there are lanes at most. By then
  // those have been read.
  for (u32 first = 0; first < count; first += group.size()) {
    const ArrayState& array = *static_cast<const ArrayState*>(parked.owner);
    const Pages& pages = array.pages;
    u32 rank = first + group.rank();
    Extent extent = rank < count ? channel.extent(rank) : Extent{};
    u32* entry = pages.table + (extent.offset >> pages.page_shift);
    // A read that failed is left for whoever needs the page to repeat and report.
    bool arrived = rank < count && !(failures >> rank & 1);
    u32 slot = evict(array, channel, arrived, may_wait, u32(extent.offset));
    const char* source = channel.staged(extent.place * kStagingUnit);
    copy_each<IntoSlot>(group, slot < kFailed, pages.slot_data(slot), source, extent.bytes);
    group.sync();
    if (slot < kFailed) {
      pages.slots[slot].publish(entry, slot, &array, 0);
    } else if (rank < count) {
      store_relaxed(entry, 0);
    }
  }
  return true;
}

// Tries once to lock a channel and make it ready for a request.
__device__ __forceinline__ Channel open_channel(const ArrayState& array, LaneGroup group,
                                                u32 index) {
  Channel channel(array.service, group, index);
  if (channel.is_open() &&
      group.any(group.leads() && (channel.state().unanswered || channel.state().parked.owner))) {
    if (!complete_parked(array, channel, true)) channel.close();
  }
  return channel;
}

// Requests the page of each lane that `wants` one, unless the channels are busy. A pinned page is
// already where a request would bring it.
__device__ __noinline__ inline void prefetch_pages(const ArrayState& array, LaneGroup group,
                                                   bool wants, u64 page) {
  constexpr u32 kTriesForFreeChannel = 2, kTries = 6;
  const Pages& pages = array.pages;
  u32* entry = pages.table + page;
  wants &= group.agreeing(wants ? page : ~0ull).leads();
  wants =
      wants && load_relaxed(entry) < kLoading && !array.pinned_page(page) && !array.faults.is_set();
  // A page that the channel cannot hold is only brought into the host's memory.
  bool stages = pages.page_bytes() <= array.service.staging_bytes;
  u32 salt = scramble(u32(page));
  for (u32 tries = 0; tries < kTries && group.any(wants); ++salt) {
    Channel channel(array.service, group, array.service.pick(array.service.channels, salt));
    bool ready = channel.is_open();
    if (ready && group.any(group.leads() && channel.state().parked.owner)) {
      // At first, other requests are left to the readers that they were made for.
      ready = tries >= kTriesForFreeChannel && channel.is_answered() &&
              complete_parked(array, channel, false);
    } else if (ready) {
      ready = channel.is_answered();
    }
    bool asks = group.first_of(wants, array.pages_per_request()) && ready;
    wants &= !asks;
    if (asks && stages) {
      u32 seen = load_relaxed(entry);
      asks = seen < kLoading && replace_acquire(entry, seen, kStaged + channel.index());
      if (asks) pages.count_misses(1, pages.bytes_of(page));
    }
    if (LaneGroup askers = group.those(asks); askers.mask) {
      Extent extent = array.extent(page << pages.page_shift, asks ? pages.bytes_of(page) : 0,
                                   askers.rank() << pages.page_shift);
      channel.post(stages ? Request::kRead : Request::kAdvise, asks, extent);
      if (group.leads() && stages) channel.state().parked = {&array, array.clock->epoch};
    }
    if (channel.is_open()) channel.close();
    tries += !ready;
  }
}

}  // namespace detail
}  // namespace ws
