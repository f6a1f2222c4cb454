// The checker's state for an access, a thread and a block. The host side is checker/layout.py.
//
// Time is a Lamport clock that starts at 1 and advances at each synchronisation. Threads leave a
// barrier with one common time, their floor: an access with a time below the floor happened before
// the barrier.
//
// A block's state is in dynamic shared memory, after the kernel's own:
//   the kernel's bytes | cells | coarse cells | ColdState per thread | Thread per thread | Block
// Where there is no room, the cells move to the arena, and then the threads' state too.
//
// Lanes wait for each other only where the kernel itself does. A mask from `activemask` is used at
// once, never after code that can yield: ptxas takes its lanes to be converged still.
#pragma once

#include <warpstore/lanes.cuh>

extern __shared__ __align__(16) char __ws_shared_memory[];

namespace ws {
namespace detail {
namespace checking {

// The hooks are compiled for each set of features that a kernel needs. See layout.Feature.
constexpr bool kAsync = WS_FEATURES & 1, kPhases = WS_FEATURES & 2, kClusters = WS_FEATURES & 4;
constexpr bool kCellsInArena = WS_FEATURES & 8, kThreadsInArena = WS_FEATURES & 16;
constexpr bool kHasArena = WS_FEATURES & ~(32 | 128), kCoarseCells = WS_FEATURES & 32;
constexpr bool kCoarseInArena = WS_FEATURES & 64, kCoarseReaders = WS_FEATURES & 128;

// A shadow entry: one access in one word. From the top: time, block, thread, site, traits, and five
// spare bits.
using Entry = u64;
constexpr u32 kSpare = 31;
constexpr u32 kClassShift = 5;
constexpr u32 kWrites = 1 << 5;
constexpr u32 kStrength = 3 << 6;  // zero for a plain access
constexpr u32 kVolatile = 1 << 6, kBlockAtomic = 2 << 6, kWideAtomic = 3 << 6;
constexpr u32 kClass = kWrites | kStrength;
// Something other than a full barrier may order the access before another thread's: in the same
// block, or in another.
constexpr u32 kSyncInBlock = 1 << 8, kSyncAcrossBlocks = 1 << 9;
// How an asynchronous access completes, or zero. Its entry has the time of its issue.
constexpr u32 kQueueShift = 10, kQueue = 3 << kQueueShift;
enum Queue : u32 { kCopies = 1, kBulk, kSignalled };
// One bit has a meaning for each of three classes: a narrow atomic covers its cluster, a plain read
// is `ld.global.nc`, and a copy signals the first phase of its mbarrier.
constexpr u32 kClusterScope = 1 << 12, kNoncoherent = kClusterScope, kFirstPhase = kClusterScope;
constexpr u32 kSiteShift = 13;

// A tag is the part of an entry that is known at instrumentation time, with these in the spare
// bits.
constexpr u32 kMayExitEarly = 1, kCheckedInGlobal = 2, kCheckedInShared = 4, kCheckedInArray = 8;
constexpr u32 kMayBeOnElement = 16;  // see elements.cuh
// With kCheckedInShared, this bit says instead that it is an atomic which no thread reads.
constexpr u32 kIsUntrackedAtomic = kCheckedInArray;

// A place is an address tagged with its space: a byte of global memory, of one block's shared
// memory, or of one array.
constexpr u32 kSpaceShift = 50, kBlockPlaceShift = 18, kArrayPlaceShift = 44;
enum Space : u32 { kGlobal, kShared, kArray };
constexpr u64 kWithinSpace = (1ull << kSpaceShift) - 1;

enum Distance : u32 { kSameThread, kSameWarp, kSameBlock, kOtherBlock };

struct Header;
struct Mirror;
struct Record;

// An allocation whose shadow cells are contiguous, so that finding one needs no page table.
struct Window {
  u64 first, bytes;
  Entry* heads;
};
constexpr u32 kWindows = 4;

// Global memory that a cluster has while it runs. The host side is checker/arena.py.
struct Arena {
  char *zeroed, *scratch;
  u32* free_slots;
  u32 slots, zeroed_bytes, scratch_bytes;  // the bytes are for each block
  // Where a block's parts start in its zeroed bytes, and in its scratch bytes.
  u32 lines_at, readers_at, chunks_at;
  u32 products_at, extras_at, counters_at, rings_at, clocks_at, mbarriers_at, joins_at, arrivals_at,
      visits_at;
  u16 warp_quads, quads, dimensions, line_bytes, reader_warps;
  u8 blocks, warps;
  bool has_wide_accesses, is_distributed;
  bool has_narrow_mbarriers;  // an mbarrier operation's scope is less than the cluster
  bool has_relaxed_mbarriers, has_relaxed_arrivals;
  bool has_fenced_barriers;  // fences may make a barrier order more than its qualifiers say
};

struct Config {
  Window windows[kWindows];
  Arena arena;
  // Masks of an entry, each within the previous one.
  u64 thread_bits, warp_bits, block_bits, cluster_bits;
  Header* header;
  Mirror* mirror;
  Record* log;
  u64* page_table;
  Entry* heads;
  Entry* extras;
  u32 page_table_mask, first_page, pages;
  u32 log_capacity, tracked_events;
  u32 nonce;
  u32 shared_cells, own_dynamic_bytes;
  u32 coarse_cells, coarse_offset;  // they start this far below the Block
  u8 thread_shift, block_shift, time_shift;
  u8 granule_shift[3], coarse_shift;
  u8 cold_bytes;
  bool has_locks, keeps_sites;
  bool releases;  // the kernel has a release and an acquire, so every event matters
};

// What the threads that arrive at a barrier publish to those that leave it.
struct alignas(16) BarrierSlot {
  Entry arrival;
  u32 clock, flags;
};

// The shadow cells of shared memory, and the range of the kernel's addresses that they cover.
struct alignas(16) SharedCells {
  u32 heads, count, first, end;
};

struct alignas(16) Block {
  Config config;
  u32 first_flags;                // the initial flags of its threads
  u32 has_exited_lanes;           // a lane with a dropped access exited before its warp's sync
  u32 skips_shared, clean_exits;  // see symmetry.cuh
  SharedCells cells;
  BarrierSlot barrier_slots[2];  // double-buffered: one is read while the next fills
  u32 copies_at_barrier[2];      // for each barrier slot; see announce_copies()
  u32 learned_at_barrier[2];  // the floor before it, if a thread has joined its vector clock there
  u32 abandoned_copy;         // the complement of the oldest copy that no thread will wait for
  u32 exits;
  u32 line_bias;           // a copy of its cluster's
  u32 generation;          // tells what the cluster writes in scratch memory from what was there
  char *zeroed, *scratch;  // the cluster's first block's part of the arena
  u32 slot, rank;
};

__device__ __forceinline__ u32 shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

template <class Value>
__device__ __forceinline__ Value& in_shared(u32 address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

__device__ __forceinline__ u32 block_address() {
  u32 bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  return shared_address(__ws_shared_memory) + bytes - sizeof(Block);
}

__device__ __forceinline__ Block& block() { return in_shared<Block>(block_address()); }
__device__ __forceinline__ const Config& config() { return block().config; }

// The threads' state lies below this address, which in_state() takes.
__device__ __forceinline__ u32 state_end() {
  return kThreadsInArena ? 128 * block_threads() : block_address();
}

template <class Value>
__device__ __forceinline__ Value& in_state(u32 address) {
  if (!kThreadsInArena) return in_shared<Value>(address);
  u64 offset = u64(block().rank) * config().arena.scratch_bytes + address;
  return *reinterpret_cast<Value*>(block().scratch + offset);
}

__device__ __forceinline__ u32 time_of(Entry entry) { return entry >> config().time_shift; }
__device__ __forceinline__ u32 last_time() { return time_of(~0ull); }

__device__ __forceinline__ u32 site_of(Entry entry) {
  return (u32(entry) & ((1u << config().thread_shift) - 1)) >> kSiteShift;
}

__device__ __forceinline__ u32 rank_of(Entry entry) {
  return (entry & config().thread_bits & ~config().block_bits) >> config().thread_shift;
}

__device__ __forceinline__ Entry at_time(Entry entry, u32 time) {
  return (entry & ~(~0ull << config().time_shift)) | u64(time) << config().time_shift;
}

// Returns the rank of the entry's block in its cluster.
__device__ __forceinline__ u32 block_rank_of(Entry entry) {
  const Config& c = config();
  return kClusters ? (entry & c.block_bits & ~c.cluster_bits) >> c.block_shift : 0;
}

__device__ __forceinline__ bool share_cluster(Entry a, Entry b) {
  return !((a ^ b) & config().cluster_bits);
}

__device__ __forceinline__ bool is_async(Entry entry) { return kAsync && entry & kQueue; }

// Returns the tag for shared memory, where an atomic that covers the cluster covers every thread.
__device__ __forceinline__ u32 as_shared(u32 tag) {
  return tag & kBlockAtomic && (!kClusters || tag & kClusterScope) ? tag | kWideAtomic : tag;
}

__device__ __forceinline__ bool is_noncoherent(Entry entry) {
  return (entry & (kClass | kQueue | kNoncoherent)) == kNoncoherent;
}

__device__ __forceinline__ Distance distance(Entry a, Entry b) {
  const Config& c = config();
  Entry diff = a ^ b;
  return Distance(!!(diff & c.thread_bits) + !!(diff & c.warp_bits) + !!(diff & c.block_bits));
}

enum Flag : u32 {
  kOddBarrier = 1,
  kMayHaveAcquired = 2,     // something other than full barriers may have ordered it
  kRecentAcquire = 4,       // and that was since the last full barrier
  kLogged = 8,              // it has logged a write since the last barrier
  kExitPending = 16,        // it has made an access after which it may exit
  kBlockHasEarlyExit = 32,  // a thread made an access and exited before a barrier
  kUntracked = 64,          // the log takes no more events
  kAccessLogFull = 128,     // the log takes no more accesses
  kPending = 256,           // its last poll is not in the log yet
  kStalePoll = 512,         // a bit per poll: it has synchronised since checking it
  kStalePolls = 3 * kStalePoll,
  kExitNotLogged = 2048,  // it has exited early, and the log does not say so yet
  kExited = 4096,         // it has exited
  // Its vector clock has changed since its last sync of the whole warp, and of the whole block.
  kNewToWarp = 8192,
  kNewToBlock = 16384,
  kLastSite = ~0u << 15,  // its last fence or poll, if it has done nothing since
};

__device__ __forceinline__ u32 as_last_site(u32 tag) { return tag >> kSiteShift << 15; }

// The rarely used state of a thread. Only that thread writes it, except for `dropped_until`. In a
// kernel that synchronises only at full barriers, all threads share one.
struct ColdState {
  u32 warp_floor;        // the effective floor is at least the block's
  u32 team, team_floor;  // the mask and time of its last partial warp sync
  u32 dropped_until;     // 1 + the time of its last access that other entries subsume
  // The remaining fields exist only in a kernel with tracked atomics or asynchronous accesses.
  union {
    struct {
      u64 poll_place;
      u32 poll_tag, poll_stripe;
      u32 polls[2];  // hashes of its last two polls and of what they saw
    };
    // In a kernel with no atomics to poll: the groups that it has committed and waited for, and the
    // times of the last few. See quick.cuh.
    struct {
      u32 groups, finished_groups, commits[4];
    };
  };
  u32 spins;
  u32 oldest_copy;  // see completion.cuh
};

__device__ __forceinline__ u32 cold_address(u32 rank, u32 cold_bytes) {
  return state_end() - 16 * block_threads() - sizeof(ColdState) - rank * cold_bytes;
}

__device__ __forceinline__ ColdState& cold_state_of(u32 rank,
                                                    u32 cold_bytes = config().cold_bytes) {
  return in_state<ColdState>(cold_address(rank, cold_bytes));
}

// The address of a Thread. Passing a reference to a function that is not inlined would make it a
// generic pointer.
using Self = u32;

__device__ __noinline__ inline u32 ordered_until(u32 rank);
__device__ __noinline__ inline bool is_known(Self self, Entry earlier);
__device__ __noinline__ inline u32 completion_time(Self self, Entry earlier);

constexpr u32 kCopiesAhead = 16;

// The hot state of a thread. Only that thread writes it until it exits.
struct alignas(16) Thread {
  Entry self;  // its identity and its clock
  u32 floor;   // the block's, as the high word of an entry
  u32 flags;

  __device__ __forceinline__ static u32 address_of(u32 rank) {
    return state_end() - (rank + 1) * sizeof(Thread);
  }

  __device__ __forceinline__ static u32 rank_at(u32 address) {
    return (address_of(0) - address) / sizeof(Thread);
  }

  __device__ __forceinline__ ColdState& cold() const { return cold_state_of(rank_of(self)); }
  __device__ __forceinline__ u32 clock() const { return time_of(self); }
  __device__ __forceinline__ u32 block_floor() const { return time_of(u64(floor) << 32); }
  __device__ __forceinline__ u32 warp_floor() const {
    return max(cold().warp_floor, block_floor());
  }
  __device__ __forceinline__ Entry entry(u32 tag) const { return self | (tag & ~kSpare); }

  // The entry must be from this block, or zero.
  __device__ __forceinline__ bool is_below_floor(Entry entry) const {
    return u32(entry >> 32) < floor;
  }

  // Returns the time below which every cp.async of the block was complete at the last barrier.
  __device__ __forceinline__ u32 copy_floor() const { return copy_floor(block_floor()); }

  __device__ __forceinline__ u32 copy_floor(u32 time) const {
    u32 word = block().copies_at_barrier[~flags & kOddBarrier], lag = word % 256;
    return lag == 255 || !word ? 0 : min(word / 256 + kCopiesAhead - lag, time);
  }

  // Returns whether the head of a shared-memory cell is too old to race with anything.
  __device__ __forceinline__ bool has_expired(Entry head) const {
    if (kCellsInArena && !share_cluster(head, self)) return true;
    return !kPhases && (is_async(head) ? time_of(head) < copy_floor() : is_below_floor(head));
  }

  // Returns whether a barrier orders the entry. None orders what a thread did just before exiting.
  __device__ __forceinline__ bool is_before_barrier(Entry entry) const {
    if (!(flags & kBlockHasEarlyExit) || !is_below_floor(entry)) return is_below_floor(entry);
    const Thread& other = in_state<Thread>(address_of(rank_of(entry)));
    return !(other.flags & kExited) || time_of(entry) < ordered_until(rank_of(entry));
  }

  // Sets and clears flags. Skips a redundant store, so the CPU device can still detect a spin loop.
  __device__ __forceinline__ void change(u32 set, u32 clear = 0) {
    if (u32 changed = (flags & ~clear) | set; changed != flags) flags = changed;
  }

  __device__ __forceinline__ u64 shared_place(u32 address) const {
    u64 number = (self & config().block_bits) >> config().block_shift;
    return u64(kShared) << kSpaceShift | number << kBlockPlaceShift |
           address % (1u << kBlockPlaceShift);
  }

  // Returns the place of an address in the shared memory of the cluster's block `rank`.
  __device__ __forceinline__ u64 cluster_place(u32 rank, u32 address) const {
    return shared_place(address) + (u64(rank) - block_rank_of(self) << kBlockPlaceShift);
  }

  // Returns whether `earlier` happens before now by anything but atomics and fences.
  __device__ __forceinline__ bool follows(Entry earlier, u32 dist) const {
    if (is_async(earlier)) return completion_time(address_of(rank_of(self)), earlier);
    return follows_issue(earlier, dist);
  }

  __device__ __forceinline__ bool follows_issue(Entry earlier, u32 dist) const {
    return follows_floors(earlier, dist) || (kPhases && share_cluster(earlier, self) &&
                                             is_known(address_of(rank_of(self)), earlier));
  }

  __device__ __forceinline__ bool follows_floors(Entry earlier, u32 dist) const {
    if (dist == kOtherBlock) return false;
    if (dist == kSameThread || is_before_barrier(earlier)) return true;
    if (dist == kSameBlock) return false;
    const ColdState& mine = cold();
    u32 time = time_of(earlier);
    return time < mine.warp_floor ||
           (time < mine.team_floor && mine.team >> rank_of(earlier) % 32 & 1);
  }
};

__device__ __forceinline__ Thread& thread(Self self) { return in_state<Thread>(self); }

__device__ __forceinline__ u32 lanes_of_warp(const Thread& me) {
  u32 lanes = block_threads() - (rank_of(me.self) & ~31u);
  return lanes < 32 ? (1u << lanes) - 1 : kWholeWarp;
}

// Returns the time below which a later barrier orders an exited thread's accesses. If another lane
// of its warp went on to the barrier, that includes the accesses before their last warp sync.
__device__ __noinline__ inline u32 ordered_until(u32 rank) {
  const Thread& exited = thread(Thread::address_of(rank));
#pragma unroll 1
  for (u32 lane = rank & ~31u; lane < min((rank | 31) + 1, block_threads()); ++lane) {
    const Thread& other = thread(Thread::address_of(lane));
    if (!(other.flags & kExited) || other.floor > exited.floor) return exited.warp_floor();
  }
  return exited.block_floor();
}

template <class Word>
__device__ __forceinline__ Word load_volatile(const Word* word) {
  return *const_cast<const volatile Word*>(word);
}

template <class Word>
__device__ __forceinline__ void store_volatile(Word* word, Word value) {
  *const_cast<volatile Word*>(word) = value;
}

// Loads 16 bytes with one instruction. A plain copy would be split into narrower loads.
template <class Value>
__device__ __forceinline__ Value load_whole(const Value& value) {
  static_assert(sizeof(Value) == sizeof(uint4));
  uint4 words = reinterpret_cast<const uint4&>(value);
  Value copy;
  memcpy(&copy, &words, sizeof copy);
  return copy;
}

__device__ __forceinline__ void block_fence() { asm volatile("fence.acq_rel.cta;" ::: "memory"); }

__device__ __forceinline__ u32 hash32(u64 bits) { return bits * 0x9e3779b97f4a7c15ull >> 32; }

// The lanes of one warp can make each other fail 31 times, which should not cause a long backoff.
constexpr u32 kFailuresPerStep = 6;

// Sleeps with exponential backoff. The delay is the same for most lanes of a warp, and grows long
// enough for a whole GPU that contends for one word.
__device__ __forceinline__ void back_off(Self self, u32 waits) {
  u32 span = 64u << min(waits, 13u);
  __nanosleep(span / 2 + scramble(self / 512 + 32 * blockIdx.x + (waits << 24)) % span / 2);
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
