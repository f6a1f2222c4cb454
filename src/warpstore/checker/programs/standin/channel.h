// The program's end of the socket to warpstore. The other end is channel.py.
//
// A call is a name and its arguments as machine words. Until warpstore returns the call's status,
// it may ask to read, write or map the program's memory, so nothing here knows what the words mean.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

namespace standin {

using Word = std::uint64_t;
using Words = std::array<Word, 16>;

// Calls from several threads are serialised. A failure becomes the thread's last error.
cudaError_t call(const char* name, const Words& words);

// For a call of the driver, which leaves the runtime's last error alone. The status is a CUresult.
cudaError_t call_driver(const char* name, const Words& words);

// For a call that may come before `main`. It is sent ahead of the next one, so that a program can
// still fork before it first uses CUDA.
void defer(const char* name, const Words& words);

// Makes `status` the thread's last error if it is an error, and returns it.
cudaError_t note(cudaError_t status);

// Returns the text that the call `describer` gives for an error. It stays valid for ever.
const char* error_text(const char* describer, int error, bool as_name);

template <typename... Arguments>
Words words(Arguments... arguments) {
  return {(Word)arguments...};
}

}  // namespace standin
