// Barriers with phases: named barriers, mbarriers, and the cluster's barrier.
//
// Each has a shadow that counts as the hardware does, except that a copy's bytes land at its issue.
// That tells an arrival which phase it belongs to. Phases are numbered from 1, and an mbarrier's
// initialisation ends a phase, so a thread whose token is at least a phase knows that it is open.
//
// Invariants
// - A thread counts its arrival, publishes its clock and logs it before it really arrives. So a
//   shadow is never behind its barrier, and is at most one phase ahead.
// - The shadow and the barrier put an arrival in the same phase unless it is not ordered after the
//   arrivals of the phase before, and that is reported.
//
// Pairs
// - An arrival records itself, fences and reads the count again. One that may be early takes its
//   count, fences and reads the records. So at least one of the two sees the other.
// - See also clocks.cuh.
#pragma once

#include "barriers.cuh"
#include "clusters.cuh"

namespace ws {
namespace detail {
namespace checking {

// More qualifiers of an operation, after those in clocks.cuh.
constexpr u32 kMayBeRemote = 2;  // its address has a rank
constexpr u32 kDrops = 4;        // later phases expect fewer arrivals
constexpr u32 kAfterCopies = 8;  // the thread's cp.async complete before it does

// The places of a block's other barriers lie above its shared memory.
constexpr u32 kFirstBarrier = (1u << kBlockPlaceShift) - 32;
constexpr u32 kMbarriers = 128;

// The phase is in the top bits. Below it are the bytes and then the arrivals still to come, each
// with a bias, so that one addition changes both.
struct Count {
  u64 word;

  static constexpr u64 kBias = 1 << 20, kBytes = 1 << 21, kPhase = 1ull << 42;
  static constexpr u64 kNothingLeft = kBias * kBytes + kBias;

  __device__ __forceinline__ u32 phase() const { return word / kPhase; }
  __device__ __forceinline__ bool is_done() const { return word % kPhase == kNothingLeft; }
  __device__ __forceinline__ int arrivals_left() const { return word % kBytes - kBias; }
  __device__ __forceinline__ bool has_too_many() const { return arrivals_left() < 0; }
};

struct alignas(16) MbarrierName {
  u32 offset;  // plus one; zero if this one is free
  u32 token, first_phase, expected;
};

struct alignas(16) Mbarrier {
  MbarrierName name;
  Count count;
  Entry initialization;
  // For an even and an odd phase: the arrival with the latest time, and one of another thread.
  Entry latest[2], other[2];
  u32 last_copy_phase;
};

// A block's counts of arrivals at its named barriers follow its mbarriers.
__device__ __forceinline__ Mbarrier* mbarriers_of(u32 rank) {
  return in_scratch<Mbarrier>(rank, arena().mbarriers_at);
}

struct MbarrierView {
  Mbarrier* state;
  MbarrierName name;
  u32 rank;
  u64 place;

  __device__ __forceinline__ uint4* join(u32 phase) const {
    return join_of(rank, kFirstWarpJoin + arena().warps + (state - mbarriers_of(rank)), phase);
  }
};

__device__ __forceinline__ u32 rank_at(u32 address, u32 form) {
  return kClusters && form & kMayBeRemote ? address >> kRankShift : block().rank;
}

// Finds or adds an mbarrier in its block's hash table. The state is null if there is no room.
__device__ __forceinline__ MbarrierView find_mbarrier(Self self, u32 address, u32 form) {
  u32 rank = rank_at(address, form), key = address % (1u << kBlockPlaceShift) + 1;
#pragma unroll 1
  for (u32 probe = 0; probe < kMbarriers && rank < arena().blocks; ++probe) {
    Mbarrier* state = mbarriers_of(rank) + (key / 8 + probe) % kMbarriers;
    MbarrierName name = peek(&state->name);
    if (!name.offset) name.offset = atomicCAS(&state->name.offset, 0, key);
    if (!name.offset || name.offset == key) {
      return {state, name, rank, thread(self).cluster_place(rank, address)};
    }
  }
  note(rank < arena().blocks ? kMbarriersFull : kSharedOutOfBounds);
  return {};
}

__device__ __forceinline__ void initialize_mbarrier(Self self, u32 address, u32 count, u32 tag) {
  MbarrierView barrier = find_mbarrier(self, address, 0);
  if (!barrier.state) return;
  Mbarrier& state = *barrier.state;
  Entry entry = thread(self).entry(tag);
  u32 token = barrier.name.token, phase = Count{load_relaxed(&state.count.word)}.phase() + 1;
#pragma unroll 1
  for (u32 parity = 0; token && parity < 2; ++parity) {
    if (Entry last = load_relaxed(&state.latest[parity]);
        last && !thread(self).follows_issue(last, distance(last, entry))) {
      suspect(self, last, entry, barrier.place);
    }
  }
  if (!token) {
    u32 number = atomicAdd(&cluster_header().mbarriers, 1) + 1;
    if (number >= arena().dimensions) return note(kMbarriersFull);
    token = cluster_token() + number;
    uint4* joins = barrier.join(0);
#pragma unroll 4
    for (u32 quad = 0; quad < 2 * arena().quads; ++quad) joins[quad] = {};
  }
  store_relaxed(&state.count.word, phase * Count::kPhase + Count::kNothingLeft + count);
  store_relaxed(&state.initialization, entry);
  cluster_fence();
  post(&state.name, {address % (1u << kBlockPlaceShift) + 1, token, phase, count});
  cluster_fence();
  if (Entry early = barrier.name.token ? 0 : load_relaxed(&state.latest[0]); early) {
    report(self, early, entry, barrier.place);
  }
  learn(self, token, phase);
}

// Reports a use that its initialisation does not happen before. Returns whether that has run.
__device__ __forceinline__ bool is_initialized(Self self, MbarrierView& barrier, u32 tag) {
  if (!barrier.state) return false;
  Entry entry = thread(self).entry(tag);
  if (!barrier.name.token) {
    store_relaxed(&barrier.state->latest[0], entry);
    cluster_fence();
    barrier.name = peek(&barrier.state->name);
    if (!barrier.name.token) return false;
  }
  if (VectorClock(self).token(barrier.name.token) < barrier.name.first_phase) {
    Entry initialization = load_relaxed(&barrier.state->initialization);
    if (!thread(self).follows_issue(initialization, distance(initialization, entry))) {
      suspect(self, initialization, entry, barrier.place);
    }
    learn(self, barrier.name.token, barrier.name.first_phase);
  }
  return true;
}

// Counts arrivals and bytes to expect, and returns the count just after them.
__device__ __forceinline__ Count count_at(MbarrierView barrier, u32 arrivals, int bytes) {
  u64 change = u64((long long)bytes) * Count::kBytes - arrivals;
  Count count{take_tickets(&barrier.state->count.word, change) + change};
  if (change && count.is_done()) {
    add_relaxed(&barrier.state->count.word, Count::kPhase + peek(&barrier.state->name.expected));
  }
  return count;
}

// Publishes the thread's arrival, by itself or with the rest of its warp.
__device__ __noinline__ inline void release_at(Self self, uint4* join, u32 token, u32 phase,
                                               u32 form) {
  Thread& me = thread(self);
  LaneGroup alike =
      LaneGroup{__activemask()}.agreeing(reinterpret_cast<u64>(join) + (form & kOrders));
  u32 floor = 0, ceiling = me.clock() + 1;
  if (alike.mask == kWholeWarp) {
    floor = ceiling;
#pragma unroll
    for (u32 lanes = 16; lanes; lanes /= 2) {
      floor = min(floor, __shfl_xor_sync(kWholeWarp, floor, lanes));
      ceiling = max(ceiling, __shfl_xor_sync(kWholeWarp, ceiling, lanes));
    }
  }
  if (!floor || alike.leads()) publish_own(me, join, form, floor, ceiling);
  if (form & kOrders) record_arrival(me, token, phase);
  publish(self, join, form);
  cluster_fence();
}

// Reports an arrival that could as well have been counted in the phase before its own.
__device__ __forceinline__ void check_count(Self self, MbarrierView barrier, Count count, u32 tag) {
  const Thread& me = thread(self);
  u32 phase = count.phase();
  Entry entry = me.entry(tag);
  if (count.has_too_many()) ++phase;
  if (VectorClock(self).token(barrier.name.token) < phase) {
    cluster_fence();
    Entry earlier = load_relaxed(&barrier.state->other[(phase - 1) % 2]);
    if (!earlier || me.follows_issue(earlier, distance(earlier, entry))) {
      earlier = load_relaxed(&barrier.state->latest[(phase - 1) % 2]);
    }
    if (!earlier) earlier = entry;
    if (count.has_too_many()) {
      report(self, earlier, entry, barrier.place);
    } else if (!me.follows_issue(earlier, distance(earlier, entry))) {
      suspect(self, earlier, entry, barrier.place);
    } else if (peek(&barrier.state->last_copy_phase) == phase - 1 &&
               !(me.flags & kMayHaveAcquired)) {
      report(self, earlier, entry, barrier.place, kNoWait);
    }
  }
  if (Entry old = atomicMax(&barrier.state->latest[phase % 2], entry);
      old && distance(old, entry)) {
    store_relaxed(&barrier.state->other[phase % 2], min(old, entry));
  }
}

// Reports an arrival at the next phase that has overtaken this one, and so may not have seen it.
__device__ __forceinline__ void check_overtaking(Self self, MbarrierView barrier, u32 phase,
                                                 u32 tag) {
  Count now{load_relaxed(&barrier.state->count.word)};
  if (now.phase() == phase) return;
  if (now.phase() == phase + 1 && now.arrivals_left() >= int(peek(&barrier.state->name.expected)))
    return;
  Entry entry = thread(self).entry(tag), other = load_relaxed(&barrier.state->latest[~phase % 2]);
  report(self, entry, other ? other : entry, barrier.place);
}

// Checks any operation that changes an mbarrier's count, but a copy's.
__device__ __forceinline__ void update_mbarrier(Self self, u32 address, u32 arrivals, int bytes,
                                                u32 form, u32 tag) {
  Thread& me = thread(self);
  MbarrierView barrier = find_mbarrier(self, address, form);
  if (!is_initialized(self, barrier, tag)) return;
  if (barrier.rank != block().rank) visit(self, barrier.rank, {me.entry(tag)}, barrier.place);
  if (form & kDrops) {
    atomicSub(&barrier.state->name.expected, arrivals);
    cluster_fence();
  }
  Count count = count_at(barrier, arrivals, bytes);
  u32 phase = count.phase(), token = barrier.name.token;
  if (arrivals) {
    check_count(self, barrier, count, tag);
    release_at(self, barrier.join(phase), token, phase, form);
    check_overtaking(self, barrier, phase, tag);
  }
  if (form & kAfterCopies) {
    log_event(self, kSignal, tag, barrier.place, phase);
    end_group(self, kCopies, token | (arrivals ? 0 : kNotCounted), phase);
    cluster_fence();
  } else if (arrivals) {
    log_event(self, kArrive, tag, barrier.place, phase);
    advance(me, me.clock());
    me.change(kStalePolls, kLastSite);
  }
}

// Counts a copy's bytes, and returns the phase that they complete. Its token is zero if unknown.
__device__ __forceinline__ Pending signal_mbarrier(Self self, u32 address, u32 bytes, u32 tag) {
  MbarrierView barrier = find_mbarrier(self, address, kMayBeRemote);
  if (!is_initialized(self, barrier, tag)) return {};
  u32 phase = count_at(barrier, 0, -bytes).phase();
  // The phase before expected too few bytes, and ends with whichever copy lands first.
  if (VectorClock(self).token(barrier.name.token) < phase &&
      peek(&barrier.state->last_copy_phase) == phase - 1 &&
      !(thread(self).flags & kMayHaveAcquired)) {
    report(self, thread(self).entry(tag), thread(self).entry(tag), barrier.place, kNoWait);
  }
  post(&barrier.state->last_copy_phase, phase);
  Pending copy{thread(self).entry(tag), barrier.name.token, phase};
  if (barrier.rank != block().rank) {
    visit(self, barrier.rank, copy, barrier.place);
    // A peer learns only through this copy that the phases which its issuer waited for are over.
    publish(self, barrier.join(phase), 0);
  }
  log_event(self, kSignal, tag, barrier.place, phase);
  if (phase == barrier.name.first_phase) copy.entry |= kFirstPhase;
  return copy;
}

constexpr u32 kOwnPhase = 2;  // in place of a parity: the phase of the thread's last arrival

// Acquires the phase whose end a wait has seen.
__device__ __forceinline__ void pass_mbarrier(Self self, u32 address, u32 parity, u32 form,
                                              u32 tag) {
  const Thread& me = thread(self);
  MbarrierView barrier = find_mbarrier(self, address, 0);
  if (!is_initialized(self, barrier, tag)) return;
  if (!(form & kOrders) || kClusters) cluster_fence();
  u32 open = Count{load_relaxed(&barrier.state->count.word)}.phase(), token = barrier.name.token;
  if (parity != kOwnPhase) {
    open -= (open - barrier.name.first_phase) % 2 == parity;
  } else if (Arrival own = peek(arrival_of(me.self, token));
             own.generation == block().generation && own.phase >= VectorClock(self).token(token)) {
    open = min(open, own.phase + 1);
  }
  if (open <= barrier.name.first_phase) return;
  acquire(self, barrier.join(open - 1), form);
  learn(self, token, open);
  log_event(self, kDepart, tag, barrier.place, open - 1);
}

// Arrives at a named barrier, which counts whole warps. Returns the phase. A whole warp that
// `waits` there passes a warp barrier on each side of it, so that one lane can log for all.
__device__ __forceinline__ u32 arrive_at_named(Self self, u32 barrier, u32 expected, bool waits,
                                               u32 tag) {
  Thread& me = thread(self);
  log_pending(self);
  LaneGroup team = LaneGroup{kWholeWarp}.those(true);
  u32 time = merge_clocks(me, team), phase = 0;
  // The host judges a warp that has lost lanes.
  bool is_whole = team.mask == lanes_of_warp(me);
  if (!is_whole) defer_to_host(self);
  if (is_whole && waits) me.cold().warp_floor = time;
  if (team.leads()) {
    u32* count = reinterpret_cast<u32*>(mbarriers_of(block().rank) + kMbarriers) + barrier;
    u32 before = atomicAdd(count, 1);
    if ((before % 64 + 1) * 32 >= expected) add_relaxed(count, 63 - before % 64);
    phase = before / 64;
    publish_own(me, join_of(block().rank, barrier, phase), kOrders, is_whole ? time : 0, time);
  }
  phase = team.from_leader(phase);
  publish(self, join_of(block().rank, barrier, phase), kOrders);
  if (team.leads() || !(is_whole && waits)) {
    log_event(self, kArrive, tag, me.shared_place(kFirstBarrier + barrier), phase);
  }
  advance(me, time);
  me.change(kStalePolls, kLastSite);
  block_fence();
  team.sync();
  return phase;
}

__device__ __forceinline__ void pass_named(Self self, u32 barrier, u32 phase, u32 tag) {
  Thread& me = thread(self);
  acquire(self, join_of(block().rank, barrier, phase), kOrders);
  LaneGroup team = LaneGroup{kWholeWarp}.those(true);
  bool is_whole = team.mask == lanes_of_warp(me);
  if (team.leads() || !is_whole) {
    log_event(self, kDepart, tag, me.shared_place(kFirstBarrier + barrier), phase);
  }
  team.sync();
  if (is_whole) me.cold().warp_floor = me.clock();
  me.change(0, kNewToWarp);
}

__device__ __forceinline__ void arrive_at_cluster(Self self, u32 form, u32 tag) {
  Thread& me = thread(self);
  u32 phase = counters_of(me.self).cluster_steps++ / 2 + 1;
  if (kClusters)
    raise(&cluster_header().barrier_arrivals, peek(&cluster_header().barrier_arrivals), phase);
  release_at(self, join_of(0, kClusterJoin, phase), cluster_token(), phase, form);
  log_event(self, kArrive, tag, me.cluster_place(0, kFirstBarrier + kClusterJoin), phase);
  advance(me, me.clock());
  me.change(kStalePolls, kLastSite);
}

__device__ __forceinline__ void pass_cluster(Self self, u32 tag) {
  const Thread& me = thread(self);
  u32 phase = counters_of(me.self).cluster_steps++ / 2 + 1;
  acquire(self, join_of(0, kClusterJoin, phase), kOrders);
  learn(self, cluster_token(), phase + 1);
  log_event(self, kDepart, tag, me.cluster_place(0, kFirstBarrier + kClusterJoin), phase);
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
