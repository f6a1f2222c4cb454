// ws::Pin: one page of an array, held in the cache.
#pragma once

#include "elements.cuh"

namespace ws {

template <class Element>
class Array;

// The elements of one page, which stays in the cache until this goes out of scope. It is empty if
// the page failed to load.
template <class Element>
class Pin : public detail::Elements<Pin<Element>, Element> {
  using Value = typename detail::Unqualified<Element>::Type;

 public:
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;
  __device__ ~Pin() {
    if (!slot_) return;
    slot_->unreference();
    atomicSub(&pages_.state->clock->pins, 1);
  }

  // The index in the array of this span's element 0.
  __device__ unsigned long long first() const { return first_; }
  __device__ unsigned size() const { return size_; }
  __device__ const Value* begin() const { return data_; }
  __device__ const Value* end() const { return data_ + size_; }

 private:
  friend class Array<Element>;
  friend class detail::Elements<Pin, Element>;

  __device__ Pin(const detail::Pages& pages, unsigned long long index)
      : pages_(pages), first_(index) {
    using namespace detail;
    static_assert(512 % sizeof(Value) == 0, "to be pinned, elements must not cross pages");
    u64 offset;
    if (!detail::locate<Value>(pages, index, offset)) return;
    u64 page = offset >> pages.page_shift;
    u32 slot = pin_page(*pages.state, page);
    if (slot == kFailed) {
      // A loop over an empty pin would otherwise drop its writes in silence.
      if (!Unqualified<Element>::kWasConst && pages.writable) pages.note_lost_write();
      return;
    }
    atomicAdd(&pages.state->clock->pins, 1);
    slot_ = &pages.slots[slot];
    data_ = reinterpret_cast<Value*>(pages.slot_data(slot));
    first_ = (page << pages.page_shift) / sizeof(Value);
    size_ = pages.bytes_of(page) / sizeof(Value);
  }

  __device__ const detail::Pages& pages() const { return pages_; }
  __device__ bool locate(detail::u64 index, detail::u64& offset) const {
    if (index >= size_) pages_.state->faults.report(detail::Cause::kOutOfRange, index, size_);
    offset = (first_ + index) * sizeof(Value);
    return index < size_;
  }
  __device__ Value load(detail::u64 offset) const {
    return data_[pages_.within_page(offset) / sizeof(Value)];
  }
  template <class Change>
  __device__ Value change(detail::u64 offset, Change change) const {
    return change(*slot_, reinterpret_cast<char*>(data_) + pages_.within_page(offset));
  }

  detail::Pages pages_;
  detail::Slot* slot_ = nullptr;
  Value* data_ = nullptr;
  unsigned long long first_;
  unsigned size_ = 0;
};

}  // namespace ws
