// Requests from kernels to the host's service threads. The host side is service/layout.py.
//
// A channel is a doorbell, a mailbox and two staging areas in host memory, one for each direction,
// and a lock in GPU memory. The GPU has no atomics that are coherent with the CPU's, so each host
// word has one writer.
//
// Invariants
// - The group that holds the lock writes the extents, the outgoing area and the doorbell. The host
//   writes the incoming area, the statuses and the completion, between a doorbell and its answer.
// - A channel has one request at a time. A group that gives up, or does not wait, leaves it
//   `unanswered`, and the next holder waits for that answer before it writes anything.
// - A holder waits for nothing but the host, so waiting for a channel cannot deadlock.
//
// Pairs
// - The host's acquire of the doorbell pairs with release_to_host in post(): extents and data.
// - acquire_from_host of the completion pairs with the host's release: data and statuses.
// - The acquire of the lock pairs with the release in close(): ChannelState, and the last
//   holder's reads of the staging area, which the next doorbell lets the host overwrite.
// The leader makes these accesses, and LaneGroup::sync extends them to the other lanes.
#pragma once

#include "backoff.cuh"
#include "faults.cuh"
#include "lanes.cuh"

namespace ws {
namespace detail {

constexpr u32 kStagingUnit = 16;

// A status is zero, this, or one of io/statuses.py.
constexpr int kStatusAborted = -1;

enum class Request : u32 { kRead, kWrite, kSync, kAdvise };

struct alignas(16) Extent {
  u64 offset;
  u32 bytes;
  u16 volume;
  u16 place;  // in the staging areas, in units
};

struct alignas(128) Mailbox {
  Extent extents[32];
  int statuses[32];
  u64 completion;  // a mask of the failed extents << 32 | the doorbell that is answered
};

// A prefetch that was left for the channel's next holder to finish.
struct Parked {
  const void* owner;  // null if there is none
  u64 epoch;
};

struct alignas(32) ChannelState {
  u32 lock;
  u32 doorbell;  // a sequence number, two bits for the Request, and six that count the extents
  u32 unanswered;
  Parked parked;
};

struct alignas(128) Heartbeat {
  u32 beats;  // odd while the thread is serving a request
};

struct Service {
  ChannelState* states;
  u32* recent_wait_ns;
  u32* doorbells;
  Mailbox* mailboxes;
  Heartbeat* heartbeats;
  char* staging;
  u64 timeout_ns;
  u32 channels;
  u32 channels_per_thread;
  u32 staging_bytes;  // of each area. The outgoing one follows the incoming one
  u32 staging_stride;

  // Returns one of `choices` channels, which are spread over the service threads.
  __device__ u32 pick(u32 choices, u32 salt) const {
    return noise_below(thread_noise(salt), choices) * (channels / choices);
  }
};

class Channel {
 public:
  static constexpr u64 kLost = ~0ull;

  // Tries to lock the channel that the leader names, without waiting.
  __device__ Channel(const Service& service, LaneGroup group, u32 index)
      : service_(service), group_(group), index_(kNone) {
    if (group.leads()) {
      u32* lock = &service.states[index].lock;
      if (!load_relaxed(lock) && replace_acquire(lock, 0, 1)) index_ = index;
    }
    index_ = group.from_leader(index_);
    group.sync();
  }

  __device__ bool is_open() const { return index_ != kNone; }
  __device__ u32 index() const { return index_; }
  __device__ LaneGroup group() const { return group_; }
  __device__ ChannelState& state() const { return service_.states[index_]; }
  __device__ u32 extent_count() const { return state().doorbell % 64; }
  __device__ Extent& extent(u32 rank) const { return service_.mailboxes[index_].extents[rank]; }

  __device__ void close() {
    group_.sync();
    if (group_.leads()) store_release(&state().lock, 0);
    index_ = kNone;
  }

  __device__ char* staged(u32 place_bytes) const {
    return service_.staging + u64(index_) * service_.staging_stride + place_bytes;
  }

  // Returns whether this holder has abandoned a request, so that the host may still use the
  // channel.
  __device__ bool is_lost() const { return group_.any(group_.leads() && state().unanswered); }

  // Returns whether answer() would return at once.
  __device__ bool is_answered() const {
    auto& completion = service_.mailboxes[index_].completion;
    return group_.any(group_.leads() && (!state().unanswered ||
                                         u32(acquire_from_host(&completion)) == state().doorbell));
  }

  // Requests the extent of each lane that `asks`. The last request must have been answered.
  __device__ void post(Request request, bool asks, Extent wanted) const {
    LaneGroup askers = group_.those(asks);
    if (asks) extent(askers.rank()) = wanted;
    group_.sync();
    if (group_.leads()) {
      u32 doorbell = ((state().doorbell >> 8) + 1) << 8 | u32(request) << 6 | askers.size();
      state().doorbell = doorbell, state().unanswered = 1;
      release_to_host(&service_.doorbells[index_], doorbell);
    }
  }

  // Waits for the last request. Returns a mask of its failed extents, or kLost after an error.
  __device__ u64 answer(const Faults& faults, bool just_posted) const {
    u64 failures = group_.leads() ? await(service_, faults, index_, just_posted) : 0;
    group_.sync();
    return group_.from_leader(failures);
  }

  // Posts a request and waits. A lane that `asks` gets false, and an error recorded, on failure.
  [[nodiscard]] __device__ bool exchange(const Faults& faults, Request request, bool asks,
                                         Extent wanted) const {
    if (is_lost()) return false;
    post(request, asks, wanted);
    u64 failures = answer(faults, true);
    u32 rank = group_.those(asks).rank();
    if (!asks || failures == kLost) return false;
    if (!(failures >> rank & 1)) return true;

    int status = service_.mailboxes[index_].statuses[rank];
    if (status == kStatusAborted) {
      faults.give_up(Cause::kAborted);
    } else {
      faults.report(Cause::kFileFailed, status);
    }
    return false;
  }

 private:
  static constexpr u32 kNone = ~0u;
  static constexpr u32 kShortestSleepNs = 500;
  static constexpr u32 kLongestSleepNs = 200'000;

  // Polls share the bus with the data, so the first sleep is half of the recent latency, and each
  // later one a fraction of the time so far.
  __device__ __noinline__ static u64 await(const Service& service, const Faults& faults, u32 index,
                                           bool just_posted) {
    ChannelState* state = &service.states[index];
    const u64* completion = &service.mailboxes[index].completion;
    u32 doorbell = state->doorbell;
    u32 sleep_ns = just_posted ? load_relaxed(service.recent_wait_ns) / 2 : 0;
    u32 waited_ns = 0;
    for (Wait wait;;) {
      bool checks_progress = wait.sleep(sleep_ns);
      waited_ns = min(waited_ns + sleep_ns, 4 * kLongestSleepNs);
      u64 answer = acquire_from_host(completion);
      if (u32(answer) == doorbell) {
        if (just_posted) store_relaxed(service.recent_wait_ns, min(waited_ns, kLongestSleepNs));
        state->unanswered = 0;
        return answer >> 32;
      }
      if (checks_progress) {
        u32 beats = load_from_host(&service.heartbeats[index / service.channels_per_thread].beats);
        bool silent = wait.stalled(beats, beats & 1, service.timeout_ns);
        if (silent) faults.give_up(Cause::kHostSilent);
        if (silent || faults.aborted()) return kLost;
      }
      sleep_ns = max(waited_ns / 4, kShortestSleepNs);
    }
  }

  const Service& service_;
  LaneGroup group_;
  u32 index_;
};

}  // namespace detail
}  // namespace ws
