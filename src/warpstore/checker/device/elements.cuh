// Atomics on array elements. See include/warpstore/marks.cuh.
//
// The real access is to a cache slot. It is tracked like any other, but at the element's place in
// its array, which eviction does not change, and with the tag of the user's line.
#pragma once

#include "accesses.cuh"

namespace ws {
namespace detail {
namespace checking {

// The atomic that a thread has announced.
struct alignas(16) Element {
  u64 place;    // zero if the array has none
  u64 address;  // in the cache; zero unless the page is pinned
  u32 bytes, tag;
  bool is_checked;
};

// Returns the thread's Element, below its ColdState. Only a kernel with such atomics has one.
__device__ __forceinline__ Element& element_of(Self self) {
  u32 cold = cold_address(Thread::rank_at(self), config().cold_bytes);
  return in_state<Element>(cold - sizeof(Element));
}

// An atomic on a byte operates on the enclosing 16-bit word.
__device__ __forceinline__ bool is_on_element(Self self, const void* address, u32 tag) {
  return tag & kMayBeOnElement && (element_of(self).address ^ reinterpret_cast<u64>(address)) < 2;
}

// Checks the element, and also its cache slot, which Pin pointers and the cache's copies access.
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

// Records the element's cache address. An earlier atomic that changed nothing made only a load, but
// can race like any other, so it is checked here.
__device__ __forceinline__ void hold_element(Self self, u64 address) {
  Element& element = element_of(self);
  if (element.address && !element.is_checked) check_element(self);
  if (element.place) element.address = address;
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
