// The checks that are copied into the kernel. Each settles the usual case, and gives false for all
// else. Their tags and shifts are constants.
//
// Invariants
// - Each function of the kernel has a copy of its Thread in registers, and loads it again after
//   every call. See rewriting/registers.py.
// - Only pass_quickly() changes the copy alone, and it always raises the floor. A kernel that has
//   it stores such a copy before every call and before leave_block().
// - An access that changes nothing stores nothing, so that the CPU device still sees a spin as one.
//
// Pairs
// - The acquire and the release of a cell's lock in replace_readers() pair with each other, and
//   with the fences around that lock in cells.cuh: the extras.
#pragma once

#include "accesses.cuh"
#include "barriers.cuh"

namespace ws {
namespace detail {
namespace checking {

// The kernel's last parameter, for hooks that are copied into the entry itself.
template <u32 kAt = 0>
__device__ __forceinline__ Config given_config(Config config = {}) {
  if constexpr (kAt == sizeof(Config)) {
    return config;
  } else {
    u64 word;
    asm("ld.param.u64 %0, [__ws_config+%1];" : "=l"(word) : "n"(kAt));
    memcpy(reinterpret_cast<char*>(&config) + kAt, &word, sizeof word);
    return given_config<kAt + sizeof word>(config);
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

// These settle the first access of a granule, and a thread's further ones.
struct Quick {
  Self self;
  u32 tag, thread_shift;

  __device__ __forceinline__ bool begin(Thread& me) const {
    if (tag & kMayStraggle && !(me.flags & kStraggling)) {
      thread(self).flags = me.flags |= kStraggling;
      set_copy_of_thread(me);
    }
    return !(me.flags & (kLastSite | kIrregular));
  }

  __device__ __forceinline__ bool is_own(Entry head, Entry access) const {
    return !((head ^ access) >> thread_shift) && !(head & kSpare);
  }

  // Its own entry at the same time either stands for the access, or gives way to a plain one.
  __device__ __forceinline__ bool stands_for(Entry head, Entry access) const {
    return is_own(head, access) && !(head & kStrength) && (head & kWrites || !(tag & kWrites));
  }

  __device__ __forceinline__ bool gives_way(Entry head, Entry access) const {
    return is_own(head, access) && (tag & kClass) == kWrites;
  }
};

__device__ __forceinline__ bool check_shared_quickly(Quick quick, u32 address, u32 shift) {
  Thread me = copy_of_thread();
  SharedCells cells = load_whole(block().cells);
  u32 index = (address - cells.first) >> shift;
  if (!quick.begin(me) || index >= cells.count) return false;
  Entry* cell = &in_shared<Entry>(cells.heads + index * sizeof(Entry));
  Entry access = me.entry(as_shared(quick.tag)), head = peek(cell);
  if (!me.is_below_floor(head) || head & kCellLocked) {
    if (quick.stands_for(head, access)) return true;
    if (!quick.gives_way(head, access)) return false;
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
  // Many may read one word, and a failed compare-and-swap would have them queue.
  Entry access = me.entry(quick.tag), head = quick.tag & kWrites ? 0 : load_relaxed(cell);
  if (!head) head = atomicCAS(cell, 0, access);
  if (!head || quick.stands_for(head, access)) return true;
  return quick.gives_way(head, access) && atomicCAS(cell, head, access) == head;
}

__device__ __forceinline__ Rest& own_rest(Self self) {
  return rest_of(Thread::rank_at(self), given_config().rest_bytes);
}

// A plain, tight read of shared memory by a thread whose clock is at its warp's floor.
struct WarpRead {
  Entry access;
  u32 time;  // as the high word of an entry
  u32 head, extras;

  __device__ __forceinline__ bool follows(Entry entry) const {
    return !((entry ^ access) & given_config().warp_bits) & u32(entry >> 32) < time;
  }

  // Leaves what check_locked() would after this read and its partner's, if it has one. False unless
  // they follow all the entries, and all but the last are plain reads. It never waits.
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

  // Whether `partner` has entered this read beside its own.
  __device__ __forceinline__ bool was_entered_by(Entry partner) const {
    Entry newest = peek(&in_shared<Entry>(head)) & ~Entry(3 << kExtrasShift);
    Entry first = peek(&in_shared<Entry>(extras));
    return newest == (partner | kSameWarp << kCoverShift) & first == access;
  }
};

// The first read of a word since the warp met. Of the lanes that make it together, two stand for
// all, and the first enters both. The second does not wait: it looks, and else is checked alone.
__device__ __forceinline__ bool read_with_warp(Quick quick, u32 address, u32 shift) {
  Thread me = copy_of_thread();
  SharedCells cells = load_whole(block().cells);
  u32 index = (address - cells.first) >> shift;
  if (!quick.begin(me) || index >= cells.count) return false;
  WarpRead read{me.entry(quick.tag), u32((me.self & ~given_config().thread_bits) >> 32),
                cells.heads + index * 8, cells.heads + cells.count * 8 + index * 16};
  Entry seen = peek(&in_shared<Entry>(read.head));
  Rest& rest = own_rest(quick.self);
  u32 clock = me.self >> given_config().time_shift;
  bool at_floor = clock == peek(&rest.warp_floor) | read.time == me.floor;
  bool is_empty = me.is_below_floor(seen);
  if (!(at_floor & (is_empty | read.follows(seen)) & !(seen & kCellLocked))) {
    return quick.stands_for(seen, read.access);
  }
  Team alike{__match_any_sync(__activemask(), index)};
  u32 rank = alike.rank(), others = alike.mask & ~Team::alone().mask;
  Entry partner = read.access ^ Entry(lane_id() ^ Team{others}.leader()) << quick.thread_shift;
  bool done = rank >= 2;
  if (done) rest.forgotten = clock + 1;
  if (!rank) done = read.replace_readers(seen, is_empty, others ? partner : 0);
  return done | (read.was_entered_by(partner) & rank == 1);
}

// False, on every lane, unless all are there with one clock and have nothing to tell each other.
__device__ __forceinline__ bool meet_quickly(Self self) {
  Thread me = copy_of_thread();
  Config given = given_config();
  u32 time = me.self >> given.time_shift, last = ~0ull >> given.time_shift;
  bool calm = !(me.flags & (given.has_locks ? kPending | kLogged : kPending)) && time < last - 1;
  u64 past = u64(me.flags & (kInformed | kFresh)) << 32 | time;
  if (Team{kWholeWarp}.agreeing(calm ? past : ~u64(lane_id())).mask != kWholeWarp) return false;
  __syncwarp();
  u32 flags = (me.flags & ~kLastSite) | kStalePolls;
  if (flags != me.flags) thread(self).flags = me.flags = flags;
  thread(self).self = me.self += 1ull << given.time_shift;
  set_copy_of_thread(me);
  own_rest(self).warp_floor = time + 1;
  return true;
}

// Where whole barriers are a kernel's only synchronisation, every clock is at the floor.
__device__ __forceinline__ bool pass_quickly(u32 tag, bool aligned, u32 thread_shift) {
  Thread me = copy_of_thread();
  Meeting meeting = load_whole(meeting_of(me));
  u32 tick = 1u << (given_config().time_shift - 32);
  bool diverged = aligned && (u32(meeting.arrival) ^ tag) << (32 - thread_shift) >>
                                 (32 - thread_shift + kSiteShift);
  if (diverged || meeting.flags & ~me.flags || me.floor >= -2 * tick) return false;
  set_copy_of_thread(
      {me.self + (u64(tick) << 32), me.floor + tick, (me.flags ^ kOddMeeting) & ~kStraggling});
  return true;
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
