// Exclusive prefix sums. The host side is scan.py.
#include "scan.cuh"

// Each block replaces a row of counts with its exclusive prefix sums, and appends the total.
static __global__ void scan_rows(u32* rows, u32 length) {
  u32* row = rows + u64(blockIdx.x) * (length + 1);
  u32 carried = 0, total;
  for (u32 start = 0; start < length; start += kBlockThreads, carried += total) {
    u32 at = start + threadIdx.x, below = block_exclusive_sum(at < length ? row[at] : 0, total);
    if (at < length) row[at] = carried + below;
  }
  if (!threadIdx.x) row[length] = carried;
}

// Scans each row in one thread, which spares the CPU device a block's worth of shuffles.
static __global__ void scan_short_rows(u32* rows, u32 length, u32 count) {
  if (thread_in_grid() >= count) return;
  u32* row = rows + thread_in_grid() * (length + 1);
  row[length] = 0;
  for (u32 at = 0, below = 0; at <= length; ++at) {
    u32 own = row[at];
    row[at] = below;
    below += own;
  }
}

// Counts the set bits before each word within its block, and those of each block.
static __global__ void count_bits(Ranks ranks) {
  u32 word = thread_in_grid(), total;
  u32 below =
      block_exclusive_sum(word < ranks.words() ? ranks.bits_in(word, ranks.last) : 0, total);
  if (word < ranks.words()) ranks.in_block[word] = below;
  if (!threadIdx.x) ranks.before_block[blockIdx.x] = total;
}
