// Messages of any length from kernels to one host thread, which takes them in order and many at
// once. The host side is service/ring_consumer.py.
//
// A feed is a ring of slots in host memory. A team takes a run of tickets in GPU memory, one for
// each slot that its message fills. The host counts the slots that it is done with.
//
// Invariants
// - Ticket t has slot t % kSlots to itself, from when `done` passes t - kSlots until it is stamped.
// - `done` passes the end of a message only once the host has made it, and all before it, durable.
// - A team that holds tickets waits for nothing but the host, and the host for nothing but the
//   oldest ticket, whose slot is free. So a message may be longer than the ring.
// - A team that gives up leaves a gap, which stops the feed until Python has reset it.
//
// Pairs
// - The host's acquire of a stamp pairs with release_to_host in send(): the slot. Team::sync
//   extends it to the other lanes.
// - acquire_from_host of `done` pairs with the host's release: its reads of the slots. The acquire
//   of the copy pairs with the watcher's release, which passes that on.
// - The acquire of `watched` pairs with the last watcher's release, so the copy never goes back.
#pragma once

#include "backoff.cuh"
#include "faults.cuh"
#include "lanes.cuh"

namespace ws {
namespace detail {

class Feed {
 public:
  static constexpr u64 kLost = ~0ull;

  // Sends `count` units of each lane, which `unit(index)` gives, as one message. It gives the
  // ticket to wait for, or kLost and an error on record.
  template <class Source>
  __device__ u64 send(Team team, const Faults& faults, u64 count, Source unit) const {
    u64 total, own = team.sum_below(count, total), slots = (total + kSlotUnits - 1) / kSlotUnits;
    u64 ticket = team.from_leader(team.leads() ? take_tickets(&counters_->tickets, slots) : 0);
    for (u64 first = 0; first < slots; first += kSlotsAtOnce) {
      u64 end = min(first + kSlotsAtOnce, slots);
      if (ticket + end > kSlots && !reaches(team, faults, ticket + end - kSlots)) return kLost;
      u64 stop = min(own + count, end * kSlotUnits);
      for (u64 at = max(own, first * kSlotUnits); at < stop; ++at) {
        // Relaxed, since only the host orders this after the slot's last use.
        store_relaxed(&units_[(ticket * kSlotUnits + at) % (kSlots * kSlotUnits)], unit(at - own));
      }
      team.sync();
      for (u64 slot = first + team.rank(); slot < end; slot += team.size()) {
        u64 filled = slot + 1 < slots ? kSlotUnits : kEndsMessage | (total - slot * kSlotUnits);
        release_to_host(&stamps_[(ticket + slot) % kSlots], (ticket + slot + 1) << 16 | filled);
      }
    }
    return ticket + slots;
  }

  // The ticket to wait for to cover every message that was sent before this call.
  __device__ u64 latest(Team team) const {
    team.sync();
    return team.from_leader(team.leads() ? load_relaxed(&counters_->tickets) : 0);
  }

  // Waits until the host is done with all slots before `ticket`. False with an error on record.
  __device__ bool reaches(Team team, const Faults& faults, u64 ticket) const {
    bool reached = team.leads() && await(faults, ticket);
    team.sync();
    return team.any(reached);
  }

 private:
  static constexpr u64 kSlots = 1024;
  static constexpr u64 kSlotUnits = 256;
  static constexpr u64 kSlotsAtOnce = 64;
  static constexpr u64 kSlotsPerLook = 256;
  static constexpr u64 kEndsMessage = 1 << 15;
  static constexpr u32 kNapNsPerSlot = 16;
  static constexpr u32 kShortestNapNs = 200;
  static constexpr u32 kLongestNapNs = 100'000;

  struct Replies {
    u64 done;
    u32 pulse;    // odd while the host is at work
    u32 failure;  // a status, after which `done` stands still for good
  };

  struct Counters {  // in GPU memory
    u64 tickets;
    alignas(128) u64 done;  // as the watcher last saw it
    u32 watched;            // a lock
  };

  // Reads of one word of host memory take turns, at about a microsecond each. So one thread
  // watches it, and the others watch that thread's copy, the less often the further back they are.
  __device__ __noinline__ bool await(const Faults& faults, u64 ticket) const {
    for (Wait wait;;) {
      u32 watched = load_relaxed(&counters_->watched);
      u64 done = load_acquire(&counters_->done);
      if (done >= ticket) return true;
      if (!watched && replace_acquire(&counters_->watched, 0, 1)) {
        bool reached = watch(faults, ticket);
        store_release(&counters_->watched, 0);
        return reached;
      }
      u64 nap_ns = max((ticket - done) * kNapNsPerSlot, u64(kShortestNapNs));
      if (wait.nap(min(nap_ns, u64(kLongestNapNs))) && faults.giving_up()) return false;
    }
  }

  __device__ bool watch(const Faults& faults, u64 ticket) const {
    u64 copied = load_relaxed(&counters_->done);
    for (Wait wait;;) {
      u64 done = acquire_from_host(&replies_->done);
      if (done != copied) {
        store_release(&counters_->done, done);
        // With a quick disk, no wait is long enough to look for Ctrl-C.
        if (done / kSlotsPerLook != copied / kSlotsPerLook && faults.aborted()) return false;
        copied = done;
      }
      if (done >= ticket) return true;
      if (!wait.nap(kShortestNapNs)) continue;
      if (u32 status = load_from_host(&replies_->failure)) {
        faults.give_up(Cause::kFileFailed, status);
      } else if (u32 pulse = load_from_host(&replies_->pulse);
                 wait.stalled(pulse, pulse & 1, patience_ns_)) {
        faults.give_up(Cause::kHostSilent);
      }
      if (faults.giving_up() || faults.aborted()) return false;
    }
  }

  Counters* counters_;
  u128* units_;
  u64* stamps_;  // the slot's ticket plus one, over kEndsMessage and its count of units
  const Replies* replies_;
  u64 patience_ns_;
};

}  // namespace detail
}  // namespace ws
