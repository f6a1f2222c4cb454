// Launches clusters in the way that its first argument names.
#include <cooperative_groups.h>

#include <string>

#include "expect.h"

constexpr int kThreads = 64, kMostBlocks = 64;

// Each block writes the rank that it reads from the next block's shared memory, and their number.
__device__ void pass_ranks(int* out) {
  __shared__ int ranks[kThreads];
  auto cluster = cooperative_groups::this_cluster();
  ranks[threadIdx.x] = cluster.block_rank();
  cluster.sync();
  int* next = cluster.map_shared_rank(ranks, (cluster.block_rank() + 1) % cluster.num_blocks());
  int rank = next[kThreads - 1 - threadIdx.x];
  if (threadIdx.x == 0)
    out[blockIdx.y * gridDim.x + blockIdx.x] = 100 * cluster.num_blocks() + rank;
  cluster.sync();
}

__global__ void any_size(int* out) { pass_ranks(out); }
__global__ void sized_later(int* out) { pass_ranks(out); }
__global__ void __cluster_dims__(2, 2) declared(int* out) { pass_ranks(out); }
__global__ void __cluster_dims__() unsized(int* out) { pass_ranks(out); }
__global__ void __launch_bounds__(kThreads, 1, 4) bounded(int* out) { pass_ranks(out); }

// Its blocks ignore their cluster.
__global__ void independent(int* out, bool racy) {
  __shared__ int staged[kThreads];
  int slot = threadIdx.x + out[kMostBlocks];
  staged[slot] = slot;
  if (!racy) __syncthreads();
  int last = staged[kThreads - 1 - slot];
  if (slot == 0) out[blockIdx.x] = last;
}

struct Config : cudaLaunchConfig_t {
  cudaLaunchAttribute attributes[2] = {};

  Config(dim3 grid, dim3 cluster) : cudaLaunchConfig_t{grid, kThreads, 0, nullptr, attributes, 2} {
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {cluster.x, cluster.y, cluster.z};
  }
};

int* out;

cudaError_t launch(void (*kernel)(int*), dim3 grid, dim3 cluster) {
  Config config(grid, cluster);
  return cudaLaunchKernelEx(&config, kernel, out);
}

void expect_ranks(dim3 grid, dim3 cluster) {
  int got[kMostBlocks], blocks = cluster.x * cluster.y;
  OK(cudaMemcpy(got, out, sizeof got, cudaMemcpyDeviceToHost));
  OK(cudaMemset(out, 0, sizeof got));
  for (unsigned i = 0; i < grid.x * grid.y; ++i) {
    int rank = i / grid.x % cluster.y * cluster.x + i % cluster.x;
    EXPECT(got[i] == 100 * blocks + (rank + 1) % blocks);
  }
}

void sizes() {
  for (dim3 cluster : {dim3(1), dim3(3), dim3(4, 2)}) {
    OK(launch(any_size, dim3(12, 4), cluster));
    expect_ranks(dim3(12, 4), cluster);
  }
  any_size<<<3, kThreads>>>(out);
  expect_ranks(3, 1);
  declared<<<dim3(4, 2), kThreads>>>(out);
  expect_ranks(dim3(4, 2), dim3(2, 2));
  OK(cudaFuncSetAttribute(any_size, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  OK(launch(any_size, 32, 16));
  expect_ranks(32, 16);
  OK(cudaFuncSetAttribute(sized_later, cudaFuncAttributeRequiredClusterWidth, 2));
  OK(cudaFuncSetAttribute(sized_later, cudaFuncAttributeRequiredClusterHeight, 1));
  OK(cudaFuncSetAttribute(sized_later, cudaFuncAttributeRequiredClusterDepth, 1));
  sized_later<<<4, kThreads>>>(out);
  expect_ranks(4, 2);

  Config cooperative(4, 2);
  cooperative.attributes[0].id = cudaLaunchAttributeCooperative;
  cooperative.attributes[0].val.cooperative = 1;
  OK(cudaLaunchKernelEx(&cooperative, any_size, out));
  expect_ranks(4, 2);
}

void refusals() {
  GIVES(cudaErrorInvalidClusterSize, launch(any_size, 3, 2));
  GIVES(cudaErrorInvalidClusterSize, launch(any_size, 16, 16));
  GIVES(cudaErrorInvalidClusterSize, launch(declared, 4, 4));
  GIVES(cudaErrorInvalidClusterSize, launch(bounded, 8, 8));
  unsized<<<2, kThreads>>>(out);
  GIVES(cudaErrorInvalidClusterSize, cudaPeekAtLastError());
  GIVES(cudaErrorNotPermitted,
        cudaFuncSetAttribute(declared, cudaFuncAttributeRequiredClusterWidth, 4));
}

void queries() {
  cudaDeviceProp device;
  OK(cudaGetDeviceProperties(&device, 0));
  EXPECT(device.clusterLaunch && device.multiProcessorCount >= 8);
  cudaFuncAttributes attributes;
  OK(cudaFuncGetAttributes(&attributes, declared));
  EXPECT(attributes.requiredClusterWidth == 2 && attributes.requiredClusterDepth == 1);
  OK(cudaFuncGetAttributes(&attributes, unsized));
  EXPECT(attributes.clusterDimMustBeSet && !attributes.requiredClusterWidth);

  int count, size;
  Config config(8, 8);
  config.dynamicSmemBytes = 200 << 10;
  OK(cudaOccupancyMaxActiveClusters(&count, any_size, &config));
  EXPECT(count == 0);
  OK(cudaFuncSetAttribute(any_size, cudaFuncAttributeMaxDynamicSharedMemorySize, 200 << 10));
  OK(cudaOccupancyMaxActiveClusters(&count, any_size, &config));
  EXPECT(count >= 1 && count <= device.multiProcessorCount / 8);
  config.dynamicSmemBytes = 0;
  OK(cudaOccupancyMaxPotentialClusterSize(&size, any_size, &config));
  EXPECT(size == 8);
  OK(cudaOccupancyMaxPotentialClusterSize(&size, bounded, &config));
  EXPECT(size == 4);
  OK(cudaFuncSetAttribute(any_size, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  OK(cudaOccupancyMaxPotentialClusterSize(&size, any_size, &config));
  EXPECT(size == 16);
}

void launch_independent(bool racy) {
  Config config(8, 4);
  int got[8];
  OK(cudaLaunchKernelEx(&config, independent, out, racy));
  OK(cudaMemcpy(got, out, sizeof got, cudaMemcpyDeviceToHost));
  for (int last : got) EXPECT(racy || last == kThreads - 1);
}

int main(int, char** argv) {
  std::string how = argv[1];
  OK(cudaMalloc(&out, 4 * (kMostBlocks + 1)));
  OK(cudaMemset(out, 0, 4 * (kMostBlocks + 1)));
  if (how == "sizes") sizes();
  if (how == "refusals") refusals();
  if (how == "queries") queries();
  if (how == "independent" || how == "racy") launch_independent(how == "racy");
}
