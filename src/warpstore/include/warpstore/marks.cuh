// Tells the race checker of an access to a container's own bytes, wherever they are held now.
//
// A mark is an instruction whose result nothing reads, so it costs a kernel nothing. The checker
// knows it by the name of its register, which also gives the size of an element.
#pragma once

#include "atomics.cuh"

namespace ws {
namespace detail {

// `verb` is reads or writes, or announces an atomic: updates, or exchanges, which can take a lock.
// Use it right in the function that users call. PTX names an inlined function's caller by position
// alone, so from any deeper, the calls on two of the user's lines could not be told apart.
#define WS_DETAIL_MARK(verb, Value, container, offset, bytes)          \
  asm volatile("{ .reg .b64 __ws_" #verb "_%3; mad.lo.u64 __ws_" #verb \
               "_%3, %0, %1, %2; }" ::"l"(container),                  \
               "l"(static_cast<unsigned long long>(offset)),           \
               "l"(static_cast<unsigned long long>(bytes)), "n"(sizeof(Value)))

// Where the element of the announced atomic is held, or null once the atomic is done. In between,
// the thread's atomic accesses to that address count as the container's.
__device__ __forceinline__ void mark_held(const void* address) {
  asm volatile("{ .reg .b64 __ws_held; mad.lo.u64 __ws_held, %0, 0, 0; }" ::"l"(address));
}

}  // namespace detail
}  // namespace ws
