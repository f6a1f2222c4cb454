// ws::Tlb: page lookups that a block shares.
//
// Invariants
// - A cell is one cursor's hint, read and written whole. It holds no page and has no lock, so pages
//   that collide only replace each other, and nobody waits.
// - A cell keeps the low bits of a version. Once a slot's version outgrows them, it never matches.
//
// The acquire of a cell pairs with its release, and so passes on the writer's acquire of the tag.
#pragma once

#include "array.cuh"

namespace ws {

// Declare it __shared__, and have the whole block call attach() before anything else.
template <class Element, unsigned kEntries = 64>
class Tlb : public detail::Elements<Tlb<Element, kEntries>, Element> {
  using Value = typename detail::Unqualified<Element>::Type;
  static_assert(kEntries > 0, "a Tlb needs an entry");

 public:
  // It waits for the block, as __syncthreads does.
  __device__ void attach(const Array<Element>& array) {
    unsigned rank = detail::thread_in_block();
    __syncthreads();
    if (rank == 0) pages_ = array.pages_;
    for (; rank < kEntries; rank += detail::block_threads()) {
      cells_[rank] = {detail::Hint().page, 0};
    }
    __syncthreads();
  }

 private:
  friend class detail::Elements<Tlb, Element>;
  static constexpr unsigned kSlotBits = 30;

  template <class Use>
  __device__ Value through(detail::u64 offset, Use use) const {
    using namespace detail;
    u64 page = offset >> pages_.page_shift;
    u128* cell = &cells_[noise_below(scramble(u32(page)), kEntries)];
    u128 seen = acquire_in_block(cell);
    Hint known{seen.low, seen.high >> kSlotBits, u32(seen.high) % (1u << kSlotBits)};
    Cursor<Element> cursor(pages_, known);
    Value value = use(cursor);
    if (Hint found = cursor.hint_;
        found.page != known.page || found.version != known.version || found.slot != known.slot) {
      if (found.page == page)
        release_in_block(cell, {page, found.version << kSlotBits | found.slot});
    }
    return value;
  }

  __device__ const detail::Pages& pages() const { return pages_; }
  __device__ bool locate(detail::u64 index, detail::u64& offset) const {
    return detail::locate<Value>(pages_, index, offset);
  }
  __device__ Value load(detail::u64 offset) const {
    return through(offset,
                   [&](const Cursor<Element>& cursor) { return cursor.load(offset, false); });
  }
  template <class Change>
  __device__ Value change(detail::u64 offset, Change change) const {
    return through(offset,
                   [&](const Cursor<Element>& cursor) { return cursor.change(offset, change); });
  }

  detail::Pages pages_;
  mutable detail::u128 cells_[kEntries];
};

}  // namespace ws
