// Prepares and verifies outputs on the device, since copies over the bus would take far longer.

__device__ inline long long first_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

__device__ inline bool agree(unsigned a, unsigned b, float) { return a == b; }

// Two fp16 numbers. A NaN agrees with nothing.
__device__ inline bool agree(unsigned short a, unsigned short b, float tolerance) {
  float x, y;
  asm("cvt.f32.f16 %0, %2; cvt.f32.f16 %1, %3;" : "=f"(x), "=f"(y) : "h"(a), "h"(b));
  return fabsf(x - y) <= tolerance;
}

__global__ void copy_words(const void* from, void* to, long long count) {
  for (long long i = first_index(); i < count; i += gridDim.x * blockDim.x) {
    static_cast<unsigned*>(to)[i] = static_cast<const unsigned*>(from)[i];
  }
}

template <class Word>
__global__ void compare(const void* result, const void* reference, long long count, float tolerance,
                        unsigned* wrong_threads) {
  auto a = static_cast<const Word*>(result), b = static_cast<const Word*>(reference);
  bool right = true;
  for (long long i = first_index(); i < count; i += gridDim.x * blockDim.x) {
    right &= agree(a[i], b[i], tolerance);
  }
  if (!right) atomicAdd(wrong_threads, 1);
}
