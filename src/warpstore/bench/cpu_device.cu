// The same two kernels as in numba_simulator.py.
constexpr int kBlockThreads = 256;

extern "C" __global__ void saxpy(float a, const float* x, float* y, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) y[i] = a * x[i] + y[i];
}

extern "C" __global__ void reduction(const float* x, float* sums) {
  __shared__ float partial[kBlockThreads];
  int t = threadIdx.x;
  partial[t] = x[blockIdx.x * blockDim.x + t];
  __syncthreads();
  for (int half = kBlockThreads / 2; half; half /= 2) {
    if (t < half) partial[t] += partial[t + half];
    __syncthreads();
  }
  if (t == 0) sums[blockIdx.x] = partial[0];
}
