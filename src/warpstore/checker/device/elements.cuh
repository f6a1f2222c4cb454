// Atomics on the elements of arrays. See include/warpstore/marks.cuh.
//
// The real access is to a slot of the cache. It is tracked like any other, but at the element's
// place in its array, which an eviction does not change, and under the tag of the user's line.
#pragma once

#include "accesses.cuh"

namespace ws {
namespace detail {
namespace checking {

// The atomic that a thread has announced.
struct alignas(16) Element {
  u64 place;    // zero if the array has none
  u64 address;  // zero unless it is held
  u32 bytes, tag;
  bool is_checked;
};

// Only a kernel with such atomics has room for it, below each thread's Rest.
__device__ __forceinline__ Element& element_of(Self self) {
  return in_shared<Element>(shared_address(&thread(self).rest()) - sizeof(Element));
}

// A byte is changed through its 16-bit word.
__device__ __forceinline__ bool is_on_element(Self self, const void* address, u32 tag) {
  return tag & kMayBeOnElement && (element_of(self).address ^ reinterpret_cast<u64>(address)) < 2;
}

// The slot is checked too, for a Pin's pointers and the cache's own copies.
__device__ __noinline__ inline void check_element(Self self) {
  Element& element = element_of(self);
  element.is_checked = true;
  if (element.tag & kCheckedInArray) check_places(self, element.place, element.bytes, element.tag);
  check_places(self, element.address & kWithinSpace, element.bytes, element.tag);
}

__device__ __forceinline__ void announce_atomic(Self self, u64 identity, u64 offset, u32 bytes,
                                                u32 tag) {
  u64 first = place_array(identity, offset + bytes);
  element_of(self) = {first ? first + offset : 0, 0, bytes, tag, false};
}

// An atomic that had nothing to change made only a load, but races as any other does.
__device__ __forceinline__ void hold_element(Self self, u64 address) {
  Element& element = element_of(self);
  if (element.address && !element.is_checked) check_element(self);
  if (element.place) element.address = address;
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
