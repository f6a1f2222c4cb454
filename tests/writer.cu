#include <warpstore.cuh>

__global__ void copy_into(ws::Array<unsigned> y, ws::Array<const unsigned> x, int flush,
                          int forever) {
  unsigned long long first = blockIdx.x * blockDim.x + threadIdx.x;
  for (auto i = first; i < y.size(); i += gridDim.x * blockDim.x) y.store(i, x[i]);
  if (flush) y.flush(0, y.size());
  // Until a read fails, and so gives zero.
  for (auto i = first * 1024; forever && x[i % x.size()]; i += 1024 * 33) {
  }
}
