// The device-side state of an array. The layouts are shared with arrays/paged_file.py.
#pragma once

#include "channel.cuh"
#include "slots.cuh"
#include "zero_copy.cuh"

namespace ws {
namespace detail {

constexpr u32 kCounterStripes = 128;

struct alignas(64) Counters {
  u64 hits, misses, evictions, bytes_read, bytes_written, bytes_zero_copy;
  u64 has_lost_writes;  // in the first stripe only. Kernels set it, and only the host clears it
  u64 signalled_at;     // likewise: when a kernel last told the host of zero-copy reads
};

// All that a hit needs. It travels in the kernel's parameters.
struct Pages {
  const ArrayState* state;
  u32* table;
  Slot* slots;
  char* data;
  Counters* stripes;
  u64 bytes;
  u32 page_shift;
  // The rest belong to one launch, and are not set in an ArrayState.
  u16 writable;
  u16 caller;        // the index of its stop word
  const u64* shape;  // the number of axes, and then their lengths

  __device__ u32 page_bytes() const { return 1u << page_shift; }
  __device__ u32 within_page(u64 offset) const { return u32(offset) & (page_bytes() - 1); }
  __device__ char* slot_data(u32 slot) const { return data + (u64(slot) << page_shift); }
  __device__ u32 bytes_of(u64 page) const {
    return min(u64(page_bytes()), bytes - (page << page_shift));
  }

  // A stripe for each multiprocessor, so that counting does not serialise hits.
  __device__ Counters& counters() const {
    u32 multiprocessor;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(multiprocessor));
    return stripes[multiprocessor % kCounterStripes];
  }

  // Records that an error dropped a write, so that no later flush succeeds.
  __device__ void note_lost_write() const { store_relaxed(&stripes->has_lost_writes, 1ull); }

  __device__ void count_misses(u64 misses, u64 bytes_read) const {
    add_relaxed(&counters().misses, misses);
    add_relaxed(&counters().bytes_read, bytes_read);
  }
};

// What a page fault needs. It is in GPU memory.
struct ArrayState {
  Pages pages;
  Faults faults;
  Service service;
  Clock* clock;
  u64 pin_patience_ns;
  u32 slot_count;
  u32 volume;
  ZeroCopy zero_copy;
  u32 keeps_rows;  // whether gathers may use their row caches

  // Returns the page's address in the OS cache, or null if it is not pinned.
  __device__ const char* pinned_page(u64 page) const {
    return zero_copy.find(page << pages.page_shift, 1);
  }

  __device__ void count_zero_copy(u64 misses, u64 bytes) const {
    pages.count_misses(misses, bytes);
    add_relaxed(&pages.counters().bytes_zero_copy, bytes);
    u64 now = nanoseconds(), *signalled_at = &pages.stripes->signalled_at;
    if (now - load_relaxed(signalled_at) >= zero_copy.signal_period_ns &&
        now - exchange_relaxed(signalled_at, now) >= zero_copy.signal_period_ns) {
      store_to_host(zero_copy.was_read, 1);
    }
  }

  // Returns the most pages that one request can transfer.
  __device__ u32 pages_per_request() const {
    return max(service.staging_bytes >> pages.page_shift, 1u);
  }

  // More channels than slots would only contend for the slots.
  __device__ u32 pick_channel(u32 salt) const {
    return service.pick(min(service.channels, slot_count), salt);
  }

  __device__ Extent extent(u64 offset, u32 bytes, u32 place_bytes) const {
    return {offset, bytes, u16(volume), u16(place_bytes / kStagingUnit)};
  }
};

// A ws::Array of any type, for the package's own kernels.
template <class Void>
struct View {
  static constexpr int __ws_shape = 2;
  using __ws_element = Void;
  Pages pages;
};

// A cached page lookup. It holds no reference, so it is validated at each use.
struct Hint {
  u64 page = ~0ull;
  u64 version = 0;
  u32 slot = kNoSlot;
};

// The results of a round of a page fault, other than a slot.
constexpr u32 kFailed = kNoSlot - 1;
constexpr u32 kTryAgain = kNoSlot;

// The backoff between rounds that made no progress.
class PageWait {
 public:
  // Returns false, with an error recorded, if the group should stop trying.
  [[nodiscard]] __device__ bool pause(const ArrayState& array, LaneGroup group) {
    return !group.any(group.leads() && !pause(array));
  }

  [[nodiscard]] __device__ __noinline__ bool pause(const ArrayState& array) {
    if (!wait_.sleep(backoff_ns(wait_.sleeps()))) return true;
    if (array.faults.giving_up() || array.faults.aborted()) return false;
    u64 loads = load_relaxed(&array.clock->loads);
    u64 hand = load_relaxed(&array.clock->hand);
    if (!wait_.stalled(loads >> 32, u32(loads), array.pin_patience_ns)) {
      hand_ = hand;
      return true;
    }
    // No page has loaded for a long time. Pins are the cause only if the hand keeps finding no
    // victim and there are enough of them: pages that a whole grid keeps using are never idle
    // either.
    if (hand - hand_ < 3ull * array.slot_count) return true;
    if (load_relaxed(&array.clock->pins) < array.slot_count) return true;
    array.faults.give_up(Cause::kAllPinned);
    return false;
  }

 private:
  Wait wait_;
  u64 hand_ = 0;
};

}  // namespace detail
}  // namespace ws
