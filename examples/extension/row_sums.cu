// A kernel in a library of your own. run.py builds and calls it.
#include <cstring>
#include <warpstore.cuh>

__global__ void sum_rows(ws::Array<const float> x, const long long* rows, int count, float* sums) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  auto cursor = x.cursor();
  float sum = 0;
  for (unsigned k = 0; k < x.shape(1); ++k) sum += cursor[rows[i] * x.shape(1) + k];
  sums[i] = sum;
}

// Returns a cudaError_t.
extern "C" int row_sums(const void* view, size_t view_bytes, const long long* rows, int count,
                        float* sums, cudaStream_t stream) {
  ws::Array<const float> x;
  if (view_bytes != sizeof x) return cudaErrorInvalidValue;
  memcpy(&x, view, sizeof x);
  sum_rows<<<(count + 127) / 128, 128, 0, stream>>>(x, rows, count, sums);
  return cudaGetLastError();
}
