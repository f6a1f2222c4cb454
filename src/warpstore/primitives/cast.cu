// Checks and converts a batch that is on the device already.
#include <warpstore/lanes.cuh>

#include "cast.cuh"

// Its launch is all that matters: see depend_on in cast.py.
static __global__ void depend_on(const void* first, const void* second) {}

// `target` is null if the bits stay as they are. `faults` is used only in a CUDA graph.
static __global__ void convert(const void* source, u64 count, Cast cast, void* target,
                               u32 target_bytes, Faults faults) {
  u64 at = thread_in_grid(), bits;
  if (at >= count) return;
  if (!cast.load(source, at, bits, faults)) bits = 0;
  if (!target) return;
  if (target_bytes == 1) static_cast<u8*>(target)[at] = bits;
  if (target_bytes == 2) static_cast<u16*>(target)[at] = bits;
  if (target_bytes == 4) static_cast<u32*>(target)[at] = bits;
  if (target_bytes == 8) static_cast<u64*>(target)[at] = bits;
}
