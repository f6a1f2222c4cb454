// Copies the last box of a tensor to shared memory. The argument names what is too small.
#include <cuda.h>
#include <cuda_runtime.h>

#include <string>

constexpr int kSide = 32, kBoxRows = 8, kBoxBytes = kBoxRows * kSide * sizeof(int);

__global__ void load_box(const __grid_constant__ CUtensorMap map, int row, int* out) {
  extern __shared__ __align__(128) int tile[];
  __shared__ long long full;
  unsigned at = __cvta_generic_to_shared(&full), to = __cvta_generic_to_shared(tile), done = 0;
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(at) : "memory");
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(at), "n"(kBoxBytes));
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {0, %2}], [%3];" ::"r"(to),
      "l"(&map), "r"(row), "r"(at)
      : "memory");
  while (!done) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(at)
        : "memory");
  }
  *out = tile[0];
}

int main(int, char** words) {
  std::string small = words[1];
  int *tensor, *out;
  cudaMalloc(&tensor, (kSide * kSide - (small != "tile")) * sizeof(int));
  cudaMalloc(&out, sizeof(int));
  CUtensorMap map;
  cuuint64_t sizes[] = {kSide, kSide}, strides[] = {kSide * sizeof(int)};
  cuuint32_t box[] = {kSide, kBoxRows}, steps[] = {1, 1};
  cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_INT32, 2, tensor, sizes, strides, box, steps,
                         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
                         CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  int row = kSide - kBoxRows - (small == "nothing");
  load_box<<<1, 1, kBoxBytes - 16 * (small == "tile")>>>(map, row, out);
  return cudaDeviceSynchronize();
}
