// Prints whether its kernel was built with the features of sm_90a.
#include <cstdio>

__device__ int portable();

__global__ void report() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("wgmma.fence.sync.aligned;");
  if (threadIdx.x == 0) printf("specific %d\n", portable());
#else
  if (threadIdx.x == 0) printf("portable %d\n", portable());
#endif
}

int main() {
  report<<<1, 128>>>();
  return cudaDeviceSynchronize();
}
