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
// These announce an atomic. Only an exchange or a compare-and-swap can take a lock.
WS_MARK(mark_update, "updates")
WS_MARK(mark_exchange, "exchanges")
#undef WS_MARK

// Where the element of the announced atomic is held, or null once the atomic is done. In between,
// the thread's atomic accesses to that address count as the container's.
__device__ __forceinline__ void mark_held(const void* address) {
  asm volatile("{ .reg .b64 __ws_held; mad.lo.u64 __ws_held, %0, 0, 0; }" ::"l"(address));
}

}  // namespace detail
}  // namespace ws
