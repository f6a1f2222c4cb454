// Symmetry reduction. In many kernels every block must synchronise and use shared memory alike,
// whatever its index and its data. Once one block has been checked to its end and found clean, the
// blocks that start later run a second copy of the kernel, which checks only global memory.
//
// Invariants
// - `has_clean_block` is set only by a block whose threads have all exited with no failed guard, in
//   a launch with no note so far. So a faulty kernel is checked in every block.
// - One thread chooses for its block, before the block's first barrier.
//
// Pairs
// - The fences around the count of clean exits pair with each other. They order the block's notes.
#pragma once

#include "reports.cuh"

namespace ws {
namespace detail {
namespace checking {

// Counts the exit of a thread that was checked in full, and whose guards all passed.
__device__ __forceinline__ void count_clean_exit() {
  block_fence();
  if (atomicAdd(&block().clean_exits, 1) + 1 < block_threads()) return;
  block_fence();
  Header* header = config().header;
  if (!load_relaxed(&header->notes)) store_relaxed(&header->has_clean_block, 1u);
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
