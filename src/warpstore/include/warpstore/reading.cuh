// The ways to read an array, whatever its element type. The protocols are in slots.cuh.
#pragma once

#include "paging.cuh"

namespace ws {
namespace detail {

// Where a page was. It holds no reference, so it is checked after each read.
struct Hint {
  u64 page = ~0ull;
  u64 version = 0;
  u32 slot = kNoSlot;
};

// Lanes that want one page load the same addresses, which the hardware makes one lookup.
__device__ __forceinline__ Hint look_up(const Pages& pages, u64 page) {
  const u32* entry = pages.table + page;
  u32 seen = load_relaxed(entry);
  if (!(seen & kResident)) return {};
  Slot* slot = &pages.slots[seen - kResident];
  u64 version = slot->peek(entry);
  if (!version) return {};
  Team team = Team::sharing(pages.state);
  bool first_for_page = team.agreeing(seen).leads();
  if (first_for_page) slot->touch();
  u64 hits = team.those(first_for_page).size();
  if (team.leads()) add_relaxed(&own_stripe(pages.counters)->hits, hits);
  return {page, version, seen - kResident};
}

// One lane's own bytes, which may cross pages, read under references.
__device__ __noinline__ inline Hint read_alone(const ArrayState& array, u64 offset, u32 bytes,
                                               char* target) {
  const Pages& pages = array.pages;
  Team team = Team::sharing(&array);
  Hint hint;
  while (team.any(bytes)) {
    u64 page = offset >> pages.page_shift;
    u32 skip = pages.within_page(offset);
    u32 part = min(bytes, pages.page_bytes() - skip);
    visit_pages(pages, team, bytes, page, [&](bool served, u32 slot) {
      if (!served) return;
      const char* source = slot == kFailed ? nullptr : pages.slot_data(slot) + skip;
      copy_bytes(Team{1u << lane_id()}, target, source, part);
      hint = source ? Hint{page, pages.slots[slot].version(), slot} : Hint{};
    });
    offset += part, target += part, bytes -= part;
  }
  return hint;
}

// The team's bytes. Each lane asks for one page, so that a long read keeps several in flight.
__device__ __noinline__ inline void read_together(const ArrayState& array, Team team, u64 begin,
                                                  u64 end, char* target) {
  const Pages& pages = array.pages;
  u32 shift = pages.page_shift;
  for (u64 first = begin >> shift; first << shift < end; first += team.size()) {
    u64 page = first + team.rank();
    visit_pages(pages, team, page << shift < end, page, [&](bool served, u32 own_slot) {
      for (u32 lanes = team.those(served).mask; lanes; lanes &= lanes - 1) {
        u32 lane = __ffs(lanes) - 1;
        u32 slot = team.from(lane, own_slot);
        u64 start = (first + __popc(team.mask & ((1u << lane) - 1))) << shift;
        u64 from = max(start, begin);
        const char* source = slot == kFailed ? nullptr : pages.slot_data(slot) + (from - start);
        copy_bytes(team, target + (from - begin), source, min(start + (1u << shift), end) - from);
      }
    });
  }
}

// A referenced slot, or kFailed. A lane leaves as soon as it has its page, and so can release it
// while the rest of its warp still waits.
__device__ __noinline__ inline u32 pin_page(const ArrayState& array, u64 page) {
  PageWait wait;
  for (u32 attempt = 0;; ++attempt) {
    Team team = Team::sharing(&array);
    u32 slot = try_reference(array.pages, team, true, page, attempt);
    bool progress = team.any(slot != kTryAgain);
    if (slot != kTryAgain) return slot;
    if (!progress && !wait.pause(array)) return kFailed;
  }
}

}  // namespace detail
}  // namespace ws
