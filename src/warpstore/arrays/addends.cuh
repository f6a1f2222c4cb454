// The 16-bit floats, without the toolkit's headers, which take a second to compile.
#pragma once

#include <warpstore/atomics.cuh>

using namespace ws::detail;

struct Half {
  u16 bits;

  __device__ Half operator+(Half other) const {
    Half sum;
    asm("add.f16 %0, %1, %2;" : "=h"(sum.bits) : "h"(bits), "h"(other.bits));
    return sum;
  }
};

struct BrainFloat {
  u16 bits;

  __device__ BrainFloat operator+(BrainFloat other) const {
    float sum = __uint_as_float(u32(bits) << 16) + __uint_as_float(u32(other.bits) << 16);
    u32 wide = __float_as_uint(sum);
    return {u16(sum != sum ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16)};  // ties to even
  }
};
