// Requests from kernels to the host's service threads. The host side is service/layout.py.
//
// A channel is a doorbell, a mailbox and a staging area in host memory, and a lock in GPU memory.
// The GPU has no atomics that are coherent with the CPU's, so each host word has one writer.
//
// Invariants
// - The team that holds the lock writes the extents and the doorbell. The host writes the
//   staging area, the statuses and the completion, and only between a doorbell and its completion.
// - A channel has one request at a time. A team that gives up leaves it `unanswered`, and the
//   next holder waits for that answer before it writes anything.
// - A holder waits for nothing but the host, so waiting for a channel cannot deadlock.
//
// Pairs
// - The host's acquire of the doorbell pairs with release_to_host in exchange(): the extents.
// - acquire_from_host of the completion pairs with the host's release: data and statuses.
// - The acquire of the lock pairs with the release in close(): ChannelState, and the last
//   holder's reads of the staging area, which the next doorbell lets the host overwrite.
// The leader makes these accesses, and Team::sync extends them to the other lanes.
#pragma once

#include "faults.cuh"
#include "lanes.cuh"
#include "waiting.cuh"

namespace ws {
namespace detail {

constexpr u32 kStagingUnit = 16;

// A status is zero, an errno, or one of the negative codes of service/layout.py.
constexpr int kStatusAborted = -1;

struct alignas(16) Extent {
  u64 offset;
  u32 bytes;
  u16 file;
  u16 place;  // in the staging area, in units
};

struct alignas(128) Mailbox {
  Extent extents[32];
  int statuses[32];
  u64 completion;  // the doorbell that is answered, under a mask of the extents that failed
};

struct alignas(32) ChannelState {
  u32 lock;
  u32 doorbell;  // a sequence number, over a byte that counts the extents
  u32 unanswered;
};

struct alignas(128) Pulse {
  u32 beats;  // odd while the thread serves a request
};

struct Service {
  ChannelState* states;
  u32* recent_wait_ns;
  u32* doorbells;
  Mailbox* mailboxes;
  Pulse* pulses;
  char* staging;
  u64 patience_ns;
  u32 channels;
  u32 channels_per_thread;
  u32 staging_bytes;
  u32 staging_stride;
};

class Channel {
 public:
  // Tries one of `choices` channels, which are spread over the service threads. Never waits.
  __device__ Channel(const Service& service, Team team, u32 choices, u32 salt)
      : service_(service), team_(team), index_(kNone) {
    if (team.leads()) {
      u32 index = noise_below(thread_noise(salt), choices) * (service.channels / choices);
      u32* lock = &service.states[index].lock;
      if (!load_relaxed(lock) && replace_acquire(lock, 0, 1)) index_ = index;
    }
    index_ = team.from_leader(index_);
  }

  __device__ bool is_open() const { return index_ != kNone; }

  __device__ void close() const {
    team_.sync();
    if (team_.leads()) store_release(&service_.states[index_].lock, 0);
  }

  __device__ const char* staged(u32 place_bytes) const {
    return service_.staging + u64(index_) * service_.staging_stride + place_bytes;
  }

  // Each lane that `asks` gets its extent staged, or false and an error on record.
  [[nodiscard]] __device__ bool exchange(const Faults& faults, bool asks, Extent extent) const {
    ChannelState* state = &service_.states[index_];
    Mailbox* mailbox = &service_.mailboxes[index_];
    bool ready = team_.leads() && (!state->unanswered || await(service_, faults, index_) != kLost);
    if (!team_.any(ready)) return false;
    team_.sync();

    Team askers = team_.those(asks);
    if (asks) mailbox->extents[askers.rank()] = extent;
    team_.sync();
    u64 failures = 0;
    if (team_.leads()) {
      state->doorbell = ((state->doorbell >> 8) + 1) << 8 | askers.size();
      release_to_host(&service_.doorbells[index_], state->doorbell);
      failures = await(service_, faults, index_);
    }
    team_.sync();
    failures = team_.from_leader(failures);
    if (!asks || failures == kLost) return false;
    if (!(failures >> askers.rank() & 1)) return true;

    int status = mailbox->statuses[askers.rank()];
    if (status == kStatusAborted) {
      faults.give_up(Cause::kAborted);
    } else {
      faults.report(Cause::kReadFailed, extent.offset, status);
    }
    return false;
  }

 private:
  static constexpr u32 kNone = ~0u;
  static constexpr u64 kLost = ~0ull;
  static constexpr u32 kShortestNapNs = 500;
  static constexpr u32 kLongestNapNs = 200'000;

  // The mask of failed extents, or kLost. Polls share the bus with the data, so the first nap is
  // half of what requests have lately taken, and each later one a part of the time so far.
  __device__ __noinline__ static u64 await(const Service& service, const Faults& faults,
                                           u32 index) {
    ChannelState* state = &service.states[index];
    const u64* completion = &service.mailboxes[index].completion;
    u32 doorbell = state->doorbell;
    u32 nap_ns = load_relaxed(service.recent_wait_ns) / 2;
    u32 waited_ns = 0;
    for (Wait wait;;) {
      bool look = wait.nap(nap_ns);
      waited_ns = min(waited_ns + nap_ns, 4 * kLongestNapNs);
      u64 answer = acquire_from_host(completion);
      if (u32(answer) == doorbell) {
        store_relaxed(service.recent_wait_ns, min(waited_ns, kLongestNapNs));
        state->unanswered = 0;
        return answer >> 32;
      }
      if (look) {
        u32 beats = load_from_host(&service.pulses[index / service.channels_per_thread].beats);
        bool silent = wait.stalled(beats, beats & 1, service.patience_ns);
        if (silent) faults.give_up(Cause::kHostSilent);
        if (silent || faults.aborted()) break;
      }
      nap_ns = max(waited_ns / 4, kShortestNapNs);
    }
    state->unanswered = 1;
    return kLost;
  }

  const Service& service_;
  Team team_;
  u32 index_;
};

}  // namespace detail
}  // namespace ws
