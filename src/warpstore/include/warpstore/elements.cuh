// The calls on one element, which arrays, cursors, pins and the Tlb all have.
#pragma once

#include "marks.cuh"
#include "ranges.cuh"
#include "updates.cuh"

namespace ws {
namespace detail {

// Nothing is written while an error is recorded, since it may have been computed from a failed
// read.
__device__ __forceinline__ bool may_write(const Pages& pages) {
  const Faults& faults = pages.state->faults;
  if (!pages.writable) faults.report(Cause::kReadOnly);
  if (pages.writable && !faults.is_set(pages.caller)) return true;
  // A graph that uses a closed container is refused whole, so its replays lose nothing.
  if (pages.writable && load_relaxed(faults.stop + pages.caller) != kClosed)
    pages.note_lost_write();
  return false;
}

template <class Value, class Change>
__device__ __noinline__ Hint change_after_fault(const ArrayState& array, u64 offset, Change change,
                                                Value& old) {
  const Pages& pages = array.pages;
  u64 page = offset >> pages.page_shift;
  Hint hint;
  visit_pages(pages, LaneGroup::sharing(&array), true, page, false, [&](bool served, u32 slot) {
    if (!served) return;
    if (slot == kFailed) return pages.note_lost_write();
    old = change(pages.slots[slot], pages.slot_data(slot) + pages.within_page(offset));
    hint = {page, pages.slots[slot].version(), slot};
  });
  return hint;
}

// Lanes on one page share a reference, which lasts for this call alone.
template <class Value, class Change>
__device__ __forceinline__ Value change_element(const Pages& pages, Hint& hint, u64 offset,
                                                Change change) {
  u64 page = offset >> pages.page_shift;
  if (page != hint.page) hint = look_up(pages, page, pages.within_page(offset));
  Raw<Value> old;
  if (page == hint.page) {
    LaneGroup group = LaneGroup::sharing(pages.table + page);
    u32 index = group.from_leader(hint.slot);
    Slot& slot = pages.slots[index];
    if (group.any(group.leads() && slot.try_reference(pages.table + page, 1))) {
      group.sync();
      old.value = change(slot, pages.slot_data(index) + pages.within_page(offset));
      group.sync();
      if (group.leads()) slot.unreference();
      return old.value;
    }
  }
  hint = change_after_fault(*pages.state, offset, change, old.value);
  return old.value;
}

// The checker is told of an atomic in two steps: its line is known only in inlined code, and its
// address only under the reference.
template <class Change>
struct Marked {
  Change change;

  __device__ auto operator()(Slot& slot, char* address) const {
    mark_held(address);
    auto old = change(slot, address);
    mark_held(nullptr);
    return old;
  }
};

// `Access` has `pages()`; `locate(index, offset)`, false and an error if it is out of range;
// `load(offset)`; and `change(offset, change)`.
template <class Access, class Element>
class Elements {
  using Value = typename Unqualified<Element>::Type;
  using Index = unsigned long long;

 public:
  __device__ const Value operator[](Index index) const {
    u64 offset;
    if (!access().locate(index, offset)) return Raw<Value>().value;
    WS_DETAIL_MARK(reads, Value, access().pages().state, offset, sizeof(Value));
    return access().load(offset);
  }

  __device__ void store(Index index, const Value& value) const {
    u64 offset;
    if (!begin_write(index, offset)) return;
    WS_DETAIL_MARK(writes, Value, access().pages().state, offset, sizeof(Value));
    if constexpr (WordOf<sizeof(Value)>::kExists) {
      access().change(offset, Store<Value>{value});
    } else {
      Raw<Value> raw;
      memcpy(raw.bytes, &value, sizeof value);
      copy_alone<true>(*access().pages().state, offset, sizeof(Value), raw.bytes);
    }
  }

#define WS_ATOMIC(verb, ...)                                                  \
  u64 offset;                                                                 \
  if (!begin_write(index, offset)) return Raw<Value>().value;                 \
  WS_DETAIL_MARK(verb, Value, access().pages().state, offset, sizeof(Value)); \
  return atomic(offset, __VA_ARGS__)

  // These are relaxed, for the whole GPU, and return the old value.
  __device__ Value atomic_add(Index index, Value value) const {
    WS_ATOMIC(updates, Add<Value>{value});
  }
  __device__ Value atomic_min(Index index, Value value) const {
    WS_ATOMIC(updates, Extreme<Value, false>{value});
  }
  __device__ Value atomic_max(Index index, Value value) const {
    WS_ATOMIC(updates, Extreme<Value, true>{value});
  }
  __device__ Value atomic_exchange(Index index, Value value) const {
    WS_ATOMIC(exchanges, Exchange<Value>{value});
  }
  __device__ Value atomic_cas(Index index, Value expected, Value desired) const {
    WS_ATOMIC(exchanges, Replace<Value>{expected, desired});
  }
#undef WS_ATOMIC

 private:
  __device__ const Access& access() const { return static_cast<const Access&>(*this); }

  __device__ bool begin_write(Index index, u64& offset) const {
    static_assert(!Unqualified<Element>::kWasConst, "an array of const elements is read-only");
    return access().locate(index, offset) && may_write(access().pages());
  }

  template <class Change>
  __device__ Value atomic(u64 offset, Change change) const {
    static_assert(WordOf<sizeof(Value)>::kExists && sizeof(Value) <= 8,
                  "atomics take elements of 1, 2, 4 or 8 bytes");
    return access().change(offset, Marked<Change>{change});
  }
};

// Sets `offset` to the start of element `index`. Returns false, with an error recorded, if it is
// out of range.
template <class Value>
__device__ __forceinline__ bool locate(const Pages& pages, u64 index, u64& offset) {
  u64 size = pages.bytes / sizeof(Value);
  if (index >= size) pages.state->faults.report(Cause::kOutOfRange, index, size);
  offset = index * sizeof(Value);
  return index < size;
}

}  // namespace detail
}  // namespace ws
