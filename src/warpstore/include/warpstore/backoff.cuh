// Backing off, and telling a slow partner from one that has stopped.
#pragma once

#include "atomics.cuh"

namespace ws {
namespace detail {

__device__ __forceinline__ u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// What a waiter does depends on its count of naps alone. The clock decides nothing but when to
// fail, so a seed of the CPU device repeats its run.
class Wait {
 public:
  __device__ u32 naps() const { return naps_; }

  // Sleeps. True now and then, when it is time to look for progress.
  __device__ bool nap(u32 duration_ns) {
    __nanosleep(duration_ns);
    return ++naps_ % kNapsPerLook == 0;
  }

  // Whether `progress` has stood still for `patience_ns`, with no work under way.
  __device__ bool stalled(u32 progress, bool under_way, u64 patience_ns) {
    u64 now = nanoseconds();
    bool moved = under_way || progress != progress_ || naps_ == kNapsPerLook;
    // One long gap may be a stopped process or a debugger, so it cannot use up the patience.
    stalled_ns_ = moved ? 0 : stalled_ns_ + min(now - looked_at_, patience_ns / 3);
    progress_ = progress;
    looked_at_ = now;
    return stalled_ns_ >= patience_ns;
  }

 private:
  static constexpr u32 kNapsPerLook = 128;

  u32 naps_ = 0;
  u32 progress_ = 0;
  u64 looked_at_ = 0;
  u64 stalled_ns_ = 0;
};

// For a wait on other warps: from a quarter of a microsecond, doubling up to 33.
__device__ __forceinline__ u32 backoff_ns(u32 naps) { return 256u << min(naps, 7u); }

}  // namespace detail
}  // namespace ws
