// What a kernel knows of an array. The layouts are shared with arrays/paged_file.py.
#pragma once

#include "channel.cuh"
#include "slots.cuh"

namespace ws {
namespace detail {

constexpr u32 kCounterStripes = 128;

struct alignas(64) Counters {
  u64 hits, misses, evictions, bytes_read, bytes_written;
  // These two are used in the first stripe only.
  u64 has_lost_writes;  // kernels set it, and only the host clears it
  u64 refused_batch;    // the last scatter that its own bad index stopped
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
  const u64* shape;  // after the number of axes

  __device__ u32 page_bytes() const { return 1u << page_shift; }
  __device__ u32 within_page(u64 offset) const { return u32(offset) & (page_bytes() - 1); }
  __device__ char* slot_data(u32 slot) const { return data + (u64(slot) << page_shift); }
  __device__ u32 bytes_of(u64 page) const {
    return min(u64(page_bytes()), bytes - (page << page_shift));
  }

  // A stripe for each multiprocessor, so that counting does not serialise hits.
  __device__ Counters& counters() const {
    u32 multiprocessor;
    asm("mov.u32 %0, %%smid;" : "=r"(multiprocessor));
    return stripes[multiprocessor % kCounterStripes];
  }

  // An error has stopped a write that its caller takes for done, so no later flush may succeed.
  __device__ void note_lost_write() const { store_relaxed(&stripes->has_lost_writes, 1ull); }

  __device__ void count_misses(u64 misses, u64 bytes_read) const {
    add_relaxed(&counters().misses, misses);
    add_relaxed(&counters().bytes_read, bytes_read);
  }
};

// The rest, in GPU memory.
struct ArrayState {
  Pages pages;
  Faults faults;
  Service service;
  Clock* clock;
  u64 pin_patience_ns;
  u32 slot_count;
  u32 volume;

  // The pages of one request.
  __device__ u32 room() const { return max(service.staging_bytes >> pages.page_shift, 1u); }

  // More channels than slots would only fight over the slots.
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

// Where a page was. It holds no reference, so it is checked at each use.
struct Hint {
  u64 page = ~0ull;
  u64 version = 0;
  u32 slot = kNoSlot;
};

// What a round gives a lane, if not a slot.
constexpr u32 kFailed = kNoSlot - 1;
constexpr u32 kTryAgain = kNoSlot;

// The pause between rounds that got nothing.
class PageWait {
 public:
  // False, with an error on record, if the team should stop trying.
  [[nodiscard]] __device__ bool pause(const ArrayState& array, Team team) {
    return !team.any(team.leads() && !pause(array));
  }

  [[nodiscard]] __device__ __noinline__ bool pause(const ArrayState& array) {
    if (!wait_.nap(backoff_ns(wait_.naps()))) return true;
    if (array.faults.giving_up() || array.faults.aborted()) return false;
    u64 loads = load_relaxed(&array.clock->loads);
    u64 hand = load_relaxed(&array.clock->hand);
    if (!wait_.stalled(loads >> 32, u32(loads), array.pin_patience_ns)) {
      hand_ = hand;
      return true;
    }
    // Nothing has loaded for long. The cause is pins only if the hand goes round in vain, and there
    // are enough of them: pages that a whole grid keeps passing through are never idle either.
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
