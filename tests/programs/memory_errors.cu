// Reaches memory through a pointer that a kernel loads. The argument names where that points.
#include <cuda_runtime.h>

#include <string>

__device__ int variable[4];
__constant__ int constant[4];

__global__ void follow(int** table, int* out) {
  *out = 1 + (*table)[3];  // THE ACCESS
}

#ifdef HEAP
__global__ void allocate(int** table) { *table = static_cast<int*>(malloc(16)); }
#endif

int main(int, char** words) {
  std::string target = words[1];
  int **table, *out, *pointer;
  cudaMalloc(&table, sizeof pointer);
  cudaMalloc(&out, sizeof(int));
  // This loads the module, which could otherwise be given memory that has been freed.
  cudaGetSymbolAddress(reinterpret_cast<void**>(&pointer), variable);
  if (target == "null") {
    pointer = nullptr;
  } else if (target == "constant") {
    cudaGetSymbolAddress(reinterpret_cast<void**>(&pointer), constant);
  } else if (target == "managed") {
    cudaMallocManaged(&pointer, 16);
  } else if (target != "variable") {
    size_t bytes = target == "short" ? 12 : 16;
    cudaMalloc(&pointer, bytes);
    cudaMemset(pointer, 0, bytes);
  }
  if (target == "freed") cudaFree(pointer);
  cudaMemcpy(table, &pointer, sizeof pointer, cudaMemcpyHostToDevice);
#ifdef HEAP
  allocate<<<1, 1>>>(table);
#endif
  follow<<<1, 1>>>(table, out);
  return cudaDeviceSynchronize();
}
