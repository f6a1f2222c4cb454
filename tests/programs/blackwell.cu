// Needs sm_100a. With an argument, it first asks which device it has.
#include "expect.h"

__global__ void multiply(unsigned* out) {
  __shared__ unsigned columns;
  __shared__ unsigned long long done;
  unsigned slot = __cvta_generic_to_shared(&columns), value;
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 32;" ::"r"(slot)
               : "memory");
  __syncthreads();
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %1, 0;"
      " tcgen05.mma.cta_group::1.kind::f16 [%0], %2, %2, %1, {%1, %1, %1, %1}, p; }" ::"r"(columns),
      "r"(0), "l"(0ull));
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64 [%0];" ::"l"(&done));
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1];" : "=r"(value) : "r"(columns));
  asm volatile("tcgen05.wait::ld.sync.aligned; tcgen05.fence::after_thread_sync;");
  out[value] = threadIdx.x;
}

int main(int argc, char**) {
  int major;
  unsigned* out;
  OK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
  EXPECT(argc == 1 || major == 10);
  OK(cudaMalloc(&out, 128));
  multiply<<<1, 32>>>(out);
  OK(cudaDeviceSynchronize());
}
