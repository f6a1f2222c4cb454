// A container's error record. The host side, which shares these numbers and layouts, is
// runtime/error_record.py.
//
// A failure stops writes to its own container, and all writes of the callers (host threads and CUDA
// graphs) that have launches on that container, since those may have computed on a failed read.
//
// Invariants
// - One thread wins `state` and is the record's only writer until the host clears both, which it
//   does once the launches on the container have ended.
// - Nothing is stopped until the host can see the cause, so no write is dropped in silence.
// - report() returns only once the callers are stopped, also in a thread that did not win. The
//   winner waits for nothing, so that wait ends.
// - `giving_up` is set only after a report, and whoever sees it reports in its own record.
//
// Pairs
// - The host reads the record after `cause`, which pairs with release_to_host in publish().
// - The acquire of `state` in report() pairs with the release in publish(): the stop words.
#pragma once

#include "atomics.cuh"

namespace ws {
namespace detail {

enum class Cause : u32 {
  kAborted = 1,
  kHostSilent,
  kOutOfRange,
  kFileFailed,
  kAllPinned,
  kNoSuchAxis,
  kRowOutOfRange,
  kReadOnly,
  kNoSuchPartition,
  kListFull,
  kNanKey,
  kStagingFull,
  kRowDamaged,
  kAxisOutOfRange,
  kRaised,
  kLossyCast,
  kWritesLost,
};

// The values of a record's state, and of a caller's stop word.
enum : u32 { kSound, kReporting, kFailedState, kClosed };

constexpr u32 kListedCallers = 128;

struct DeviceSignals {  // in host memory
  u32 abort;            // the host's word
  u32 failed;           // some record has news
};

struct FaultFlags {  // in GPU memory
  u32 state;
  u32 giving_up;  // one container's serves all that share a cache
  DeviceSignals* signals;
  u32* stops;  // a word for each caller. The first is never set, and the one before counts failures
};

struct FaultRecord {            // in host memory
  u32 callers[kListedCallers];  // the host's words: indices of stop words, or zero
  u32 stopped[kListedCallers];  // the callers that the failure found there
  u32 cause;
  u32 sequence;
  u64 first, second;
  uint3 block, thread;
  u32 used_after_close;
};

struct Faults {
  FaultFlags* flags;
  FaultRecord* record;
  u32* shared_giving_up;
  const u32* stop;  // the launch's word if this is part of a view, and else the first

  // False if another error is on record, which Python will raise in place of this one.
  __device__ __noinline__ bool report(Cause cause, u64 first = 0, u64 second = 0) const {
    if (!load_relaxed(&flags->state) && replace_acquire(&flags->state, kSound, kReporting)) {
      publish(cause, first, second);
      return true;
    }
    u32 state;
    while ((state = load_acquire(&flags->state)) == kReporting) __nanosleep(1000);
    if (state == kClosed) note_use_after_close();
    return false;
  }

  // For a failure that every other waiter would otherwise have to sit out for itself.
  __device__ void give_up(Cause cause, u64 first = 0) const {
    report(cause, first);
    store_relaxed(shared_giving_up, static_cast<u32>(cause));
  }

  // Whether the container has failed, or the caller is stopped.
  __device__ bool is_set(u32 caller = 0) const {
    u32 state = max(load_relaxed(&flags->state), load_relaxed(stop + caller));
    if (state == kClosed) note_use_after_close();
    return state >= kFailedState;
  }

  __device__ bool giving_up() const {
    u32 cause = load_relaxed(shared_giving_up);
    if (load_relaxed(&flags->state) == kClosed) return note_use_after_close(), true;
    if (cause) report(static_cast<Cause>(cause));
    return cause;
  }

  // Crosses the bus, so it is for waits that have already been long.
  __device__ bool aborted() const {
    if (!load_from_host(&flags->signals->abort)) return false;
    give_up(Cause::kAborted);
    return true;
  }

 private:
  __device__ void publish(Cause cause, u64 first, u64 second) const {
#pragma unroll 8
    for (u32 k = 0; k < kListedCallers; ++k)
      record->stopped[k] = load_from_host(record->callers + k);
    record->sequence = atomicAdd(flags->stops - 1, 1);
    record->first = first;
    record->second = second;
    record->block = blockIdx;
    record->thread = threadIdx;
    release_to_host(&record->cause, static_cast<u32>(cause));
    release_to_host(&flags->signals->failed, 1);
    __threadfence_system();
#pragma unroll 4
    for (u32 k = 0; k < kListedCallers; ++k) {
      if (u32 caller = record->stopped[k]) max_relaxed(flags->stops + caller, kFailedState);
    }
    store_release(&flags->state, kFailedState);
  }

  // Only the replay of a CUDA graph can reach a container that is closed.
  __device__ void note_use_after_close() const {
    store_to_host(&record->used_after_close, 1);
    release_to_host(&flags->signals->failed, 1);
  }
};

}  // namespace detail
}  // namespace ws
