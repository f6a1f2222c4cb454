// How threads share a partition of a log: appends run side by side, and all else runs alone.
//
// An append adds its length to `top`, which reserves those bytes, and later to `size`. The thread
// whose add takes `top` past the capacity has shut the gate, and owns the partition. Other calls
// shut it on purpose. Adds to a shut gate mean nothing, and opening overwrites them.
//
// Invariants
// - While the gate is open, `top` is the partition's size, and `size` lacks the appends under way.
// - An append waits for nothing between its two adds, so an owner's wait for them ends.
// - An owner waits for nothing else but the host, and always opens the gate again. A thread that
//   waits for a gate owns none. So there is no deadlock, within a warp or between warps.
//
// Pairs
// - The acquire of `top` pairs with the release in open(): all that the last owner read and wrote.
// - The acquire of `size` in shut_by() pairs with the release of each append: its bytes.
#pragma once

#include "backoff.cuh"

namespace ws {
namespace detail {

struct Gate {
  static constexpr u64 kShut = ~0ull;

  u64* top;
  u64* size;
  u64* settled;  // a size with no append under way, for when the CPU device stops a kernel
  u64 capacity;

  // Has `write(at)` fill that many new bytes, unless they do not fit.
  template <class Write>
  __device__ bool append(u64 bytes, Write write) const {
    for (Wait wait;; wait.nap(backoff_ns(wait.naps()))) {
      u64 at = load_relaxed(top);
      if (at > capacity) continue;
      if (bytes > capacity - at) return false;
      if ((at = fetch_add_acquire(top, bytes)) > capacity) continue;
      if (bytes > capacity - at) return open(shut_by(at)), false;
      write(at);
      add_release(size, bytes);
      return true;
    }
  }

  // The partition's size, at a moment when the gate is open.
  __device__ u64 look() const {
    for (Wait wait;; wait.nap(backoff_ns(wait.naps()))) {
      if (u64 seen = load_acquire(top); seen <= capacity) return seen;
    }
  }

  // Makes this thread the owner and gives the size, or gives kShut if there is an owner.
  __device__ u64 try_shut() const {
    u64 at = load_relaxed(top) <= capacity ? fetch_add_acquire(top, capacity + 1) : kShut;
    return at <= capacity ? shut_by(at) : kShut;
  }

  __device__ void open(u64 new_size) const {
    *settled = new_size;
    store_relaxed(size, new_size);
    store_release(top, new_size);
  }

 private:
  __device__ u64 shut_by(u64 at) const {
    for (Wait wait; load_acquire(size) != at;) wait.nap(backoff_ns(wait.naps()));
    return *settled = at;
  }
};

}  // namespace detail
}  // namespace ws
