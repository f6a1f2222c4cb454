// The lock of a shared log's partition: appends run concurrently, and all other calls exclusively.
//
// An append adds its length to `top`, which reserves those bytes, and later to `size`. The thread
// whose add takes `top` past the capacity has taken the lock, and owns the partition. Other calls
// make such an add on purpose. Adds to a locked `top` mean nothing, and unlock() overwrites them.
//
// Invariants
// - While unlocked, `top` is the partition's size, and `size` lacks the appends in progress.
// - An append waits for nothing between its two adds, so an owner's wait for them ends.
// - An owner waits for nothing else but the host, and always unlocks. A thread that waits for a
//   lock holds none. So there is no deadlock, within a warp or between warps.
//
// Pairs
// - The acquire of `top` pairs with the release in unlock(): the last owner's reads and writes.
// - The acquire of `size` in wait_for_appends() pairs with the release of each append: its bytes.
#pragma once

#include "backoff.cuh"

namespace ws {
namespace detail {

struct PartitionLock {
  static constexpr u64 kLocked = ~0ull;

  u64* top;
  u64* size;
  u64* stable_size;  // with no append in progress, for when the CPU device stops a kernel
  u64 capacity;

  // Reserves bytes and calls `write(at)` to fill them. Returns false if they do not fit.
  template <class Write>
  __device__ bool append(u64 bytes, Write write) const {
    for (Wait wait;; wait.sleep(backoff_ns(wait.sleeps()))) {
      u64 at = load_relaxed(top);
      if (at > capacity) continue;
      if (bytes > capacity - at) return false;
      if ((at = fetch_add_acquire(top, bytes)) > capacity) continue;
      if (bytes > capacity - at) return unlock(wait_for_appends(at)), false;
      write(at);
      add_release(size, bytes);
      return true;
    }
  }

  // Returns the partition's size at a moment when it is unlocked.
  __device__ u64 read_size() const {
    for (Wait wait;; wait.sleep(backoff_ns(wait.sleeps()))) {
      if (u64 seen = load_acquire(top); seen <= capacity) return seen;
    }
  }

  // Takes the lock and returns the size, or returns kLocked if another thread holds it.
  __device__ u64 try_lock() const {
    u64 at = load_relaxed(top) <= capacity ? fetch_add_acquire(top, capacity + 1) : kLocked;
    return at <= capacity ? wait_for_appends(at) : kLocked;
  }

  __device__ void unlock(u64 new_size) const {
    *stable_size = new_size;
    store_relaxed(size, new_size);
    store_release(top, new_size);
  }

 private:
  __device__ u64 wait_for_appends(u64 at) const {
    for (Wait wait; load_acquire(size) != at;) wait.sleep(backoff_ns(wait.sleeps()));
    return *stable_size = at;
  }
};

}  // namespace detail
}  // namespace ws
