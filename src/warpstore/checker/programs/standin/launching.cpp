// What nvcc's generated code calls, and the launches that take a struct or a host function.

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
  bool cooperative = false;
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const cudaLaunchAttribute& attribute = config->attrs[i];
    if (attribute.id == cudaLaunchAttributeCooperative) cooperative = attribute.val.cooperative;
    if (attribute.id == cudaLaunchAttributeClusterDimension) {
      auto [x, y, z] = attribute.val.clusterDim;
      if (x * y * z > 1) return call("cudaLaunchKernelExC with clusters", {});
    }
  }
  auto* launch = cooperative ? cudaLaunchCooperativeKernel : cudaLaunchKernel;
  return launch(kernel, config->gridDim, config->blockDim, args, config->dynamicSmemBytes,
                config->stream);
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
