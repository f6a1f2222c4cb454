// What nvcc's generated code calls, and the calls that take a launch's struct or a host function.

#include <fatbinary_section.h>

#include <cstring>

#include "channel.h"

using standin::call;
using standin::defer;
using standin::words;

namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
};

// A stack, since the arguments of one launch may make another. It outlives the thread's
// destructors, after which those of globals may still launch.
constexpr int kDeepestLaunch = 32;
thread_local Configuration configurations[kDeepestLaunch];
thread_local int depth = 0;

// A cudaLaunchConfig_t with the attributes that matter here. The other end is launch_config.py.
// Launches never overlap, so the attributes that allow them to are left out.
struct FlatConfig {
  dim3 grid, block, cluster;
  unsigned cooperative;
  size_t shared;
  cudaStream_t stream;
};

cudaError_t call_with_config(const char* name, const void* first, const void* kernel,
                             const cudaLaunchConfig_t* config) {
  if (!config || (config->numAttrs && !config->attrs)) return standin::note(cudaErrorInvalidValue);
  FlatConfig flat = {config->gridDim,          config->blockDim, {0, 0, 0}, 0,
                     config->dynamicSmemBytes, config->stream};
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    cudaLaunchAttributeID id = config->attrs[i].id;
    const cudaLaunchAttributeValue& value = config->attrs[i].val;
    if (id == cudaLaunchAttributeCooperative) flat.cooperative = value.cooperative;
    if (id == cudaLaunchAttributeClusterDimension) {
      flat.cluster = {value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
    }
  }
  return call(name, words(first, kernel, &flat));
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void* wrapper) {
  auto* binary = static_cast<const __fatBinC_Wrapper_t*>(wrapper);
  if (binary->version == FATBINC_LINK_VERSION) {
    // Linked device code has no PTX, but each of the files that went into it does.
    for (auto* part = static_cast<void**>(binary->filename_or_fatbins); *part; ++part) {
      defer("registerCode", words(wrapper, *part));
    }
  } else {
    defer("registerCode", words(wrapper, binary->data));
  }
  return static_cast<void**>(wrapper);
}

void __cudaRegisterFatBinaryEnd(void**) {}

void __cudaUnregisterFatBinary(void** module) { defer("unregisterCode", words(module)); }

void __cudaRegisterFunction(void** module, const char* stub, char*, const char* name, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  defer("registerKernel", words(module, stub, name, std::strlen(name)));
}

void __cudaRegisterVar(void** module, char* shadow, char*, const char* name, int, size_t, int,
                       int) {
  defer("registerVariable", words(module, shadow, name, std::strlen(name), false));
}

void __cudaRegisterManagedVar(void** module, void** pointer, char*, const char* name, int, size_t,
                              int, int) {
  defer("registerVariable", words(module, pointer, name, std::strlen(name), true));
}

char __cudaInitModule(void** module) { return call("loadModule", words(module)) == cudaSuccess; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  if (depth == kDeepestLaunch) return standin::note(cudaErrorInvalidConfiguration);
  configurations[depth++] = {grid, block, shared, stream};
  return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  if (depth == 0) return standin::note(cudaErrorMissingConfiguration);
  const Configuration& top = configurations[--depth];
  *grid = top.grid;
  *block = top.block;
  *shared = top.shared;
  *stream = top.stream;
  return cudaSuccess;
}

// A kernel's handle is the address of its host stub.
cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* stub) {
  *kernel = static_cast<cudaKernel_t>(const_cast<void*>(stub));
  return cudaSuccess;
}

cudaError_t cudaGetKernel(cudaKernel_t* kernel, const void* stub) {
  return __cudaGetKernel(kernel, stub);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** args) {
  return call_with_config("configuredLaunch", args, kernel, config);
}

cudaError_t cudaOccupancyMaxActiveClusters(int* count, const void* kernel,
                                           const cudaLaunchConfig_t* config) {
  return call_with_config("maxActiveClusters", count, kernel, config);
}

cudaError_t cudaOccupancyMaxPotentialClusterSize(int* size, const void* kernel,
                                                 const cudaLaunchConfig_t* config) {
  return call_with_config("maxPotentialClusterSize", size, kernel, config);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  cudaError_t status = cudaStreamSynchronize(stream);
  if (status == cudaSuccess) function(data);
  return status;
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void* data,
                                  unsigned) {
  cudaError_t status = cudaStreamSynchronize(stream);
  if (status == cudaErrorInvalidResourceHandle) return status;
  callback(stream, status, data);
  return cudaSuccess;
}

}  // extern "C"
