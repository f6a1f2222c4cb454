// ws::Array: a file as a flat array, in C order.
//
// Any subset of a warp may make these calls, alongside any other thread's. An index out of range
// or a failed read gives zero, writes then do nothing, and the next warpstore call in Python raises
// the error.
#pragma once

#include "cursor.cuh"
#include "pin.cuh"
#include "writeback.cuh"

namespace ws {

template <class Element>
class Array : public detail::Elements<Array<Element>, Element> {
  using Value = typename detail::Unqualified<Element>::Type;
  using Index = unsigned long long;

 public:
  // For the check of a launch's arguments.
  static constexpr int __ws_shape = 2;
  using __ws_element = Element;

  __device__ Index size() const { return pages_.bytes / sizeof(Value); }
  __device__ int ndim() const { return pages_.shape[0]; }

  __device__ Index shape(int axis) const {
    if (axis >= 0 && axis < ndim()) return pages_.shape[1 + axis];
    pages_.state->faults.report(detail::Cause::kNoSuchAxis, axis, ndim());
    return 0;
  }

  __device__ Cursor<Element> cursor() const { return Cursor<Element>(pages_); }

  [[nodiscard]] __device__ Pin<Element> pin(Index index) const {
    return Pin<Element>(pages_, index);
  }

  // These copy `count` elements. Every lane in `mask` must call, and those that pass the same
  // arguments share the work. A range that is not in the array copies nothing.
  __device__ void read(Index index, Index count, Value* target,
                       unsigned mask = detail::kWholeWarp) const {
    Copy copy = join<false>(index, count, target, mask);
    if (copy.is_leader)
      WS_DETAIL_MARK(reads, Value, pages_.state, copy.begin, copy.end - copy.begin);
    finish<false>(copy, target);
  }
  __device__ void write(Index index, Index count, const Value* source,
                        unsigned mask = detail::kWholeWarp) const {
    static_assert(!detail::Unqualified<Element>::kWasConst,
                  "an array of const elements is read-only");
    Copy copy = join<true>(index, count, source, mask);
    if (copy.is_leader)
      WS_DETAIL_MARK(writes, Value, pages_.state, copy.begin, copy.end - copy.begin);
    finish<true>(copy, const_cast<Value*>(source));
  }

  // Starts reading the element's page, and returns. An index out of range is ignored.
  __device__ void prefetch(Index index) const {
    using namespace detail;
    u64 page = index * sizeof(Value) >> pages_.page_shift;
    if (index < size() && load_relaxed(pages_.table + page) < kLoading) {
      prefetch_pages(*pages_.state, LaneGroup::sharing(pages_.state), true, page);
    }
  }

  // Returns when the writes to these elements that happened before it are on the disk.
  __device__ void flush(Index index, Index count) const {
    if (has_range(index, count) && count) {
      detail::flush_range(*pages_.state, index * sizeof(Value), (index + count) * sizeof(Value));
    }
  }

 private:
  friend class detail::Elements<Array, Element>;
  template <class, unsigned>
  friend class Tlb;

  __device__ const detail::Pages& pages() const { return pages_; }
  __device__ bool locate(Index index, detail::u64& offset) const {
    return detail::locate<Value>(pages_, index, offset);
  }
  __device__ Value load(detail::u64 offset) const { return cursor().load(offset, false); }
  template <class Change>
  __device__ Value change(detail::u64 offset, Change change) const {
    return cursor().change(offset, change);
  }

  __device__ bool has_range(Index index, Index count) const {
    if (index <= size() && count <= size() - index) return true;
    pages_.state->faults.report(detail::Cause::kOutOfRange, max(index, size()), size());
    return false;
  }

  struct Copy {
    detail::LaneGroup callers, group;
    detail::u64 begin, end;  // equal if nothing is to be copied
    bool is_leader;          // true in one lane of each group that copies
  };

  template <bool kWrites>
  __device__ Copy join(Index index, Index count, const Value* other, unsigned mask) const {
    using namespace detail;
    LaneGroup callers =
        LaneGroup{mask}.those(true);  // less any lanes that do not exist or have exited
    callers.sync();
    // Lanes' local arrays have equal addresses, but are not the same memory.
    u64 place = __isLocal(other) ? lane_id() : reinterpret_cast<u64>(other);
    LaneGroup group{callers.agreeing(reinterpret_cast<u64>(pages_.state)).mask &
                    callers.agreeing(index).mask & callers.agreeing(count).mask &
                    callers.agreeing(place).mask};
    bool proceeds = has_range(index, count) && count;
    if constexpr (kWrites) proceeds = !group.any(!proceeds || !may_write(pages_));
    u64 begin = index * sizeof(Value), bytes = proceeds ? count * sizeof(Value) : 0;
    return {callers, group.lasting(), begin, begin + bytes, proceeds && group.leads()};
  }

  template <bool kWrites>
  __device__ void finish(const Copy& copy, Value* other) const {
    char* bytes = reinterpret_cast<char*>(other);
    detail::u64 begin = copy.begin;
    if constexpr (!kWrites) begin = detail::read_cached(pages_, copy.group, begin, copy.end, bytes);
    if (begin != copy.end) {
      detail::copy_together<kWrites>(*pages_.state, copy.group, begin, copy.end,
                                     bytes + (begin - copy.begin));
    }
    copy.callers.sync();
  }

  detail::Pages pages_;
};

namespace detail {

template <class Element>
__device__ const ArrayState& state_of(const Array<Element>& array) {
  return *reinterpret_cast<const Pages&>(array).state;
}

}  // namespace detail

}  // namespace ws
