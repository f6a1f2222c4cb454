// A gather beside a training step: a few large blocks, which are enough to fill the bus. It is one
// launch, since each would wait for a gap between the step's kernels.
#define WS_BLOCK_THREADS 1024
#include "gather.cuh"

// Puts the numbers of a block's chunks, from `begin` to `end`, in order of address.
__device__ __forceinline__ void sort_chunks(const void* indices, const Batch& batch, u32 begin,
                                            u32 end) {
  __shared__ u32 starts[kBuckets];
  auto start_for = [&](u32 number) {
    const Rows& rows = batch.rows;
    u64 row = rows.row_of(rows.index_at(indices, number / u32(batch.chunks_per_row)));
    return starts + batch.misses.bucket_of(row * batch.pitch) % kBuckets;
  };
  for (u32 k = threadIdx.x; k < kBuckets; k += kBlockThreads) starts[k] = 0;
  __syncthreads();
  for (u64 at = u64(begin) + threadIdx.x; at < end; at += kBlockThreads)
    atomicAdd(start_for(at), 1);
  __syncthreads();
  if (threadIdx.x < 32) {
    u32* own = starts + threadIdx.x * (kBuckets / 32);
    u64 sum = 0, total;
    for (u32 k = 0; k < kBuckets / 32; ++k) sum += own[k];
    sum = begin + kWarp.sum_below(sum, total);
    for (u32 k = 0; k < kBuckets / 32; ++k) sum += own[k], own[k] = sum - own[k];
  }
  __syncthreads();
  for (u64 at = u64(begin) + threadIdx.x; at < end; at += kBlockThreads) {
    batch.misses.order[atomicAdd(start_for(at), 1)] = at;
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(kBlockThreads, 1)
    gather(View<const void> view, const void* indices, void* out, Batch batch) {
  constexpr u32 kWarps = kBlockThreads / 32;
  const Pages& pages = view.pages;
  const u32* order = batch.misses.order;
  u64 share = (batch.chunks + gridDim.x - 1) / gridDim.x;
  u64 begin = min(blockIdx.x * share, batch.chunks), end = min(begin + share, batch.chunks);
  if (order) sort_chunks(indices, batch, begin, end);
  u32 each = min((share + kWarps - 1) / kWarps, u64(batch.chunks_per_warp));
  for (u64 first = begin + threadIdx.x / 32 * each; first < end; first += kWarps * each) {
    u64 number = first + lane_id();
    bool has = lane_id() < each && number < end;
    if (has && order) number = order[number];
    Chunk chunk = find_chunk(pages, indices, out, batch, has, number);
    copy_cached_pages(pages, batch, chunk);
    copy_pages(pages, batch, chunk, number);
  }
}
