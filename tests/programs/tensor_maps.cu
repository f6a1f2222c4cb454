// Encodes tensor maps in the way that its first argument names, and copies tiles through them.
#include <cuda.h>

#include <cstring>
#include <string>

#include "expect.h"

constexpr int kSide = 32, kBox = 8, kTile = kBox * kBox, kX = 28, kY = 8;

__constant__ CUtensorMap in_constant;
__device__ CUtensorMap in_global;

// Static and dynamic shared memory of different alignments, which the checker must leave intact.
template <bool kIm2col = false>
__device__ void reverse_tile(const CUtensorMap* map, int* out) {
  extern __shared__ __align__(1024) int tile[];
  __shared__ unsigned long long full;
  unsigned barrier = __cvta_generic_to_shared(&full), to = __cvta_generic_to_shared(tile);
  if (threadIdx.x == 0) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map));
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(barrier) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier),
                 "r"(4 * kTile));
    if (kIm2col) {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
          " [%0], [%1, {8, 2, 1}], [%2], {%3};" ::"r"(to),
          "l"(map), "r"(barrier), "h"(short(0))
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%3, %4}], [%2];" ::"r"(to),
          "l"(map), "r"(barrier), "r"(kX), "r"(kY)
          : "memory");
    }
  }
  __syncthreads();
  for (unsigned landed = 0; !landed;) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
        : "=r"(landed)
        : "r"(barrier)
        : "memory");
  }
  // An index that comes from memory, so that the accesses are checked.
  int slot = out[threadIdx.x], value = tile[slot];
  __syncthreads();
  tile[kTile - 1 - slot] = value;
  __syncthreads();
  out[threadIdx.x] = tile[slot];
}

// The first parameter leaves the map to be aligned.
__global__ void from_parameter(char, const __grid_constant__ CUtensorMap map, int* out) {
  reverse_tile(&map, out);
}
__global__ void from_constant(int* out) { reverse_tile(&in_constant, out); }
__global__ void from_global(const CUtensorMap* map, int* out) { reverse_tile(map, out); }
__global__ void from_pixels(const __grid_constant__ CUtensorMap map, int* out) {
  reverse_tile<true>(&map, out);
}

int* counting_from(int first, int count) {
  int *values, host[kSide * kSide];
  for (int i = 0; i < count; ++i) host[i] = first + i;
  OK(cudaMalloc(&values, 4 * count));
  OK(cudaMemcpy(values, host, 4 * count, cudaMemcpyHostToDevice));
  return values;
}

template <typename Launch, typename Element>
void expect_tile(Launch launch, Element element) {
  int *out = counting_from(0, kTile), got[kTile];
  launch(out);
  OK(cudaMemcpy(got, out, sizeof got, cudaMemcpyDeviceToHost));
  for (int i = 0; i < kTile; ++i) EXPECT(got[kTile - 1 - i] == element(i / kBox, i % kBox));
}

// The box hangs over the right edge, where it is filled with zeros.
auto box_of(int first) {
  return [=](int y, int x) { return kX + x < kSide ? first + (kY + y) * kSide + kX + x : 0; };
}

template <typename Function>
Function* looked_up(const char* name, Function*) {
  void* found = nullptr;
  cudaDriverEntryPointQueryResult outcome;
  OK(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault, &outcome));
  EXPECT(found && outcome == cudaDriverEntryPointSuccess);
  return reinterpret_cast<Function*>(found);
}

CUresult encode(decltype(&cuTensorMapEncodeTiled) tiled, CUtensorMap* map, int* values,
                unsigned rank = 2, unsigned width = kBox) {
  cuuint64_t sizes[] = {kSide, kSide}, strides[] = {4 * kSide};
  cuuint32_t box[] = {width, kBox}, steps[] = {1, 1};
  return tiled(map, CU_TENSOR_MAP_DATA_TYPE_INT32, rank, values, sizes, strides, box, steps,
               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
               CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

void tiles() {
  CUtensorMap map, *address;
  int* values = counting_from(1, kSide * kSide);
  EXPECT(!encode(looked_up("cuTensorMapEncodeTiled", cuTensorMapEncodeTiled), &map, values));
  expect_tile([&](int* out) { from_parameter<<<1, kTile, 4 * kTile>>>(0, map, out); }, box_of(1));

  EXPECT(!cuTensorMapReplaceAddress(&map, counting_from(5000, kSide * kSide)));
  OK(cudaMemcpyToSymbol(in_constant, &map, sizeof map));
  expect_tile([](int* out) { from_constant<<<1, kTile, 4 * kTile>>>(out); }, box_of(5000));

  EXPECT(!encode(cuTensorMapEncodeTiled, &map, values));
  OK(cudaMemcpyToSymbol(in_global, &map, sizeof map));
  OK(cudaGetSymbolAddress((void**)&address, in_global));
  expect_tile([&](int* out) { from_global<<<1, kTile, 4 * kTile>>>(address, out); }, box_of(1));
}

// Two images of 16 pixels, each of kSide channels.
void pixels() {
  CUtensorMap map;
  cuuint64_t sizes[] = {kSide, 16, 2}, strides[] = {4 * kSide, 4 * kSide * 16};
  cuuint32_t steps[] = {1, 1, 1};
  int lower[] = {0}, upper[] = {-1};
  EXPECT(!cuTensorMapEncodeIm2col(
      &map, CU_TENSOR_MAP_DATA_TYPE_INT32, 3, counting_from(0, kSide * kSide), sizes, strides,
      lower, upper, kBox, kBox, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
      CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  expect_tile([&](int* out) { from_pixels<<<1, kTile, 4 * kTile>>>(map, out); },
              [](int pixel, int channel) { return (16 + 2 + pixel) * kSide + 8 + channel; });
}

void refusals() {
  CUtensorMap maps[2], *misaligned = (CUtensorMap*)((char*)maps + 8);
  int* values = counting_from(0, kSide * kSide);
  auto* tiled = cuTensorMapEncodeTiled;
  EXPECT(encode(tiled, misaligned, values) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(encode(tiled, maps, values + 1) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(encode(tiled, maps, values, 1000) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(encode(tiled, maps, values, 2, 512) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(!encode(tiled, maps, values));
  EXPECT(cuTensorMapReplaceAddress(maps, values + 1) == CUDA_ERROR_INVALID_VALUE);
  OK(cudaGetLastError());
}

void queries() {
  int version, count, supported;
  CUdevice device;
  char name[4];
  const char* text;
  EXPECT(!cuInit(0) && !cuDriverGetVersion(&version) && version >= 13000);
  EXPECT(!cuDeviceGetCount(&count) && count == 1);
  EXPECT(cuDeviceGet(&device, 1) == CUDA_ERROR_INVALID_DEVICE && !cuDeviceGet(&device, 0));
  EXPECT(!cuDeviceGetName(name, sizeof name, device) && std::strlen(name) == 3);
  EXPECT(
      !cuDeviceGetAttribute(&supported, CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED, device));
  EXPECT(supported);
  EXPECT(!cuGetErrorName(CUDA_ERROR_INVALID_VALUE, &text));
  EXPECT(!std::strcmp(text, "CUDA_ERROR_INVALID_VALUE"));
  EXPECT(!cuGetErrorString(CUDA_ERROR_INVALID_VALUE, &text) &&
         !std::strcmp(text, "invalid argument"));
  EXPECT(cuGetErrorName(CUresult(777), &text) == CUDA_ERROR_INVALID_VALUE && !text);
  void* found = &found;
  cudaDriverEntryPointQueryResult outcome;
  OK(cudaGetDriverEntryPointByVersion("cuNothing", &found, 12000, cudaEnableDefault, &outcome));
  EXPECT(!found && outcome == cudaDriverEntryPointSymbolNotFound);
}

void fills() {
  unsigned seen[6];
  int* values = counting_from(0, 6);
  auto start = reinterpret_cast<CUdeviceptr>(values);
  EXPECT(!cuMemsetD32Async(start, 0xFEDCBA98, 2, nullptr) && !cuMemsetD32(start + 16, 7, 1));
  EXPECT(!cuMemsetD16Async(start + 8, 0x8001, 2, nullptr) && !cuMemsetD16(start + 10, 5, 1));
  EXPECT(!cuMemsetD8Async(start + 12, 0x80, 3, nullptr) && !cuMemsetD8(start + 13, 1, 1));
  EXPECT(!cuMemsetD32(start + 20, 9, 0));
  EXPECT(cuMemsetD32(start + 2, 0, 1) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(cuMemsetD32(start, 0, 1 << 28) == CUDA_ERROR_INVALID_VALUE);
  OK(cudaMemcpy(seen, values, sizeof seen, cudaMemcpyDeviceToHost));
  unsigned expected[] = {0xFEDCBA98, 0xFEDCBA98, 0x00058001, 0x00800180, 7, 5};
  EXPECT(!std::memcmp(seen, expected, sizeof seen));
}

int main(int, char** argv) {
  std::string how = argv[1];
  CUdeviceptr memory;
  if (how == "tiles") tiles();
  if (how == "pixels") pixels();
  if (how == "refusals") refusals();
  if (how == "queries") queries();
  if (how == "fills") fills();
  if (how == "linked") cuMemAlloc(&memory, 4);
  if (how == "looked-up") looked_up("cuMemAlloc", cuMemAlloc)(&memory, 4);
}
