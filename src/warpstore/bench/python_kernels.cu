// The C++ versions of the kernels in python_kernels.py. A warp gathers a row.
#include <warpstore.cuh>

using u64 = unsigned long long;

enum Method { kIndex, kCursor, kRead };

template <Method method>
__global__ void gather(ws::Array<const unsigned> x, const long long* rows, u64 count,
                       unsigned width, unsigned* out) {
  u64 warp = (u64(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  unsigned lane = threadIdx.x % 32;
  if (warp >= count) return;
  u64 first = rows[warp] * width;
  out += warp * width;
  if constexpr (method == kIndex) {
    for (unsigned k = lane; k < width; k += 32) out[k] = x[first + k];
  } else if constexpr (method == kCursor) {
    auto cursor = x.cursor();
    for (unsigned k = lane; k < width; k += 32) out[k] = cursor[first + k];
  } else {
    x.read(first, width, out);
  }
}
