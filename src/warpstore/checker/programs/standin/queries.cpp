// The calls that fill a struct, whose layout only the toolkit's headers know, or return a string.

#include <map>
#include <mutex>
#include <string>
#include <tuple>

#include "channel.h"

using standin::call;
using standin::Word;
using standin::words;

const char* standin::error_text(const char* describer, int error, bool as_name) {
  using Texts = std::map<std::tuple<std::string, int, bool>, std::array<char, 256>>;
  static Texts* const texts = new Texts;  // callers keep the pointers forever
  static std::mutex turn;
  std::lock_guard<std::mutex> held(turn);
  auto& text = (*texts)[{describer, error, as_name}];
  if (!text[0]) call(describer, words(text.data(), text.size(), error, as_name));
  return text.data();
}

const char* cudaGetErrorName(cudaError_t error) {
  return standin::error_text("describeError", error, true);
}

const char* cudaGetErrorString(cudaError_t error) {
  return standin::error_text("describeError", error, false);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  if (!p) return standin::note(cudaErrorInvalidValue);
  *p = {};
  cudaError_t status =
      call("describeDevice", words(device, p->name, sizeof p->name, &p->totalGlobalMem));
  auto fill = [&](auto& field, cudaDeviceAttr attribute) {
    int value = 0;
    if (status == cudaSuccess) status = cudaDeviceGetAttribute(&value, attribute, device);
    field = value;
  };
  for (int axis = 0; axis < 3; ++axis) {
    fill(p->maxThreadsDim[axis], cudaDeviceAttr(cudaDevAttrMaxBlockDimX + axis));
    fill(p->maxGridSize[axis], cudaDeviceAttr(cudaDevAttrMaxGridDimX + axis));
  }
  fill(p->asyncEngineCount, cudaDevAttrAsyncEngineCount);
  fill(p->canMapHostMemory, cudaDevAttrCanMapHostMemory);
  fill(p->clusterLaunch, cudaDevAttrClusterLaunch);
  fill(p->concurrentKernels, cudaDevAttrConcurrentKernels);
  fill(p->concurrentManagedAccess, cudaDevAttrConcurrentManagedAccess);
  fill(p->cooperativeLaunch, cudaDevAttrCooperativeLaunch);
  fill(p->ECCEnabled, cudaDevAttrEccEnabled);
  fill(p->globalL1CacheSupported, cudaDevAttrGlobalL1CacheSupported);
  fill(p->hostRegisterSupported, cudaDevAttrHostRegisterSupported);
  fill(p->l2CacheSize, cudaDevAttrL2CacheSize);
  fill(p->localL1CacheSupported, cudaDevAttrLocalL1CacheSupported);
  fill(p->major, cudaDevAttrComputeCapabilityMajor);
  fill(p->managedMemory, cudaDevAttrManagedMemory);
  fill(p->maxBlocksPerMultiProcessor, cudaDevAttrMaxBlocksPerMultiprocessor);
  fill(p->maxThreadsPerBlock, cudaDevAttrMaxThreadsPerBlock);
  fill(p->maxThreadsPerMultiProcessor, cudaDevAttrMaxThreadsPerMultiProcessor);
  fill(p->memoryBusWidth, cudaDevAttrGlobalMemoryBusWidth);
  fill(p->memoryPoolsSupported, cudaDevAttrMemoryPoolsSupported);
  fill(p->memPitch, cudaDevAttrMaxPitch);
  fill(p->minor, cudaDevAttrComputeCapabilityMinor);
  fill(p->multiProcessorCount, cudaDevAttrMultiProcessorCount);
  fill(p->pciBusID, cudaDevAttrPciBusId);
  fill(p->pciDeviceID, cudaDevAttrPciDeviceId);
  fill(p->pciDomainID, cudaDevAttrPciDomainId);
  fill(p->regsPerBlock, cudaDevAttrMaxRegistersPerBlock);
  fill(p->regsPerMultiprocessor, cudaDevAttrMaxRegistersPerMultiprocessor);
  fill(p->reservedSharedMemPerBlock, cudaDevAttrReservedSharedMemoryPerBlock);
  fill(p->sharedMemPerBlock, cudaDevAttrMaxSharedMemoryPerBlock);
  fill(p->sharedMemPerBlockOptin, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  fill(p->sharedMemPerMultiprocessor, cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  fill(p->streamPrioritiesSupported, cudaDevAttrStreamPrioritiesSupported);
  fill(p->textureAlignment, cudaDevAttrTextureAlignment);
  fill(p->texturePitchAlignment, cudaDevAttrTexturePitchAlignment);
  fill(p->totalConstMem, cudaDevAttrTotalConstantMemory);
  fill(p->unifiedAddressing, cudaDevAttrUnifiedAddressing);
  fill(p->warpSize, cudaDevAttrWarpSize);
  return status;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  if (!attributes) return standin::note(cudaErrorInvalidValue);
  struct {
    Word threads, static_shared, dynamic_shared, registers, ptx, binary;
    Word cluster[3], needs_cluster, non_portable;
  } told = {};
  cudaError_t status = call("describeKernel", words(&told, kernel));
  *attributes = {};
  attributes->maxThreadsPerBlock = told.threads;
  attributes->sharedSizeBytes = told.static_shared;
  attributes->maxDynamicSharedSizeBytes = told.dynamic_shared;
  attributes->numRegs = told.registers;
  attributes->ptxVersion = told.ptx;
  attributes->binaryVersion = told.binary;
  attributes->requiredClusterWidth = told.cluster[0];
  attributes->requiredClusterHeight = told.cluster[1];
  attributes->requiredClusterDepth = told.cluster[2];
  attributes->clusterDimMustBeSet = told.needs_cluster;
  attributes->nonPortableClusterSizeAllowed = told.non_portable;
  attributes->preferredShmemCarveout = cudaSharedmemCarveoutDefault;
  return status;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  if (!attributes) return standin::note(cudaErrorInvalidValue);
  *attributes = {};
  cudaError_t status = call("describePointer", words(&attributes->type, pointer));
  bool known = attributes->type != cudaMemoryTypeUnregistered;
  attributes->device = known ? 0 : cudaInvalidDeviceId;
  if (known) attributes->devicePointer = const_cast<void*>(pointer);
  if (attributes->type != cudaMemoryTypeDevice)
    attributes->hostPointer = const_cast<void*>(pointer);
  return status;
}
