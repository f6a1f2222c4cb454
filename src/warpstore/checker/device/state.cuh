// What the checker knows of an access, a thread and a block. The host side is checker/layout.py.
//
// Time is a Lamport clock that starts at 1. It advances at each synchronisation, and those who meet
// at a barrier leave it with one time, their floor: what they did below it, they did before it.
//
// A block's state lies in dynamic shared memory, past the kernel's own:
//   the kernel's bytes | cells of shared memory | Rest for each thread | Thread for each | Block
//
// Lanes wait for each other only where the kernel has them do so. Gathering them again by the mask
// that `activemask` gave, after code that can give way, hangs an H100 now and then.
#pragma once

#include <warpstore/lanes.cuh>

extern __shared__ __align__(16) char __ws_shared_memory[];

namespace ws {
namespace detail {
namespace checking {

// An access in one word. From the top: time, block, thread, site, traits, and five spare bits.
using Entry = u64;
constexpr u32 kSpare = 31;
constexpr u32 kClassShift = 5;
constexpr u32 kWrites = 1 << 5;
constexpr u32 kStrength = 3 << 6;  // zero for a plain access
constexpr u32 kVolatile = 1 << 6, kBlockAtomic = 2 << 6, kWideAtomic = 3 << 6;
constexpr u32 kClass = kWrites | kStrength;
// Something other than a whole barrier may order the access before another thread's: within its
// block, or outside it.
constexpr u32 kLooseNear = 1 << 8, kLooseFar = 1 << 9;
constexpr u32 kSiteShift = 10;

// A tag is the part of an entry that the rewriter knows, with these in the spare bits.
constexpr u32 kMayStraggle = 1, kCheckedInGlobal = 2, kCheckedInShared = 4, kCheckedInArray = 8;
constexpr u32 kMayBeOnElement = 16;  // see elements.cuh

// A place is a byte of global memory, of one block's shared memory, or of one array.
constexpr u32 kSpaceShift = 50, kBlockPlaceShift = 18, kArrayPlaceShift = 44;
enum Space : u32 { kGlobal, kShared, kArray };
constexpr u64 kWithinSpace = (1ull << kSpaceShift) - 1;

enum Distance : u32 { kSameThread, kSameWarp, kSameBlock, kOtherBlock };

struct Header;
struct Mirror;
struct Record;

// An allocation whose cells lie in a row, and so are found with no page table.
struct Window {
  u64 first, bytes;
  Entry* heads;
};
constexpr u32 kWindows = 4;

struct Config {
  Window windows[kWindows];
  u64 thread_bits, warp_bits, block_bits;  // of an entry, each within the one before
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
  u8 thread_shift, block_shift, time_shift;
  u8 granule_shift[3];
  u8 rest_bytes;
  bool has_locks, keeps_sites;
  bool releases;  // the kernel has a release and an acquire, so every event matters
};

struct alignas(16) Meeting {
  Entry arrival;
  u32 clock, flags;
};

// The cells of shared memory, and the kernel's own addresses that they are for.
struct alignas(16) SharedCells {
  u32 heads, count, first, end;
};

struct alignas(16) Block {
  Config config;
  u32 first_flags;  // of its threads
  u32 has_leavers;  // a lane whose access was forgotten exited before its warp met
  SharedCells cells;
  Meeting meetings[2];  // barriers take turns, so that one is read while the next fills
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

__device__ __forceinline__ u32 time_of(Entry entry) { return entry >> config().time_shift; }
__device__ __forceinline__ u32 last_time() { return time_of(~0ull); }

__device__ __forceinline__ u32 site_of(Entry entry) {
  return (u32(entry) & ((1u << config().thread_shift) - 1)) >> kSiteShift;
}

__device__ __forceinline__ u32 rank_of(Entry entry) {
  return (entry & config().thread_bits & ~config().block_bits) >> config().thread_shift;
}

__device__ __forceinline__ Distance distance(Entry a, Entry b) {
  const Config& c = config();
  Entry apart = a ^ b;
  return Distance(!!(apart & c.thread_bits) + !!(apart & c.warp_bits) + !!(apart & c.block_bits));
}

enum Flag : u32 {
  kOddMeeting = 1,
  kInformed = 2,     // order may have reached this thread other than by whole barriers
  kFresh = 4,        // and since the last of them
  kLogged = 8,       // it has logged a write since the last barrier
  kStraggling = 16,  // it has made an access after which it may exit
  kIrregular = 32,   // a thread of the block made an access and left before a barrier
  kUntracked = 64,   // the log takes no more events
  kCrowded = 128,    // the log takes no more accesses
  kPending = 256,    // its last poll is not in the log yet
  kStalePoll = 512,  // one bit for each poll: it has synchronised since it checked that access
  kStalePolls = 3 * kStalePoll,
  kUnlisted = 2048,       // it has exited while straggling, and the log does not say so yet
  kGone = 4096,           // it has exited
  kLastSite = ~0u << 13,  // its last fence or poll, if it has done nothing since
};

__device__ __forceinline__ u32 as_last_site(u32 tag) { return tag >> kSiteShift << 13; }

// What a thread seldom needs. Only it writes here, but for `forgotten`. In a kernel that meets only
// at whole barriers, one of these serves all threads.
struct Rest {
  u32 warp_floor;        // which is at least the block's
  u32 team, team_floor;  // its last meeting with a part of its warp
  u32 forgotten;         // one more than the time of its last access that other entries stand for
  // The rest is there only in a kernel whose atomics or copies are tracked.
  u64 poll_place;
  u32 poll_tag, poll_stripe;
  u32 polls[2];  // digests of its last two polls, with what they saw
  u32 spins;
  u32 copies;  // the local address of its asynchronous copies
};

__device__ __forceinline__ Rest& rest_of(u32 rank, u32 rest_bytes = config().rest_bytes) {
  u32 threads = block_address() - 16 * block_threads();
  return in_shared<Rest>(threads - sizeof(Rest) - rank * rest_bytes);
}

__device__ __noinline__ inline u32 vouched_time(u32 rank);

// Only its own thread writes it while it lives.
struct alignas(16) Thread {
  Entry self;  // its identity and its clock
  u32 floor;   // the block's, as the high word of an entry
  u32 flags;

  __device__ __forceinline__ static u32 address_of(u32 rank) {
    return block_address() - (rank + 1) * sizeof(Thread);
  }

  __device__ __forceinline__ static u32 rank_at(u32 address) {
    return (address_of(0) - address) / sizeof(Thread);
  }

  __device__ __forceinline__ Rest& rest() const { return rest_of(rank_of(self)); }
  __device__ __forceinline__ u32 clock() const { return time_of(self); }
  __device__ __forceinline__ u32 block_floor() const { return time_of(u64(floor) << 32); }
  __device__ __forceinline__ u32 warp_floor() const {
    return max(rest().warp_floor, block_floor());
  }
  __device__ __forceinline__ Entry entry(u32 tag) const { return self | (tag & ~kSpare); }

  // Of an entry of this block, or of none.
  __device__ __forceinline__ bool is_below_floor(Entry entry) const {
    return u32(entry >> 32) < floor;
  }

  // A barrier does not order what a thread did just before it exited.
  __device__ __forceinline__ bool is_before_barrier(Entry entry) const {
    if (!(flags & kIrregular) || !is_below_floor(entry)) return is_below_floor(entry);
    const Thread& other = in_shared<Thread>(address_of(rank_of(entry)));
    return !(other.flags & kGone) || time_of(entry) < vouched_time(rank_of(entry));
  }

  // It stores nothing if nothing changes, so that the CPU device still sees a spin as one.
  __device__ __forceinline__ void change(u32 set, u32 clear = 0) {
    if (u32 changed = (flags & ~clear) | set; changed != flags) flags = changed;
  }

  __device__ __forceinline__ u64 shared_place(u32 address) const {
    u64 number = (self & config().block_bits) >> config().block_shift;
    return u64(kShared) << kSpaceShift | number << kBlockPlaceShift |
           address % (1u << kBlockPlaceShift);
  }

  // Whether program order and barriers alone put `earlier` before now.
  __device__ __forceinline__ bool follows(Entry earlier, u32 apart) const {
    if (apart == kOtherBlock) return false;
    if (apart == kSameThread || is_before_barrier(earlier)) return true;
    if (apart == kSameBlock) return false;
    const Rest& mine = rest();
    u32 time = time_of(earlier);
    return time < mine.warp_floor ||
           (time < mine.team_floor && mine.team >> rank_of(earlier) % 32 & 1);
  }
};

// Functions that are not inlined pass a thread by this, or it would become a generic pointer.
using Self = u32;

__device__ __forceinline__ Thread& thread(Self self) { return in_shared<Thread>(self); }

// Of a thread that is gone: the time below which a later barrier orders its accesses. A lane that
// went on to one vouches for those before their last meeting.
__device__ __noinline__ inline u32 vouched_time(u32 rank) {
  const Thread& gone = thread(Thread::address_of(rank));
#pragma unroll 1
  for (u32 lane = rank & ~31u; lane < min((rank | 31) + 1, block_threads()); ++lane) {
    const Thread& other = thread(Thread::address_of(lane));
    if (!(other.flags & kGone) || other.floor > gone.floor) return gone.warp_floor();
  }
  return gone.block_floor();
}

template <class Word>
__device__ __forceinline__ Word peek(const Word* word) {
  return *const_cast<const volatile Word*>(word);
}

template <class Word>
__device__ __forceinline__ void poke(Word* word, Word value) {
  *const_cast<volatile Word*>(word) = value;
}

// The usual form would be split into narrower loads.
template <class Value>
__device__ __forceinline__ Value load_whole(const Value& value) {
  static_assert(sizeof(Value) == sizeof(uint4));
  uint4 words = reinterpret_cast<const uint4&>(value);
  Value copy;
  memcpy(&copy, &words, sizeof copy);
  return copy;
}

__device__ __forceinline__ void block_fence() { asm volatile("fence.acq_rel.cta;" ::: "memory"); }

__device__ __forceinline__ u32 digest(u64 bits) { return bits * 0x9e3779b97f4a7c15ull >> 32; }

// A warp's own lanes fail each other up to 31 times, which should not make for long naps.
constexpr u32 kFailuresAStep = 6;

// Alike for most lanes of a warp, and in the end long enough for a whole GPU to want one word.
__device__ __forceinline__ void back_off(Self self, u32 waits) {
  u32 span = 64u << min(waits, 13u);
  __nanosleep(span / 2 + scramble(self / 512 + 32 * blockIdx.x + (waits << 24)) % span / 2);
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
