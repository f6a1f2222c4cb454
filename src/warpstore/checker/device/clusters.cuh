// The lifetime of a block's shared memory, as the other blocks of its cluster see it.
//
// An access to a peer must happen after that has started, and before its last thread exits.
//
// Invariants
// - A block's last thread stays until every block of the cluster has finished, so no access faults.
//   Meanwhile it passes the cluster's barrier as a thread that has exited would.
// - It checks the Visits only then, when they no longer change.
//
// Pairs
// - The fences around the counts of exits and of finished blocks pair with each other. They order
//   the exit join and the Visits.
#pragma once

#include "lines.cuh"

namespace ws {
namespace detail {
namespace checking {

constexpr u32 kRankShift = 24;  // of an address in `shared::cluster`

// A warp's last accesses to a peer.
struct alignas(16) Visits {
  Pending copy;
  // Those of its highest and its lowest lane, so that one lane's arrival cannot cover both.
  Entry latest[2];

  // Returns what to xor an entry with, so that its maximum has that lane.
  __device__ __forceinline__ static u64 flip(u32 side) {
    return side ? config().thread_bits & ~config().warp_bits : 0;
  }
};

__device__ __forceinline__ void sync_cluster(bool arrives) {
  if (arrives) asm volatile("barrier.cluster.arrive;" ::: "memory");
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

// Records an access to a peer. It is asynchronous if it has a token.
__device__ __noinline__ inline void visit(Self self, u32 rank, Pending access, u64 place) {
  if (!kClusters) return;
  if (!VectorClock(self).of(block_quad(rank)).ceiling) {
    if (thread(self).flags & kMayHaveAcquired) {
      note(kLifetimeUnjudged);
    } else {
      report(self, access.entry, access.entry, place, kBlockNotRunning);
    }
  }
  Visits* visits = in_scratch<Visits>(rank, arena().visits_at) + warp_quad(access.entry);
  if (access.token) return post(&visits->copy, access);
#pragma unroll
  for (u32 side = 0; side < 2; ++side) {
    Entry key = access.entry ^ Visits::flip(side);
    if (load_relaxed(visits->latest + side) < key) atomicMax(visits->latest + side, key);
  }
}

// Waits for the peers, and reports their accesses that may come after this block's exit.
__device__ __forceinline__ void check_visits(Self self) {
  const Thread& me = thread(self);
  ClusterHeader& header = cluster_header();
  acquire(self, join_of(block().rank, kExitJoin, 0), kOrders);
  add_release(&header.finished_blocks, 1);
  u32 steps = counters_of(me.self).cluster_steps;
  while (load_acquire(&header.finished_blocks) < arena().blocks) {
    __nanosleep(200);
    if (load_relaxed(&header.barrier_arrivals) <= (steps + 1) / 2) continue;
    sync_cluster(steps % 2 == 0);
    steps = steps / 2 * 2 + 2;
  }
#pragma unroll 1
  for (u32 step = 0; step < 2 * arena().warp_quads; ++step) {
    Visits* visits = in_scratch<Visits>(block().rank, arena().visits_at) + step / 2;
    Pending copy = step % 2 ? Pending{} : peek(&visits->copy);
    Entry late = load_relaxed(visits->latest + step % 2);
    if (late) late ^= Visits::flip(step % 2);
    // Any arrival after the access keeps the memory alive, a relaxed one too.
    if (!late || (arena().has_relaxed_arrivals ? time_of(late) < bounds_of(self, late).ceiling
                                               : is_known(self, late & ~Entry(kWrites)))) {
      late = is_over(self, copy) ? 0 : copy.entry;
    }
    // Atomics may have ordered them, and the host does not judge exits.
    bool unsure = me.flags & kMayHaveAcquired;
    if (late && unsure) note(kLifetimeUnjudged);
    if (late && !unsure) report(self, late, late, me.shared_place(0), kBlockNotRunning);
  }
}

// Counts a thread's exit. A cluster's last thread gives its slot of the arena back.
__device__ __noinline__ inline void leave_arena(Self self) {
  const Thread& me = thread(self);
  if (kAsync && me.cold().oldest_copy) {
    atomicMax(&block().abandoned_copy, ~(me.cold().oldest_copy / 2));
    announce_copies(me, me.block_floor(), 0);
  }
  bool has_visits = kClusters && arena().is_distributed;
  if (has_visits) publish(self, join_of(block().rank, kExitJoin, 0), kOrders);
  block_fence();
  if (atomicAdd(&block().exits, 1) + 1 < block_threads()) {
    // A lane that returned could wait there for the one that stays.
    if (has_visits) asm volatile("exit;");
    return;
  }
  fence();
  if (has_visits) check_visits(self);
  if (kClusters) fence();
  if (!kClusters || atomicAdd(&cluster_header().departed_blocks, 1) + 1 == arena().blocks) {
    give_slot_back();
  }
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
