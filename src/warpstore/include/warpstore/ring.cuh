// A ring buffer that carries messages of any length from kernels to one host thread, which consumes
// them in order and in batches. The host side is service/ring_consumer.py.
//
// The slots are in host memory. A group takes consecutive tickets from a counter in GPU memory, one
// for each slot that its message fills, and stamps each slot to publish it. The host counts the
// slots that it has consumed in `done`.
//
// Invariants
// - Ticket t has slot t % kSlots to itself, from when `done` passes t - kSlots until it is stamped.
// - `done` passes the end of a message only once the host has made it, and all before it, durable.
// - A group that holds tickets waits for nothing but the host, and the host for nothing but the
//   oldest ticket, whose slot is free. So a message may be longer than the ring.
// - A group that gives up in send() leaves a gap, which stops the ring until Python has reset it.
//
// Pairs
// - The host's acquire of a stamp pairs with release_to_host in send(): the slot. LaneGroup::sync
//   extends it to the other lanes.
// - acquire_from_host of `done` pairs with the host's release: its reads of the slots. The acquire
//   of the copy in GPU memory pairs with the poller's release, which passes that on.
// - The acquire of `poller_lock` pairs with the last poller's release, so the copy never decreases.
#pragma once

#include "backoff.cuh"
#include "faults.cuh"
#include "lanes.cuh"

namespace ws {
namespace detail {

class RingBuffer {
 public:
  static constexpr u64 kLost = ~0ull;

  // Sends `count` units of each lane, which `unit(index)` returns, as one message. Returns the
  // ticket to wait for, or kLost with an error recorded.
  template <class Source>
  __device__ u64 send(LaneGroup group, const Faults& faults, u64 count, Source unit) const {
    u64 total, own = group.sum_below(count, total), slots = (total + kSlotUnits - 1) / kSlotUnits;
    u64 ticket = group.from_leader(group.leads() ? take_tickets(&counters_->tickets, slots) : 0);
    for (u64 first = 0; first < slots; first += kSlotsAtOnce) {
      u64 end = min(first + kSlotsAtOnce, slots);
      if (ticket + end > kSlots && !wait_for(group, faults, ticket + end - kSlots)) return kLost;
      u64 stop = min(own + count, end * kSlotUnits);
      for (u64 at = max(own, first * kSlotUnits); at < stop; ++at) {
        // Relaxed, since only the host orders this after the slot's last use.
        store_relaxed(&units_[(ticket * kSlotUnits + at) % (kSlots * kSlotUnits)], unit(at - own));
      }
      group.sync();
      for (u64 slot = first + group.rank(); slot < end; slot += group.size()) {
        u64 filled = slot + 1 < slots ? kSlotUnits : kEndsMessage | (total - slot * kSlotUnits);
        release_to_host(&stamps_[(ticket + slot) % kSlots], (ticket + slot + 1) << 16 | filled);
      }
    }
    return ticket + slots;
  }

  // Returns the ticket to wait for to cover every message that was sent before this call.
  __device__ u64 latest(LaneGroup group) const {
    group.sync();
    return group.from_leader(group.leads() ? load_relaxed(&counters_->tickets) : 0);
  }

  // Waits until the host has consumed all slots before `ticket`. Returns false after an error.
  __device__ bool wait_for(LaneGroup group, const Faults& faults, u64 ticket) const {
    bool reached = group.leads() && await(faults, ticket);
    group.sync();
    return group.any(reached);
  }

 private:
  static constexpr u64 kSlots = 1024;
  static constexpr u64 kSlotUnits = 256;
  static constexpr u64 kSlotsAtOnce = 64;
  static constexpr u64 kSlotsPerAbortCheck = 256;
  static constexpr u64 kEndsMessage = 1 << 15;
  static constexpr u32 kSleepNsPerSlot = 16;
  static constexpr u32 kShortestSleepNs = 200;
  static constexpr u32 kLongestSleepNs = 100'000;

  struct Replies {
    u64 done;
    u32 heartbeat;  // odd while the host is busy
    u32 failure;    // a status, after which `done` never advances
  };

  struct Counters {  // in GPU memory
    u64 tickets;
    alignas(128) u64 done;  // as the poller last saw it
    u32 poller_lock;
  };

  // The bus serialises reads of one host word, at about a microsecond each. So one thread polls it,
  // and the others poll that thread's copy, less often the further back their tickets are.
  __device__ __noinline__ bool await(const Faults& faults, u64 ticket) const {
    for (Wait wait;;) {
      u32 has_poller = load_relaxed(&counters_->poller_lock);
      u64 done = load_acquire(&counters_->done);
      if (done >= ticket) return true;
      if (!has_poller && replace_acquire(&counters_->poller_lock, 0, 1)) {
        bool reached = poll_host(faults, ticket);
        store_release(&counters_->poller_lock, 0);
        return reached;
      }
      u64 sleep_ns = max((ticket - done) * kSleepNsPerSlot, u64(kShortestSleepNs));
      if (wait.sleep(min(sleep_ns, u64(kLongestSleepNs))) && faults.giving_up()) return false;
    }
  }

  __device__ bool poll_host(const Faults& faults, u64 ticket) const {
    u64 copied = load_relaxed(&counters_->done);
    for (Wait wait;;) {
      u64 done = acquire_from_host(&replies_->done);
      if (done != copied) {
        store_release(&counters_->done, done);
        // With a fast disk, no wait lasts long enough to reach the check for Ctrl-C below.
        if (done / kSlotsPerAbortCheck != copied / kSlotsPerAbortCheck && faults.aborted())
          return false;
        copied = done;
      }
      if (done >= ticket) return true;
      if (!wait.sleep(kShortestSleepNs)) continue;
      if (u32 status = load_from_host(&replies_->failure)) {
        faults.give_up(Cause::kFileFailed, status);
      } else if (u32 heartbeat = load_from_host(&replies_->heartbeat);
                 wait.stalled(heartbeat, heartbeat & 1, timeout_ns_)) {
        faults.give_up(Cause::kHostSilent);
      }
      if (faults.giving_up() || faults.aborted()) return false;
    }
  }

  Counters* counters_;
  u128* units_;
  u64* stamps_;  // (ticket + 1) << 16 | kEndsMessage if it is the last | count of units
  const Replies* replies_;
  u64 timeout_ns_;
};

}  // namespace detail
}  // namespace ws
