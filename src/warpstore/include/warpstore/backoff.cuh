// Backoff for spin loops, and a timeout that tells slow progress from none.
#pragma once

#include "atomics.cuh"

namespace ws {
namespace detail {

__device__ __forceinline__ u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// A waiter's behaviour depends only on its count of sleeps. The clock decides only when to time
// out, so that a seed of the CPU device repeats its run.
class Wait {
 public:
  __device__ u32 sleeps() const { return sleeps_; }

  // Sleeps. Returns true periodically, when it is time to check for progress.
  __device__ bool sleep(u32 duration_ns) {
    __nanosleep(duration_ns);
    return ++sleeps_ % kSleepsPerCheck == 0;
  }

  // Returns whether `progress` has not changed for `timeout_ns`, with no work under way.
  __device__ bool stalled(u32 progress, bool under_way, u64 timeout_ns) {
    u64 now = nanoseconds();
    bool moved = under_way || progress != progress_ || sleeps_ == kSleepsPerCheck;
    // One long gap may be a stopped process or a debugger, so it cannot use up the timeout.
    stalled_ns_ = moved ? 0 : stalled_ns_ + min(now - checked_at_, timeout_ns / 3);
    progress_ = progress;
    checked_at_ = now;
    return stalled_ns_ >= timeout_ns;
  }

 private:
  static constexpr u32 kSleepsPerCheck = 128;

  u32 sleeps_ = 0;
  u32 progress_ = 0;
  u64 checked_at_ = 0;
  u64 stalled_ns_ = 0;
};

// Returns the sleep for a wait on other warps: a quarter of a microsecond, doubling up to 33.
__device__ __forceinline__ u32 backoff_ns(u32 sleeps) { return 256u << min(sleeps, 7u); }

}  // namespace detail
}  // namespace ws
