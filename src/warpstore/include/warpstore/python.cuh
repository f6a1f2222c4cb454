// Support for the code that jit/ generates for a Python kernel.
#pragma once

#include "array.cuh"
#include "log.cuh"
#include "skiplist.cuh"
#include "store.cuh"

namespace ws {
namespace detail {
namespace python {

// An element that C++ only moves.
template <u64 kBytes, u64 kAlignment>
struct alignas(kAlignment) Opaque {
  char bytes[kBytes];
};

constexpr int kFlat = -1;
constexpr u64 kMaxAxes = 64;

// The top bit of the second word tells the host to print the index as unsigned.
template <bool kSigned>
__device__ __noinline__ void report_out_of_range(const ArrayState& array, u64 place, u64 length,
                                                 int axis) {
  u64 index = kSigned && (long long)(place) < 0 ? place - length : place;
  u64 flag = u64(!kSigned) << 63;
  if (axis == kFlat) {
    array.faults.report(Cause::kOutOfRange, index, length | flag);
  } else {
    array.faults.report(Cause::kAxisOutOfRange, index, (length * kMaxAxes + axis) | flag);
  }
}

// Folds one more axis into the flat index `at`. Reports an index out of range, and returns false.
template <class Element, class Index>
__device__ __forceinline__ bool index_axis(const Array<Element>& array, u64& at, Index index,
                                           u64 length, int axis) {
  constexpr bool kSigned = Index(-1) < 0;
  u64 place = kSigned && (long long)(index) < 0 ? index + length : index;
  at = at * length + place;
  asm("" : "+l"(at));  // or a loop keeps several forms of it in registers, and loses occupancy
  if (place >= length) report_out_of_range<kSigned>(state_of(array), place, length, axis);
  return place < length;
}

// Follows index_axis, so that the compiler drops the array's own bounds check and its registers.
template <class Element>
__device__ __forceinline__ bool assume_in_bounds(const Array<Element>& array, u64 at) {
  u64 size = array.size();
  __builtin_assume(at < size);
  return true;
}

// The checks on a cast, which jit/casts.py emits. `given` is widened to 64 bits, and `cast`
// is what it became.
__device__ __forceinline__ bool is_whole_between(double given, double least, double end) {
  return given >= least && given < end && given == trunc(given);
}

template <class Given, class Float>
__device__ __forceinline__ bool stays_finite(Given given, Float cast) {
  return !isinf(float(cast)) || isinf(double(given));
}

template <class Integer, class Float>
__device__ __forceinline__ bool is_exact(Integer given, Float cast) {
  constexpr Float kEnd = Integer(-1) < 0 ? 0x1p63 : 0x1p64;  // from which a cast back saturates
  return cast < kEnd && Integer(cast) == given;
}

__device__ __forceinline__ u64 wrap_whole(double whole) {
  return whole < 0 ? 0 - u64(-whole) : u64(whole);
}

template <class Element>
__device__ __forceinline__ const Faults& faults_of(const Array<Element>& array) {
  return state_of(array).faults;
}
template <class Key, class Value>
__device__ __forceinline__ Faults faults_of(const SkipList<Key, Value>& list) {
  return reinterpret_cast<const Map&>(list).faults;
}
template <class Element>
__device__ __forceinline__ Faults faults_of(const ws::Store<Element>& store) {
  return reinterpret_cast<const Table&>(store).faults;
}
__device__ __forceinline__ const Faults& faults_of(const Log& log) {
  return reinterpret_cast<const LogState* const&>(log)->faults;
}

// Returns false. `check` is the code by which the host looks up the line and the types.
template <class Container, class Given>
__device__ __forceinline__ bool report_lossy_cast(const Container& container, Given given,
                                                  u64 check) {
  faults_of(container).report(Cause::kLossyCast, bits_as<u64>(given), check);
  return false;
}

// Numba's values cannot change, so a cursor lives in memory of its own, which all the cursors that
// one line makes share. One that finds another array's hint there starts afresh.
constexpr u64 kCursorBytes = 128;

template <class Element>
__device__ __forceinline__ void start_cursor(const Array<Element>& array, void* memory) {
  static_assert(sizeof(Cursor<Element>) <= kCursorBytes);
  *static_cast<Cursor<Element>*>(memory) = array.cursor();
}

template <class Element>
__device__ __forceinline__ const Cursor<Element>& cursor(const Array<Element>& array,
                                                         void* memory) {
  if (static_cast<Pages*>(memory)->state != &state_of(array)) {
    start_cursor(array, memory);
  }
  return *static_cast<Cursor<Element>*>(memory);
}

// Python's loop cannot be a callback, so each iteration searches again from the previous key.
template <class Key>
struct Walk {
  Key key;
  bool has_visited;

  template <class List, class... Value>
  __device__ bool next(const List& list, Key& found, Value&... value) {
    bool more = false;
    list.for_each_from(key, [&](Key its, const Value&... its_value) {
      if (has_visited && its == key) return true;
      found = its, ((value = its_value), ...), more = true;
      return false;
    });
    if (more) key = found, has_visited = true;
    return more;
  }
};

// A kernel's last parameter. The layout is shared with jit/kernel.py.
template <u64 kLengths>
struct Tail {
  Faults faults;
  long long
      lengths[kLengths + 1];  // of the axes of all its arrays, and one so that it is never empty
};

}  // namespace python
}  // namespace detail
}  // namespace ws
