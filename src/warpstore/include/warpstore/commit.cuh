// A kernel's commit: what a partition has gained and lost goes to the host, which answers once it
// is on the disk. The host side is log/entries.py.
//
// Invariants
// - The first `kept` bytes of a partition are those that the feed last carried for it. So its next
//   message needs only the rest, and sending one twice does no harm.
// - Only a partition's owner uses `kept` or sends for it, so its messages are in order. That is its
//   one thread, or whoever has shut its gate.
// - A team sends for the gates that it has shut, and opens them, before it tries the others again.
//
// Pairs
// - The acquire of `turns` pairs with the release by the owner that counted a turn: its tickets.
//   That owner shut the gate after every call that this thread has seen end, or this thread would
//   have seen the turn too. So its message covers them, and this thread need not send one.
#pragma once

#include "gate.cuh"
#include "partition.cuh"
#include "ring.cuh"

namespace ws {
namespace detail {

constexpr u64 kShrunk = 1ull << 63;  // in `kept`, which else equals the size if nothing is new
constexpr u32 kPartitionBits = 28;

struct Partitions {
  Stacks stacks;
  u64 count;
  u64 capacity;
  u64* sizes;
  u64* kept;
  u64* tops;  // this and the rest are null unless the log is shared
  u64* settled;
  u64* turns;  // how often each has been committed

  __device__ bool are_shared() const { return tops; }
  __device__ Gate gate(u64 partition) const {
    return {tops + partition, sizes + partition, settled + partition, capacity};
  }
};

struct LogState {
  Partitions partitions;
  Faults faults;
  Feed feed;
};

// Sends the bytes from `begin` to `end` for each lane that `has` news.
__device__ inline u64 send_changes(const LogState& log, Team team, bool has, u64 partition,
                                   u64 begin, u64 end) {
  Stack stack = log.partitions.stacks[partition];
  u64 units = has ? 1 + (end - begin + 15) / 16 : 0;
  return log.feed.send(team, log.faults, units, [=](u64 index) -> u128 {
    if (index == 0) return {begin, (end - begin) << kPartitionBits | partition};
    u64 at = begin + 16 * (index - 1);
    return {stack.word_at(at, end) | u64(stack.word_at(at + 4, end)) << 32,
            stack.word_at(at + 8, end) | u64(stack.word_at(at + 12, end)) << 32};
  });
}

// False with an error on record.
__device__ __noinline__ inline bool commit_partition(const LogState& log, u64 partition) {
  const Partitions& all = log.partitions;
  Team team = Team::sharing(&log);
  team.sync();
  bool shared = all.are_shared(), due = team.agreeing(partition).leads();
  u64 first_turn = due && shared ? load_acquire(all.turns + partition) : 0;
  u64 ticket = 0;
  for (Wait wait;; wait.nap(backoff_ns(wait.naps()))) {
    if (wait.naps() && team.any(log.faults.is_set())) return false;
    bool covered = due && shared && load_acquire(all.turns + partition) != first_turn;
    u64 size = Gate::kShut;
    if (due && !covered) size = shared ? all.gate(partition).try_shut() : all.sizes[partition];
    bool owns = size != Gate::kShut;
    u64 kept = owns ? all.kept[partition] : size;
    if (team.any(kept != size)) {
      ticket = send_changes(log, team, kept != size, partition, kept & ~kShrunk, size);
    }
    bool sent = ticket != Feed::kLost;
    if (sent && kept != size) all.kept[partition] = size;
    if (owns && shared) {
      if (sent) add_release(all.turns + partition, 1ull);
      all.gate(partition).open(size);
    }
    if (!sent) return false;
    // Where another thread has sent the news, it may not be on the disk yet.
    if (team.any(covered || (owns && kept == size))) ticket = log.feed.latest(team);
    due = due && !covered && !owns;
    if (!team.any(due)) break;
  }
  return log.feed.reaches(team, log.faults, ticket) && !log.faults.is_set();
}

}  // namespace detail
}  // namespace ws
