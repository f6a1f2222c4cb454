// Every case of test_writing.py, in one kernel because each takes long to check.
// A line that a report can name ends in a comment with its name.
#include <warpstore.cuh>

using Words = ws::Array<unsigned>;
using Bytes = ws::Array<unsigned char>;
constexpr unsigned kWords = 128, kPages = 24;  // of a page, and of an array
constexpr unsigned kData = 5, kSignal = kWords;

enum Scene { kPair, kTicket, kLock, kNeighbours, kOwnElements, kRanges };
enum Action { kLoad, kStore, kRead, kWrite, kAdd, kIdleMax, kIncrement, kMemory };
enum Fences { kReleases = 1, kAcquires = 2 };

__device__ __forceinline__ void act(const Words& y, int action, unsigned* memory) {
  unsigned* own = memory + 8 + blockIdx.x;
  switch (action) {
    case kLoad:
      *own = y[kData];  // load
      break;
    case kStore:
      y.store(kData, 7);  // store
      break;
    case kRead:
      y.read(kData, 1, own, 1);  // read
      break;
    case kWrite:
      y.write(kData, 1, own, 1);  // write
      break;
    case kAdd:
      y.atomic_add(kData, 1);  // add
      break;
    case kIdleMax:
      y.atomic_max(kData, 0);  // idle_max
      break;
    case kIncrement:
      y.store(kData, y[kData] + 1);  // increment
      break;
    case kMemory:
      memory[1] += 1;  // memory
  }
}

__device__ __noinline__ void evict_everything(const Bytes& other) {
  for (unsigned page = 0; page < kPages; ++page) auto pinned = other.pin(page * kWords * 4);
}

// True if the thread had to wait for the signal. The relaxed atomics on `memory` order nothing, but
// put an eviction between one block's turn and the next on any device.
__device__ __forceinline__ bool begin_turn(const Words& y, const Bytes& other, int scene,
                                           unsigned* memory) {
  if (scene == kPair && blockIdx.x == 0) return false;
  if (scene == kTicket && blockIdx.x < gridDim.x - 1) return false;
  while (atomicAdd(memory, 0) < blockIdx.x * blockDim.x) __nanosleep(100);
  evict_everything(other);
  unsigned free = scene == kLock ? 0 : gridDim.x - 1;
  while (y.atomic_cas(kSignal, free, free + 1) != free) __nanosleep(100);
  return true;
}

__device__ __forceinline__ void end_turn(const Words& y, int scene, unsigned* memory) {
  if (scene == kTicket) {
    y.atomic_add(kSignal, 1);
  } else {
    y.atomic_exchange(kSignal, scene == kPair);
  }
  atomicAdd(memory, 1);
}

// Even bytes are changed by atomics, and odd ones are read plainly.
__device__ __forceinline__ void use_neighbours(const Bytes& bytes, unsigned me, bool strays,
                                               unsigned* memory) {
  auto pinned = bytes.pin(0);
  if (me % 2) {
    memory[8 + me] = pinned[me - strays];  // read_byte
  } else {
    pinned.atomic_add(me, 1);  // add_byte
  }
}

// Each page gets one element from each thread, and one that all of them change.
__device__ __forceinline__ void write_own_elements(const Words& y, unsigned me) {
  __shared__ ws::Tlb<unsigned, 2> tlb;
  tlb.attach(y);
  auto cursor = y.cursor();
#pragma unroll 1
  for (unsigned turn = 0; turn < kPages / 2; ++turn) {
    unsigned first = (turn + 3 * blockIdx.x) % (kPages / 2) * kWords, own = first + me;
    y.prefetch(first + kWords);
    cursor.store(own, 1);
    y.pin(own).atomic_add(me, tlb[own] + 1);
    if (turn % 4 == blockIdx.x) y.flush(own, 1);
    cursor.atomic_min(first + kWords - 1, me);
  }
}

// Runs that cover one page and parts of two, and then a scan that is read ahead.
__device__ __forceinline__ void write_ranges(const Words& y, const Bytes& other, unsigned* memory) {
  constexpr unsigned kRun = 2 * kWords;
  unsigned* own = memory + blockIdx.x * kRun;
#pragma unroll 1
  for (unsigned run = blockIdx.x; run < kPages / 2 - 1; run += gridDim.x) {
    y.write(kWords / 2 + run * kRun, kRun, own);
  }
  auto cursor = other.cursor();
#pragma unroll 1
  for (unsigned page = 0; page < kPages; ++page) own[threadIdx.x] += cursor[page * kWords * 4];
}

extern "C" __global__ void k(Words first, Words second, Bytes other, unsigned* memory, int scene,
                             int first_action, int second_action, int fences) {
  unsigned me = blockIdx.x * blockDim.x + threadIdx.x;
  if (scene == kNeighbours) return use_neighbours(other, me, first_action, memory);
  if (scene == kOwnElements) return write_own_elements(first, me);
  if (scene == kRanges) return write_ranges(first, other, memory);
  Words y = blockIdx.x ? second : first;
  bool waited = begin_turn(y, other, scene, memory);
  if (waited && fences & kAcquires) __threadfence();
  act(y, waited ? second_action : first_action, memory);
  if (fences & kReleases) __threadfence();
  if (!waited || scene == kLock) end_turn(y, scene, memory);
}
