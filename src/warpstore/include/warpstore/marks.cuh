// Tells the race checker of an access to a container's own bytes, wherever they are held now.
//
// A mark is an instruction whose result nothing reads, so it costs a kernel nothing. The checker
// knows it by the name of its register, which also gives the size of an element.
#pragma once

#include "atomics.cuh"

namespace ws {
namespace detail {

#define WS_MARK(name, verb)                                                            \
  template <u64 kElementBytes>                                                         \
  __device__ __forceinline__ void name(const void* container, u64 offset, u64 bytes) { \
    asm volatile("{ .reg .b64 __ws_" verb "_%3; mad.lo.u64 __ws_" verb                 \
                 "_%3, %0, %1, %2; }" ::"l"(container),                                \
                 "l"(offset), "l"(bytes), "n"(kElementBytes));                         \
  }
WS_MARK(mark_read, "reads")
WS_MARK(mark_write, "writes")
// An atomic lies between these two.
WS_MARK(mark_update, "updates")
WS_MARK(mark_observe, "observes")
#undef WS_MARK

}  // namespace detail
}  // namespace ws
