// Ordinary race-free kernels, on which the checker's slowdown is measured. Sizes divide evenly.

constexpr int kBlockThreads = 256;  // these four are shared with checker_workloads.py
constexpr int kRadius = 3;
constexpr int kTile = 16;
constexpr int kBins = 256;

__device__ int global_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void saxpy(float a, const float* x, float* y) {
  int i = global_index();
  y[i] = a * x[i] + y[i];
}

// `in` has kRadius more elements than `out` at each end.
__global__ void stencil(const float* in, float* out) {
  __shared__ float window[kBlockThreads + 2 * kRadius];
  int t = threadIdx.x, i = global_index();
  window[t] = in[i];
  if (t < 2 * kRadius) window[t + kBlockThreads] = in[i + kBlockThreads];
  __syncthreads();
  float sum = 0;
  for (int k = 0; k <= 2 * kRadius; ++k) sum += window[t + k];
  out[i] = sum;
}

__global__ void matmul(const float* a, const float* b, float* c, int n) {
  __shared__ float a_tile[kTile][kTile], b_tile[kTile][kTile];
  int x = threadIdx.x, y = threadIdx.y;
  int row = blockIdx.y * kTile + y, column = blockIdx.x * kTile + x;
  float sum = 0;
  for (int start = 0; start < n; start += kTile) {
    a_tile[y][x] = a[row * n + start + x];
    b_tile[y][x] = b[(start + y) * n + column];
    __syncthreads();
    for (int k = 0; k < kTile; ++k) sum += a_tile[y][k] * b_tile[k][x];
    __syncthreads();
  }
  c[row * n + column] = sum;
}

__global__ void reduce(const float* in, float* sums) {
  __shared__ float partial[kBlockThreads];
  int t = threadIdx.x;
  partial[t] = in[global_index()];
  __syncthreads();
  for (int half = kBlockThreads / 2; half > 0; half /= 2) {
    if (t < half) partial[t] += partial[t + half];
    __syncthreads();
  }
  if (t == 0) sums[blockIdx.x] = partial[0];
}

__global__ void histogram(const unsigned char* in, unsigned* counts) {
  static_assert(kBins == kBlockThreads);
  __shared__ unsigned bins[kBins];
  int t = threadIdx.x;
  bins[t] = 0;
  __syncthreads();
  atomicAdd(&bins[in[global_index()]], 1);
  __syncthreads();
  if (bins[t]) atomicAdd(&counts[t], bins[t]);
}

// An inclusive scan of each block, in place.
__global__ void scan_blocks(unsigned* data, unsigned* totals, int n) {
  __shared__ unsigned sums[kBlockThreads];
  int t = threadIdx.x, i = global_index();
  sums[t] = i < n ? data[i] : 0;
  __syncthreads();
  for (int distance = 1; distance < kBlockThreads; distance *= 2) {
    unsigned below = t >= distance ? sums[t - distance] : 0;
    __syncthreads();
    sums[t] += below;
    __syncthreads();
  }
  if (i < n) data[i] = sums[t];
  if (t == kBlockThreads - 1) totals[blockIdx.x] = sums[t];
}

__global__ void add_totals(unsigned* data, const unsigned* totals, int n) {
  int i = global_index();
  if (blockIdx.x > 0 && i < n) data[i] += totals[blockIdx.x - 1];
}

__global__ void count_under_lock(int* lock, int* count) {
  if (threadIdx.x != 0) return;
  while (atomicCAS(lock, 0, 1) != 0) {
  }
  __threadfence();
  *count += 1;
  __threadfence();
  atomicExch(lock, 0);
}
