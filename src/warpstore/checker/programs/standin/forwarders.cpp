// Every function of the CUDA runtime and driver that the other files do not define. warpstore
// serves the call, or reports it as unsupported.
//
// Their arguments are pointers, integers and small structs of integers, which all travel as
// machine words. A forwarder passes on as many words as any served call has; the rest are ignored.

#include <array>
#include <cstdint>

// channel.h would bring in the real declarations, which the forwarders contradict.
enum cudaError : unsigned;
namespace standin {
using Word = std::uint64_t;
cudaError call(const char* name, const std::array<Word, 16>& words);
cudaError call_driver(const char* name, const std::array<Word, 16>& words);
}  // namespace standin
using standin::Word;

#define PARAMETERS                                                                                \
  Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k, Word l, \
      Word m, Word n, Word o, Word p
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p

// All work is done in the order of the calls, so a thread's own default stream is like any other.
#define FORWARD(name, through)                                                              \
  extern "C" {                                                                              \
  [[gnu::weak]] cudaError name(PARAMETERS) { return standin::through(#name, {ARGUMENTS}); } \
  cudaError name##_ptds(PARAMETERS) { return name(ARGUMENTS); }                             \
  cudaError name##_ptsz(PARAMETERS) { return name(ARGUMENTS); }                             \
  }

FORWARD(__cudaLaunchKernel, call)
// Made from the toolkit's headers when the library is built.
#include "functions.inc"
