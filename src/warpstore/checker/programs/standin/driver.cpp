// The calls that look up a function of the CUDA driver, or return one of its strings.

#include <cuda.h>
#include <dlfcn.h>

#include <cctype>
#include <cstring>
#include <string>

#include "channel.h"

namespace {

// Every function of the driver has a forwarder, so one that warpstore lacks fails when it is
// called, and is then named. Programs often look up more than they use.
void* find_function(const char* name) {
  if (std::strncmp(name, "cu", 2) || !std::isupper(name[2])) return nullptr;
  for (const char* version : {"", "_v2", "_v3", "_v4"}) {
    if (void* found = dlsym(RTLD_DEFAULT, (name + std::string(version)).c_str())) {
      Dl_info theirs, ours;
      dladdr(found, &theirs);
      dladdr(reinterpret_cast<void*>(find_function), &ours);
      if (theirs.dli_fbase == ours.dli_fbase) return found;
    }
  }
  return nullptr;
}

CUresult describe(CUresult error, const char** text, bool as_name) {
  if (!text) return CUDA_ERROR_INVALID_VALUE;
  const char* found = standin::error_text("describeDriverError", error, as_name);
  *text = *found ? found : nullptr;
  return *found ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

extern "C" {

cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long,
                                    cudaDriverEntryPointQueryResult* outcome) {
  if (!name || !function) return standin::note(cudaErrorInvalidValue);
  *function = find_function(name);
  if (outcome) {
    *outcome = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  }
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* outcome) {
  return cudaGetDriverEntryPoint(name, function, flags, outcome);
}

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* outcome) {
  if (!name || !function) return CUDA_ERROR_INVALID_VALUE;
  *function = find_function(name);
  if (outcome) {
    *outcome = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  }
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** text) { return describe(error, text, true); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  return describe(error, text, false);
}

}  // extern "C"
