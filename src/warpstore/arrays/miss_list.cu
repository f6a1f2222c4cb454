// The counting sort of a MissList. Each block sums the buckets' sizes for itself.
#include "../primitives/scan.cuh"
#include "miss_list.cuh"

extern "C" __global__ void __launch_bounds__(kBlockThreads) sort(MissList misses) {
  constexpr u32 kEach = kBuckets / kBlockThreads;
  __shared__ u32 starts[kBuckets];
  u32 length = misses.counts->misses, sum = 0, total;
  if (blockIdx.x * kBlockThreads >= length) return;
  const u32* sizes = misses.counts->sizes + threadIdx.x * kEach;
  for (u32 k = 0; k < kEach; ++k) sum += sizes[k];
  sum = block_exclusive_sum(sum, total);
  for (u32 k = 0; k < kEach; sum += sizes[k++]) starts[threadIdx.x * kEach + k] = sum;
  __syncthreads();
  for (u64 place = thread_in_grid(); place < length; place += grid_threads()) {
    u32 bucket = misses.bucket_of(misses.list[place].offset);
    misses.order[starts[bucket] + atomicAdd(misses.counts->placed + bucket, 1)] = place;
  }
}
