// ws::Cursor: an array, with a cache of its last page lookup.
#pragma once

#include "elements.cuh"

namespace ws {

template <class Element>
class Array;
template <class Element, unsigned kEntries>
class Tlb;

namespace detail {

template <class Value>
struct Loaded {
  Hint hint;
  Raw<Value> raw;
};

// A cursor's whole slow path. One call, with its results in registers, takes the fewest from the
// user's loop. The cursor has read the `run` pages before this one.
template <class Value>
__device__ __noinline__ Loaded<Value> load_after_miss(const ArrayState& array, u64 offset,
                                                      u32 run) {
  constexpr u32 kShortestRun = 2;
  if (run >= kShortestRun) read_ahead_sequential(array, offset >> array.pages.page_shift, run);
  Loaded<Value> loaded;
  loaded.hint = copy_alone<false>(array, offset, sizeof(Value), loaded.raw.bytes);
  return loaded;
}

}  // namespace detail

// Accesses within one page are cheap, and sequential pages are read ahead. It holds no page, so a
// thread may keep any number of cursors, across barriers too.
template <class Element>
class Cursor : public detail::Elements<Cursor<Element>, Element> {
  using Value = typename detail::Unqualified<Element>::Type;
  friend class Array<Element>;
  friend class detail::Elements<Cursor, Element>;
  template <class, unsigned>
  friend class Tlb;

  __device__ explicit Cursor(const detail::Pages& pages, detail::Hint hint = {})
      : pages_(pages), hint_(hint) {}

  __device__ const detail::Pages& pages() const { return pages_; }
  __device__ bool locate(detail::u64 index, detail::u64& offset) const {
    return detail::locate<Value>(pages_, index, offset);
  }
  __device__ Value load(detail::u64 offset, bool reads_on = true) const {
    using namespace detail;
    u64 page = offset >> pages_.page_shift;
    bool is_new = page != hint_.page;
    if (is_new) run_ = page == hint_.page + 1 ? run_ + 1 : 0;
    constexpr bool kHasWord = WordOf<sizeof(Value)>::kExists;
    if constexpr (kHasWord) {
      if (is_new) {
        hint_ = look_up(pages_, page, reads_on ? line_ahead(offset) : pages_.within_page(offset));
      }
      if (hint_.slot != kNoSlot) {
        const char* source = pages_.slot_data(hint_.slot) + pages_.within_page(offset);
        // A seqlock read, which look_up() began.
        auto word = load_acquire(reinterpret_cast<const WordFor<Value>*>(source));
        if (pages_.slots[hint_.slot].version() == hint_.version) return bits_as<Value>(word);
        run_ = 0;  // reading ahead may be what has evicted it
      }
    }
    Loaded<Value> loaded =
        load_after_miss<Value>(*pages_.state, offset, kHasWord || is_new ? run_ : 0);
    hint_ = loaded.hint;
    return loaded.raw.value;
  }

  // Each load waits for the check of the one before it. So a warp that reads adjacent elements has
  // its lanes fetch the lines of its first few steps at once.
  __device__ unsigned line_ahead(detail::u64 offset) const {
    using namespace detail;
    constexpr u32 kSteps = 4, kStepBytes = 32 * sizeof(Value);
    u32 at = pages_.within_page(offset), ahead = at + lane_id() % kSteps * kStepBytes;
    LaneGroup active{__activemask()};
    u32 start = u32(offset) - lane_id() * sizeof(Value);
    bool is_adjacent = !active.any(active.from_leader(start) != start) && active.size() == 32;
    return is_adjacent && ahead < pages_.page_bytes() ? ahead : at;
  }

  template <class Change>
  __device__ Value change(detail::u64 offset, Change change) const {
    return detail::change_element<Value>(pages_, hint_, offset, change);
  }

  detail::Pages pages_;
  mutable detail::Hint hint_;
  mutable unsigned run_ = 0;  // how many consecutive pages it has read
};

}  // namespace ws
