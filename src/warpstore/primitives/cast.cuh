// Reading numbers of one type as another, with a range check. The host side is cast.py.
#pragma once

#include <warpstore/faults.cuh>

using namespace ws::detail;

struct Cast {
  // The numbers are those of Kind in compiler/parameters.py.
  enum Kind : u32 { kSigned = 1, kUnsigned = 2, kFloat = 3 };

  Kind kind;  // of the source, as is `bytes`
  u32 bytes;
  long long least;  // the target's range. A float keeps its type, and only must not be NaN
  u64 greatest;
  u64 check;      // the code by which runtime/cast_checks.py words the error
  u32* rejected;  // a flag in host memory, or null in a CUDA graph, where nobody would read it

  // Reads a number, sign-extended to 64 bits. If it does not fit, reports that and returns false.
  __device__ __forceinline__ bool load(const void* source, u64 at, u64& bits,
                                       const Faults& faults) const {
    bits = bytes == 8   ? static_cast<const u64*>(source)[at]
           : bytes == 4 ? static_cast<const u32*>(source)[at]
           : bytes == 2 ? static_cast<const u16*>(source)[at]
                        : static_cast<const u8*>(source)[at];
    u64 sign = u64(1) << (8 * bytes - 1), infinity = bytes == 4 ? 0xffull << 23 : 0x7ffull << 52;
    bool is_negative = kind == kSigned && bits >= sign;
    if (is_negative) bits |= -sign;
    bool fits = kind == kFloat ? (bits & ~sign) <= infinity
                : is_negative  ? static_cast<long long>(bits) >= least
                               : bits <= greatest;
    if (fits) return true;
    if (rejected)
      store_to_host(rejected, 1);
    else
      Faults(faults).report(kind == kFloat ? Cause::kNanKey : Cause::kLossyCast, bits, check);
    return false;
  }
};
