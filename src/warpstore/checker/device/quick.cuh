// The fast paths, which are inlined into the kernel. Each handles the common case, and otherwise
// returns false. Their tags and shifts are constants.
//
// Invariants
// - Each function of the kernel keeps a copy of its Thread in registers, and reloads it after every
//   call. See instrument/registers.py.
// - Only pass_quickly() changes the copy without the original, and it always raises the floor. A
//   kernel that uses it writes such a copy back before every call and before leave_block().
// - An access that changes nothing stores nothing, so the CPU device can still detect a spin loop.
//
// Pairs
// - The acquire and the release of a cell's lock in replace_readers() pair with each other, and
//   with the fences around that lock in cells.cuh. They order the extras.
#pragma once

#include "accesses.cuh"
#include "barriers.cuh"

namespace ws {
namespace detail {
namespace checking {

// Reads the kernel's last parameter. Only for hooks that are inlined into the entry function.
template <u32 kAt = 0>
__device__ __forceinline__ Config param_config(Config config = {}) {
  if constexpr (kAt == sizeof(Config)) {
    return config;
  } else {
    u64 word;
    asm("ld.param.u64 %0, [__ws_config+%1];" : "=l"(word) : "n"(kAt));
    memcpy(reinterpret_cast<char*>(&config) + kAt, &word, sizeof word);
    return param_config<kAt + sizeof word>(config);
  }
}

__device__ __forceinline__ Thread copy_of_thread() {
  Thread me;
  asm volatile(
      "mov.b64 %0, {%%ws_thread0, %%ws_thread1}; "
      "mov.b32 %1, %%ws_thread2; mov.b32 %2, %%ws_thread3;"
      : "=l"(me.self), "=r"(me.floor), "=r"(me.flags));
  return me;
}

__device__ __forceinline__ void set_copy_of_thread(Thread me) {
  asm volatile(
      "mov.b64 {%%ws_thread0, %%ws_thread1}, %0; "
      "mov.b32 %%ws_thread2, %1; mov.b32 %%ws_thread3, %2;" ::"l"(me.self),
      "r"(me.floor), "r"(me.flags));
}

// The fast path for a granule's first access, and for further accesses by the same thread.
struct Quick {
  Self self;
  u32 tag, thread_shift;

  __device__ __forceinline__ bool begin(Thread& me) const {
    if (tag & kMayExitEarly && !(me.flags & kExitPending)) {
      thread(self).flags = me.flags |= kExitPending;
      set_copy_of_thread(me);
    }
    return !(me.flags & (kLastSite | kBlockHasEarlyExit));
  }

  __device__ __forceinline__ bool is_own(Entry head, Entry access) const {
    return !((head ^ access) >> thread_shift) && !(head & kSpare) && !is_async(head | tag);
  }

  // The thread's own entry with the same time either subsumes the access, or is replaced by a plain
  // write.
  __device__ __forceinline__ bool is_subsumed(Entry head, Entry access) const {
    if (is_noncoherent(tag) && head & kWrites) return false;
    return is_own(head, access) && !(head & kStrength) && (head & kWrites || !(tag & kWrites));
  }

  // Plain reads of two warps since the last barrier subsume a third, if the cell holds no more.
  __device__ __forceinline__ bool is_covered(Entry head) const {
    constexpr u32 kTwoReaders = 1 << kExtrasShift | kSameBlock << kCoverShift;
    return !(tag & (kClass | kSyncInBlock)) && (head & (kClass | kSpare)) == kTwoReaders;
  }

  __device__ __forceinline__ bool can_replace(Entry head, Entry access) const {
    return is_own(head, access) && (tag & kClass) == kWrites;
  }
};

__device__ __forceinline__ bool check_shared_quickly(Quick quick, u32 address, u32 shift) {
  Thread me = copy_of_thread();
  SharedCells cells = load_whole(block().cells);
  u32 index = (address - cells.first) >> shift;
  if (!quick.begin(me) || index >= cells.count) return false;
  Entry* cell = shared_heads(cells, 0) + index;
  Entry access = me.entry(as_shared(quick.tag)), head = load_volatile(cell);
  if (!me.has_expired(head) || head & kCellLocked) {
    if (quick.is_subsumed(head, access) || quick.is_covered(head)) return true;
    if (!quick.can_replace(head, access)) return false;
  }
  return atomicCAS(cell, head, access) == head;
}

__device__ __forceinline__ bool check_global_quickly(Quick quick, u64 address, u32 shift,
                                                     Window window) {
  Thread me = copy_of_thread();
  u64 offset = address - window.first;
  if (!quick.begin(me) || offset >= window.bytes) return false;
  Entry* cell = window.heads + (offset >> shift);
  __builtin_assume(__isGlobal(cell));
  // Load first: many threads may read one word, and failing compare-and-swaps would serialise them.
  Entry access = me.entry(quick.tag), head = quick.tag & kWrites ? 0 : load_relaxed(cell);
  if (!head) head = atomicCAS(cell, 0, access);
  if (!head || quick.is_subsumed(head, access)) return true;
  return quick.can_replace(head, access) && atomicCAS(cell, head, access) == head;
}

__device__ __forceinline__ ColdState& own_cold_state(Self self) {
  return cold_state_of(Thread::rank_at(self), param_config().cold_bytes);
}

// A plain read of shared memory that only full barriers can order, by a thread whose clock is at
// its warp's floor.
struct WarpRead {
  Entry access;
  u32 time;  // as the high word of an entry
  u32 head, extras;

  __device__ __forceinline__ bool follows(Entry entry) const {
    return !((entry ^ access) & param_config().warp_bits) & u32(entry >> 32) < time;
  }

  // Updates the cell as check_locked() would for this read and its partner's, if any. Returns false
  // unless they happen after all the entries, and all but the last are plain reads. Never waits.
  __device__ __forceinline__ bool replace_readers(Entry seen, bool is_empty, Entry partner) const {
    Entry found;
    asm volatile("atom.acquire.cta.shared.cas.b64 %0, [%1], %2, %3;"
                 : "=l"(found)
                 : "r"(head), "l"(seen), "l"(seen | kCellLocked)
                 : "memory");
    if (found != seen) return false;
    ulonglong2 held = load_whole(in_shared<ulonglong2>(extras));
    u32 count = extras_of(seen);
    Entry newest = seen & ~Entry(kSpare);
    Entry middle = count > 1 ? held.x : newest, last = count > 1 ? held.y : count ? held.x : newest;
    bool only_reads = !count | !((newest | middle) & kClass);
    bool done = is_empty | (count != kEscalated & only_reads & follows(middle) & follows(last));
    bool keeps = !is_empty & !!(last & kClass);
    u32 spare = (keeps + !!partner) << kExtrasShift | (partner ? kSameWarp << kCoverShift : 0);
    if (done) in_shared<ulonglong2>(extras) = {partner ? partner : last, last};
    asm volatile("st.release.cta.shared.b64 [%0], %1;" ::"r"(head),
                 "l"(done ? access | spare : seen)
                 : "memory");
    return done;
  }

  // Returns whether `partner` has recorded this read along with its own.
  __device__ __forceinline__ bool was_recorded_by(Entry partner) const {
    Entry newest = load_volatile(&in_shared<Entry>(head)) & ~Entry(3 << kExtrasShift);
    Entry first = load_volatile(&in_shared<Entry>(extras));
    return newest == (partner | kSameWarp << kCoverShift) & first == access;
  }
};

// Checks the first read of a word since the last warp sync. Of the lanes that read it together, two
// subsume the rest, and the first records both. The second does not wait: it looks once, and
// otherwise takes the slow path.
__device__ __forceinline__ bool read_with_warp(Quick quick, u32 address, u32 shift) {
  Thread me = copy_of_thread();
  SharedCells cells = load_whole(block().cells);
  u32 index = (address - cells.first) >> shift;
  if (!quick.begin(me) || index >= cells.count) return false;
  WarpRead read{me.entry(quick.tag), u32((me.self & ~param_config().thread_bits) >> 32),
                cells.heads + index * 8, cells.heads + cells.count * 8 + index * 16};
  Entry seen = load_volatile(&in_shared<Entry>(read.head));
  ColdState& cold = own_cold_state(quick.self);
  u32 clock = me.self >> param_config().time_shift;
  bool at_floor = clock == load_volatile(&cold.warp_floor) | read.time == me.floor;
  bool is_empty = me.is_below_floor(seen);
  if (!(at_floor & (is_empty | read.follows(seen)) & !(seen & kCellLocked))) {
    return quick.is_subsumed(seen, read.access);
  }
  LaneGroup alike{__match_any_sync(__activemask(), index)};
  u32 rank = alike.rank(), others = alike.mask & ~LaneGroup::alone().mask;
  Entry partner = read.access ^ Entry(lane_id() ^ LaneGroup{others}.leader()) << quick.thread_shift;
  bool done = rank >= 2;
  if (done) cold.dropped_until = clock + 1;
  if (!rank) done = read.replace_readers(seen, is_empty, others ? partner : 0);
  return done | (read.was_recorded_by(partner) & rank == 1);
}

// Synchronises the whole warp. Returns false on every lane unless all are present, with the same
// clock and no state to exchange.
__device__ __forceinline__ bool sync_warp_quickly(Self self) {
  Thread me = copy_of_thread();
  Config params = param_config();
  u32 time = me.self >> params.time_shift, last = ~0ull >> params.time_shift;
  bool is_simple =
      !(me.flags & (params.has_locks ? kPending | kLogged : kPending)) && time < last - 1;
  u64 history = u64(me.flags & (kMayHaveAcquired | kRecentAcquire)) << 32 | time;
  if (LaneGroup{kWholeWarp}.agreeing(is_simple ? history : ~u64(lane_id())).mask != kWholeWarp)
    return false;
  __syncwarp();
  u32 flags = (me.flags & ~kLastSite) | kStalePolls;
  if (flags != me.flags) thread(self).flags = me.flags = flags;
  thread(self).self = me.self += 1ull << params.time_shift;
  set_copy_of_thread(me);
  own_cold_state(self).warp_floor = time + 1;
  return true;
}

// Passes a barrier in a kernel with no other synchronisation. Unless it commits copies, every clock
// is at the floor.
__device__ __forceinline__ bool pass_quickly(u32 tag, bool aligned, u32 thread_shift) {
  Thread me = copy_of_thread();
  BarrierSlot slot = load_whole(barrier_slot_of(me));
  u32 shift = param_config().time_shift - 32, tick = 1u << shift;
  u32 latest = kAsync ? slot.clock << shift : me.floor;
  bool diverged = aligned && (u32(slot.arrival) ^ tag) << (32 - thread_shift) >>
                                 (32 - thread_shift + kSiteShift);
  if (diverged || slot.flags & ~me.flags || latest >= -2 * tick) return false;
  if (do_keys_wrap(me.floor >> shift, latest + tick >> shift)) return false;
  u32 high = kAsync ? u32(me.self >> 32) % tick | latest + tick : u32(me.self >> 32) + tick;
  set_copy_of_thread(
      {u64(high) << 32 | u32(me.self), latest + tick, (me.flags ^ kOddBarrier) & ~kExitPending});
  return true;
}

__device__ __noinline__ inline void finish_commit(Self self, u32 tag) {
  log_event(self, kGroup, tag, 0, kCommit);
  advance(thread(self), thread(self).clock());
}

// Does what end_group() does for `cp.async`, without a load from the arena.
__device__ __forceinline__ void commit_quickly(Self self, u32 tag) {
  Thread me = copy_of_thread();
  u32 shift = param_config().time_shift, clock = me.self >> shift;
  ColdState& cold = own_cold_state(self);
  u32 index = cold.groups++;
  cold.commits[index % 4] = clock, cold.oldest_copy &= ~1u;
  Ring(self, param_config()).put(index, {clock});
  if (!(me.flags & kUntracked) || clock >= u32(~0ull >> shift) - 1) {
    return finish_commit(self, tag);
  }
  me.self += 1ull << shift;
  set_copy_of_thread(thread(self) = me);
}

// Does what wait_for_groups() does, in a kernel whose commits are all quick.
__device__ __forceinline__ void wait_quickly(Self self, u32 unfinished, u32 tag) {
  Thread me = copy_of_thread();
  ColdState& cold = own_cold_state(self);
  Ring ring(self, param_config());
  u32 count = cold.groups, first = cold.finished_groups;
  if (count - first > unfinished && unfinished < kGroups) {
    u32 end = cold.finished_groups = count - unfinished;
#pragma unroll 1
    for (u32 index = max(first, count - min(count, kGroups)); index < end; ++index) {
      post(&ring.at(index)->done, u32(me.self >> param_config().time_shift));
    }
    u32 until = unfinished < 4 ? cold.commits[(end - 1) % 4] : peek(&ring.at(end - 1)->until);
    finish_copies(cold, until, unfinished);
  }
  if (!(me.flags & kUntracked)) append_event(self, kGroup, tag, 0, unfinished);
}

// Fills the registers of instrument/coarse.py that never change.
__device__ __forceinline__ void find_coarse_cells() {
  Config params = param_config();
  CoarseCell* cells = coarse_cells(params);
  u64 first = kCoarseInArena ? __cvta_generic_to_global(cells) : shared_address(cells);
  asm volatile(
      "mov.b64 %%ws_cells, %0; mov.b64 %%ws_marks, %1; mov.b32 %%ws_last_cell, %2;" ::"l"(first),
      "l"(first + params.coarse_cells * sizeof(CoarseCell)), "r"(params.coarse_cells - 1));
}

// Fills those that change at a barrier. After an early exit, only the slow path can tell.
__device__ __forceinline__ void load_coarse_times(Self self) {
  Thread me = copy_of_thread();
  u32 shift = param_config().time_shift - 32, floor = me.floor >> shift;
  u32 mask = me.flags & kBlockHasEarlyExit ? 0 : ~0u;
  u32 warp_floor = max(load_volatile(&own_cold_state(self).warp_floor), floor);
  asm volatile(
      "mov.b32 %%ws_key, %0; mov.b32 %%ws_block_time, %1; mov.b32 %%ws_warp_time, %2;"
      "mov.b32 %%ws_copy_time, %3;" ::"r"(key_of(floor, Thread::rank_at(self))),
      "r"(me.floor & mask), "r"(warp_floor << shift & mask),
      "r"(kAsync ? me.copy_floor(floor) << shift & mask : 0));
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
