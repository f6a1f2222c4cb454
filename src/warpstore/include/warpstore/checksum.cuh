// CRC-32C, by one thread. The table comes from store/rows.py.
#pragma once

#include "atomics.cuh"

namespace ws {
namespace detail {

struct Checksum {
  const u32* table;  // entry 256 k + b is the remainder of the byte b and k zero bytes

  // Of the key's 8 bytes and then the data.
  __device__ __noinline__ u32 of(u64 key, const char* data, u32 bytes) const {
    u32 crc = step(step(~u32(key)) ^ u32(key >> 32)), at = 0;
    u64 alignment = reinterpret_cast<u64>(data);
#pragma unroll 1
    for (; alignment % 16 == 0 && at + 16 <= bytes; at += 16) {
      uint4 words = *reinterpret_cast<const uint4*>(data + at);
      crc = step(step(step(step(crc ^ words.x) ^ words.y) ^ words.z) ^ words.w);
    }
#pragma unroll 1
    for (; alignment % 4 == 0 && at + 4 <= bytes; at += 4) {
      crc = step(crc ^ *reinterpret_cast<const u32*>(data + at));
    }
#pragma unroll 1
    for (; at < bytes; ++at) crc = crc >> 8 ^ entry(0, crc ^ u8(data[at]));
    return ~crc;
  }

 private:
  __device__ u32 entry(u32 zeros, u32 byte) const { return __ldg(table + 256 * zeros + u8(byte)); }

  __device__ u32 step(u32 word) const {
    return entry(3, word) ^ entry(2, word >> 8) ^ entry(1, word >> 16) ^ entry(0, word >> 24);
  }
};

}  // namespace detail
}  // namespace ws
