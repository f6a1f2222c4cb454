// The functions behind Numba's `cuda.cg.this_grid().sync()`, renamed because the CUDA headers
// already declare the real names.
#include <cooperative_groups.h>

extern "C" __device__ unsigned long long __ws_this_grid(int) { return 0; }

extern "C" __device__ int __ws_sync(unsigned long long, int) {
  cooperative_groups::this_grid().sync();
  return 0;
}
