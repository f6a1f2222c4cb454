// The error record. The host side, which shares these numbers and layouts, is
// runtime/error_record.py.
//
// Invariants
// - One thread wins `taken` and is the record's only writer until the host clears both, which it
//   does when no kernel holds a view. The host reads the rest only after it has seen `cause`.
// - `giving_up` is set only once the record is taken, so no wait gives up in silence.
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

struct FaultFlags {  // in GPU memory
  u32 taken;
  u32 giving_up;
};

struct FaultRecord {  // in host memory
  u32 abort;          // the host's word
  alignas(64) u32 cause;
  u32 subject;
  u64 first, second;
  uint3 block, thread;
};

struct Faults {
  FaultFlags* flags;
  FaultRecord* record;
  u64 subject;

  // False if another error is on record, which Python will raise in place of this one.
  __device__ __noinline__ bool report(Cause cause, u64 first = 0, u64 second = 0) const {
    if (load_relaxed(&flags->taken) || !replace_acquire(&flags->taken, 0, 1)) return false;
    record->subject = subject;
    record->first = first;
    record->second = second;
    record->block = blockIdx;
    record->thread = threadIdx;
    release_to_host(&record->cause, static_cast<u32>(cause));
    return true;
  }

  // For a failure that every other waiter would otherwise have to sit out for itself.
  __device__ void give_up(Cause cause, u64 first = 0) const {
    report(cause, first);
    store_relaxed(&flags->giving_up, 1);
  }

  __device__ bool is_set() const { return load_relaxed(&flags->taken); }

  __device__ bool giving_up() const { return load_relaxed(&flags->giving_up); }

  // Crosses the bus, so it is for waits that have already been long.
  __device__ bool aborted() const {
    if (!load_from_host(&record->abort)) return false;
    give_up(Cause::kAborted);
    return true;
  }
};

}  // namespace detail
}  // namespace ws
