// The slow paths of the memory guards. layout.py has the host's view of these structures.
//
// Invariants:
// - Between launches, every count is zero and the mirror's `is_used` is clear.
// - The thread that takes a slot's count from zero is the only one that writes its example.
// - An example is complete once its `is_valid` is set. The fence before that store pairs with no
//   acquire: the host reads the mirror after the kernel has ended, trapped or timed out.

#include "../device/footprints.cuh"

#define HOOK extern "C" __device__

using ws::detail::checking::Box;
using u32 = unsigned;
using u64 = unsigned long long;

// Counting stops here, so that the CPU device can see that a spin on a skipped load cannot end.
constexpr u64 kMaxCount = 1 << 24;

struct Example {
  u64 address;
  u64 block;
  u32 thread;
  u32 is_valid;
};

// In host memory, which survives a trap.
struct Mirror {
  u64 is_used;
  Example examples[1];
};

struct Area {
  u64 zeros[4];  // what a skipped load reads
  Mirror* mirror;
  u64 counts[1];
};

struct Range {
  u64 start, end;
};

// The memory that is known to be valid: sorted ranges that do not touch.
struct Table {
  u64 count;
  Range ranges[1];
};

// Where the shadow of shared memory lies, past the kernel's own dynamic shared memory.
extern __shared__ __align__(16) unsigned char __ws_shared_shadow[];

__device__ __forceinline__ u32 thread_in_block() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ void report(Area* area, u32 slot, u64 address) {
  __builtin_assume(__isGlobal(area));  // an H100 can give one ticket twice at a generic address
  if (area->counts[slot] >= kMaxCount || atomicAdd(area->counts + slot, 1)) return;
  volatile Mirror* mirror = area->mirror;
  volatile Example* example = mirror->examples + slot;
  example->address = address;
  example->block = (u64(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  example->thread = thread_in_block();
  mirror->is_used = 1;
  __threadfence_system();
  example->is_valid = 1;
  __threadfence_system();
}

__device__ __forceinline__ bool is_known(const Table* table, u64 address, u32 bytes) {
  u32 low = 0, high = table->count;
  while (low < high) {
    u32 middle = (low + high) / 2;
    if (address < table->ranges[middle].start) {
      high = middle;
    } else if (address >= table->ranges[middle].end) {
      low = middle + 1;
    } else {
      return bytes <= table->ranges[middle].end - address;
    }
  }
  return false;
}

HOOK void __ws_guard_report(Area* area, u32 slot, u64 address) { report(area, slot, address); }

// Reports an access that has left its argument, in `slot` or, if it is in known memory, in the
// next. Returns whether its first `needed` bytes are known, so that it can be made.
HOOK u32 __ws_guard_stray(Area* area, const Table* table, u32 slot, u64 address, u32 bytes,
                          u32 needed) {
  report(area, slot + is_known(table, address, bytes), address);
  return is_known(table, address, needed);
}

// Like __ws_guard_stray, for a pointer of unknown origin, which may lead to any known memory.
HOOK u32 __ws_guard_look_up(Area* area, const Table* table, u32 slot, u64 address, u32 bytes,
                            u32 needed) {
  if (is_known(table, address, bytes)) return true;
  report(area, slot, address);
  return is_known(table, address, needed);
}

// Returns how many bytes a tensor copy moves.
HOOK u32 __ws_guard_box_bytes(const u32* map) {
  Box box({map});
  return box.rows * box.row_bytes;
}

// Returns the address of the last byte that a tiled copy accesses in its tensor, or zero if none.
HOOK u64 __ws_guard_box_end(const u32* map, int a, int b, int c, int d, int e) {
  Box box({map, {a, b, c, d, e}});
  u64 last_row = 0;
  for (u32 row = 0; row < box.rows; ++row) last_row = max(last_row, box.next_row());
  return last_row ? last_row + box.inside - 1 : 0;
}

// Zeroes this thread's share of the shadow of shared memory. Both numbers are multiples of 4.
HOOK void __ws_guard_clear(u32 offset, u32 bytes) {
  u32* words = reinterpret_cast<u32*>(__ws_shared_shadow + offset);
#pragma unroll 1
  for (u32 i = thread_in_block(); i < bytes / 4; i += blockDim.x * blockDim.y * blockDim.z) {
    words[i] = 0;
  }
}

// The compiler requires an entry point.
extern "C" __global__ void hooks() {}
