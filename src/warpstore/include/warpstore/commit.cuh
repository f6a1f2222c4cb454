// A kernel's commit: it sends a partition's changes to the host, which answers once they are on the
// disk. The host side is log/entries.py.
//
// Invariants
// - The first `kept` bytes of a partition are unchanged since the ring buffer last carried them. So
//   its next message needs only the rest, and sending one twice does no harm.
// - Only a partition's owner uses `kept` or sends for it, so its messages are in order. The owner
//   is its one thread, or whoever holds its lock.
// - A group sends for the partitions that it has locked, and unlocks them, before it tries the
// rest.
// - A commit is abandoned only with an error in the log's own record, which is how the host knows
//   to repair the ring buffer. So nothing here reads the launch's stop word.
//
// Pairs
// - The acquire of `commits` pairs with the release by the owner that counted one: its tickets.
//   That owner took the lock after every call that this thread has seen end, or this thread would
//   have seen the count too. So its message covers them, and this thread need not send one.
#pragma once

#include "partition.cuh"
#include "partition_lock.cuh"
#include "ring.cuh"

namespace ws {
namespace detail {

constexpr u64 kShrunk = 1ull << 63;  // set in `kept` after a pop, so that it differs from the size
constexpr u32 kPartitionBits = 28;

struct Partitions {
  PartitionLayout layout;
  u64 count;
  u64 capacity;
  u64* sizes;
  u64* kept;
  u64* tops;  // this and the rest are null unless the log is shared
  u64* stable_sizes;
  u64* commits;  // how often each has been committed

  __device__ bool are_shared() const { return tops; }
  __device__ PartitionLock lock(u64 partition) const {
    return {tops + partition, sizes + partition, stable_sizes + partition, capacity};
  }
};

struct LogState {
  Partitions partitions;
  Faults faults;
  RingBuffer ring;
  // Set while Python writes the file, and while the file or the ring buffer needs a repair. Python
  // holds back launches then, but it cannot hold back a CUDA graph's replays.
  mutable u32 blocked;

  __device__ bool refuses_replay() const {
    if (!load_relaxed(&blocked)) return false;
    faults.report(Cause::kWritesLost);
    return true;
  }
};

// Sends the bytes from `begin` to `end` for each lane that `has` changes.
__device__ inline u64 send_changes(const LogState& log, LaneGroup group, bool has, u64 partition,
                                   u64 begin, u64 end) {
  PartitionData data = log.partitions.layout[partition];
  u64 units = has ? 1 + (end - begin + 15) / 16 : 0;
  return log.ring.send(group, log.faults, units, [=](u64 index) -> u128 {
    if (index == 0) return {begin, (end - begin) << kPartitionBits | partition};
    u64 at = begin + 16 * (index - 1);
    return {data.word_at(at, end) | u64(data.word_at(at + 4, end)) << 32,
            data.word_at(at + 8, end) | u64(data.word_at(at + 12, end)) << 32};
  });
}

// Returns false with an error in the log's record.
__device__ __noinline__ inline bool commit_partition(const LogState& log, u64 partition) {
  const Partitions& all = log.partitions;
  LaneGroup group = LaneGroup::sharing(&log);
  group.sync();
  bool shared = all.are_shared(), due = group.agreeing(partition).leads();
  u64 commits_before = due && shared ? load_acquire(all.commits + partition) : 0;
  u64 ticket = 0;
  for (Wait wait;; wait.sleep(backoff_ns(wait.sleeps()))) {
    if (wait.sleeps() && group.any(log.faults.is_set())) return false;
    bool covered = due && shared && load_acquire(all.commits + partition) != commits_before;
    u64 size = PartitionLock::kLocked;
    if (due && !covered) size = shared ? all.lock(partition).try_lock() : all.sizes[partition];
    bool owns = size != PartitionLock::kLocked;
    u64 kept = owns ? all.kept[partition] : size;
    if (group.any(kept != size)) {
      ticket = send_changes(log, group, kept != size, partition, kept & ~kShrunk, size);
    }
    bool sent = ticket != RingBuffer::kLost;
    if (sent && kept != size) all.kept[partition] = size;
    if (owns && shared) {
      if (sent) add_release(all.commits + partition, 1ull);
      all.lock(partition).unlock(size);
    }
    if (!sent) {
      store_relaxed(&log.blocked, 1u);  // no later message can get past the gap
      return false;
    }
    // Changes that another thread has sent may not be on the disk yet.
    if (group.any(covered || (owns && kept == size))) ticket = log.ring.latest(group);
    due = due && !covered && !owns;
    if (!group.any(due)) break;
  }
  return log.ring.wait_for(group, log.faults, ticket) && !log.faults.is_set();
}

}  // namespace detail
}  // namespace ws
