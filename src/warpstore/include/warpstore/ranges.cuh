// Copying bytes out of and into an array, whatever its element type.
#pragma once

#include "readahead.cuh"

namespace ws {
namespace detail {

// Copies between `other` and a part of a slot. A page that failed to load reads as zeros.
template <bool kWrites>
__device__ __forceinline__ void copy_part(const Pages& pages, LaneGroup group, u32 slot, u32 skip,
                                          char* other, u32 bytes) {
  if constexpr (!kWrites) {
    copy_bytes(group, other, slot == kFailed ? nullptr : pages.slot_data(slot) + skip, bytes);
  } else if (slot == kFailed) {
    pages.note_lost_write();
  } else {
    if (group.leads()) pages.slots[slot].mark_dirty();
    copy_bytes<IntoSlot>(group, pages.slot_data(slot) + skip, other, bytes);
  }
}

// Copies one lane's own element, which may cross pages.
template <bool kWrites, bool kReadsAhead = !kWrites>
__device__ __noinline__ Hint copy_alone(const ArrayState& array, u64 offset, u32 bytes,
                                        char* other) {
  const Pages& pages = array.pages;
  LaneGroup group = LaneGroup::sharing(&array);
  if constexpr (kReadsAhead) read_ahead_strided(array, group, offset, bytes);
  Hint hint;
  while (group.any(bytes)) {
    u64 page = offset >> pages.page_shift;
    u32 skip = pages.within_page(offset);
    u32 part = min(bytes, pages.page_bytes() - skip);
    bool overwrites = kWrites && bytes && part == pages.bytes_of(page);
    visit_pages(pages, group, bytes, page, overwrites, [&](bool served, u32 slot) {
      if (!served) return;
      copy_part<kWrites>(pages, LaneGroup::alone(), slot, skip, other, part);
      hint = slot == kFailed || overwrites ? Hint{} : Hint{page, pages.slots[slot].version(), slot};
    });
    offset += part, other += part, bytes -= part;
  }
  return hint;
}

template <class Word>
__device__ __forceinline__ void acquire_words(LaneGroup group, char* target, const char* source,
                                              u32 bytes) {
#pragma unroll 1
  for (u32 at = group.rank() * sizeof(Word); at < bytes; at += group.size() * sizeof(Word)) {
    *reinterpret_cast<Word*>(target + at) =
        load_acquire(reinterpret_cast<const Word*>(source + at));
  }
}

// Copies the cached start of a short range with seqlock reads, and returns where it stopped. Taking
// and dropping a reference would cost several times as long as such a copy.
__device__ __forceinline__ u64 read_cached(const Pages& pages, LaneGroup group, u64 begin, u64 end,
                                           char* target) {
  constexpr u32 kMostSteps = 8, kLine = 128;
  u32 alignment = u32(begin) | u32(end) | u32(reinterpret_cast<u64>(target));
  u32 word_bytes = alignment % 16 ? 4 : 16;
  if (alignment % 4 || end - begin > kMostSteps * group.size() * word_bytes) return begin;
#pragma unroll 1
  while (begin < end) {
    const u32* entry = pages.table + (begin >> pages.page_shift);
    u32 seen = group.from_leader(load_relaxed(entry)), skip = pages.within_page(begin);
    if (!(seen & kResident)) break;
    Slot* slot = &pages.slots[seen - kResident];
    const char* source = pages.slot_data(seen - kResident) + skip;
    u32 part = min(u32(end - begin), pages.page_bytes() - skip);
    if (group.rank() * kLine < part) prefetch_to_l2(source + group.rank() * kLine);
    u32 used = load_relaxed(&slot->used);
    u64 version = slot->begin_read(entry);
    if (word_bytes == 16) {
      acquire_words<u128>(group, target, source, part);
    } else {
      acquire_words<u32>(group, target, source, part);
    }
    if (group.any(!version || slot->version() != version)) {
      group.sync();  // other lanes may write these bytes again
      break;
    }
    if (group.leads()) {
      if (!used) store_relaxed(&slot->used, 1);
      add_relaxed(&pages.counters().hits, 1ull);
    }
    begin += part, target += part;
  }
  return begin;
}

// Copies a range with the whole group. Each lane requests one page, to keep several in flight.
template <bool kWrites>
__device__ __noinline__ void copy_together(const ArrayState& array, LaneGroup group, u64 begin,
                                           u64 end, char* other) {
  const Pages& pages = array.pages;
  u32 shift = pages.page_shift;
  for (u64 first = begin >> shift; first << shift < end; first += group.size()) {
    u64 page = first + group.rank();
    bool wants = page << shift < end;
    bool overwrites =
        kWrites && wants && page << shift >= begin && (page << shift) + pages.bytes_of(page) <= end;
    visit_pages(pages, group, wants, page, overwrites, [&](bool served, u32 slot) {
      for (u32 lanes = group.those(served).mask; lanes; lanes &= lanes - 1) {
        u32 lane = __ffs(lanes) - 1;
        u64 start = (first + group.rank_of(lane)) << shift;
        u64 from = max(start, begin);
        copy_part<kWrites>(pages, group, group.from(lane, slot), from - start,
                           other + (from - begin), min(start + (1u << shift), end) - from);
      }
    });
  }
}

}  // namespace detail
}  // namespace ws
