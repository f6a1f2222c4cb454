// A stable radix sort of keys with their origins, and the sums that it and merging need.
#include "scan.cuh"

constexpr u32 kDigits = 256;
constexpr u32 kKeysPerThread = 12;
constexpr u32 kTile = kKeysPerThread * kBlockThreads;
static_assert(kDigits == kBlockThreads, "each thread looks after one digit");

// found[0] gets the bits in which keys differ, and found[1] whether any is out of order.
static __global__ void survey(const u64* keys, u32 count, u64* found) {
  u64 differing = 0;
  bool falls = false;
  for (u64 at = thread_in_grid() + 1; at < count; at += grid_threads()) {
    differing |= keys[at] ^ keys[at - 1];
    falls |= keys[at] < keys[at - 1];
  }
  for (u32 distance = 16; distance; distance /= 2)
    differing |= __shfl_xor_sync(kWholeWarp, differing, distance);
  falls = __any_sync(kWholeWarp, falls);
  if (!lane_id() && differing) atomicOr(found, differing);
  if (!lane_id() && falls) atomicOr(found + 1, 1);
}

// Each block turns a row of counts into the sums below them, and puts the total after the row.
static __global__ void sum_rows(u32* rows, u32 length) {
  u32* row = rows + u64(blockIdx.x) * (length + 1);
  u32 carried = 0, total;
  for (u32 start = 0; start < length; start += kBlockThreads, carried += total) {
    u32 at = start + threadIdx.x, below = block_sum_below(at < length ? row[at] : 0, total);
    if (at < length) row[at] = carried + below;
  }
  if (!threadIdx.x) row[length] = carried;
}

// The same with a thread for each row, which spares the CPU device a block's worth of shuffles.
static __global__ void sum_short_rows(u32* rows, u32 length, u32 count) {
  if (threadIdx.x >= count) return;
  u32* row = rows + threadIdx.x * (length + 1);
  row[length] = 0;
  for (u32 at = 0, below = 0; at <= length; ++at) {
    u32 own = row[at];
    row[at] = below;
    below += own;
  }
}

static __global__ void count_bits(Ranks ranks) {
  u32 word = thread_in_grid(), total;
  u32 below = block_sum_below(word < ranks.words() ? ranks.bits_in(word, ranks.last) : 0, total);
  if (word < ranks.words()) ranks.in_block[word] = below;
  if (!threadIdx.x) ranks.before_block[blockIdx.x] = total;
}

// `rows` has a row for each digit and a column for each tile.
static __global__ void count_digits(const u64* keys, u32 count, u32 shift, u32* rows) {
  __shared__ u32 counts[kDigits];
  u32 start = blockIdx.x * kTile;
  counts[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (u32 turn = 0; turn < kKeysPerThread; ++turn) {
    u32 at = start + turn * kBlockThreads + threadIdx.x;
    if (at < count) atomicAdd(counts + u8(keys[at] >> shift), 1);
  }
  __syncthreads();
  rows[u64(threadIdx.x) * (gridDim.x + 1) + blockIdx.x] = counts[threadIdx.x];
}

// A tile is sorted in shared memory first, so that its writes are runs and not single words.
static __global__ void __launch_bounds__(kBlockThreads)
    move_by_digit(const u64* keys, const u32* origins, u32 count, u32 shift, const u32* rows,
                  u64* moved_keys, u32* moved_origins) {
  __shared__ u64 tile_keys[kTile];
  __shared__ u32 tile_origins[kTile], warp_starts[kBlockWarps][kDigits], to_output[kDigits];
  u32 start = blockIdx.x * kTile, size = min(count - start, kTile), warp = threadIdx.x / 32;
  u32 warp_first = warp * 32 * kKeysPerThread;
  u64 own_keys[kKeysPerThread];
  u32 own_origins[kKeysPerThread], ranks[kKeysPerThread];
#pragma unroll
  for (u32 turn = 0; turn < kKeysPerThread; ++turn) {
    u32 at = start + min(warp_first + 32 * turn + lane_id(), size - 1);
    own_keys[turn] = keys[at], own_origins[turn] = origins[at];
  }
  for (u32 each = 0; each < kBlockWarps; ++each) warp_starts[each][threadIdx.x] = 0;
  __syncthreads();

#pragma unroll
  for (u32 turn = 0; turn < kKeysPerThread; ++turn) {
    if (warp_first + 32 * turn >= size) break;
    bool real = warp_first + 32 * turn + lane_id() < size;
    u32 digit = u8(own_keys[turn] >> shift), earlier = 0;
    Team equals{__match_any_sync(kWholeWarp, real ? digit : kDigits)};
    if (real && equals.leads()) earlier = atomicAdd(&warp_starts[warp][digit], equals.size());
    ranks[turn] = __shfl_sync(kWholeWarp, earlier, equals.leader()) + equals.rank();
  }
  __syncthreads();

  u32 in_tile = 0, total;
  for (u32 each = 0; each < kBlockWarps; ++each) in_tile += warp_starts[each][threadIdx.x];
  const u32* row = rows + u64(threadIdx.x) * (gridDim.x + 1);
  u32 place = block_sum_below(in_tile, total);
  to_output[threadIdx.x] = block_sum_below(row[gridDim.x], total) + row[blockIdx.x] - place;
  for (u32 each = 0; each < kBlockWarps; ++each) {
    u32 in_warp = warp_starts[each][threadIdx.x];
    warp_starts[each][threadIdx.x] = place;
    place += in_warp;
  }
  __syncthreads();

#pragma unroll
  for (u32 turn = 0; turn < kKeysPerThread; ++turn) {
    if (warp_first + 32 * turn + lane_id() >= size) break;
    u32 at = warp_starts[warp][u8(own_keys[turn] >> shift)] + ranks[turn];
    tile_keys[at] = own_keys[turn], tile_origins[at] = own_origins[turn];
  }
  __syncthreads();
  for (u32 at = threadIdx.x; at < size; at += kBlockThreads) {
    u32 target = to_output[u8(tile_keys[at] >> shift)] + at;
    moved_keys[target] = tile_keys[at], moved_origins[target] = tile_origins[at];
  }
}
