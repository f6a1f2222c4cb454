// Checks of cp.async. A copy may write at any time until its thread waits for it, so it is checked
// as a write when it starts, after each barrier while it is in flight, and at the wait.
#pragma once

#include "accesses.cuh"

namespace ws {
namespace detail {
namespace checking {

constexpr u32 kMaxCopies = 64;

// A ring buffer of the copies in flight, in the thread's local memory.
struct Copies {
  u32 first, end, groups, unused;
  struct {
    u32 address, bytes, tag, group;
  } ring[kMaxCopies];
};

__device__ __forceinline__ Copies& copies_of(Self self) {
  return *static_cast<Copies*>(__cvta_local_to_generic(thread(self).cold().copies));
}

__device__ __forceinline__ void start_copy(Self self, u32 address, u32 bytes, u32 tag) {
  Copies& copies = copies_of(self);
  check_places(self, thread(self).shared_place(address), bytes, tag);
  if (copies.end - copies.first == kMaxCopies) return note(kCopiesFull);
  copies.ring[copies.end++ % kMaxCopies] = {address, bytes, tag, copies.groups};
}

// Checks all copies again, and retires all but those in the newest `unfinished` groups.
__device__ __noinline__ inline void check_copies(Self self, u32 unfinished) {
  Copies& copies = copies_of(self);
#pragma unroll 1
  for (u32 index = copies.first; index != copies.end; ++index) {
    auto copy = copies.ring[index % kMaxCopies];
    check_places(self, thread(self).shared_place(copy.address), copy.bytes, copy.tag);
    if (copies.groups - copy.group > unfinished) copies.first = index + 1;
  }
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
