// An order-preserving encoding of keys as unsigned words, and arrays of 4- or 8-byte words.
#pragma once

#include "../values.cuh"

namespace ws {
namespace detail {

// The numbers are those of Kind in compiler/parameters.py.
enum class KeyKind : u32 { kSigned = 1, kUnsigned = 2, kFloat = 3 };

struct KeyType {
  KeyKind kind;
  u32 bytes;

  template <class Key>
  __device__ static constexpr KeyType of() {
    return {Key(0.5) != Key(0) ? KeyKind::kFloat
            : Key(-1) / 2 == 0 ? KeyKind::kSigned
                               : KeyKind::kUnsigned,
            sizeof(Key)};
  }

  __device__ u64 sign() const { return u64(1) << (8 * bytes - 1); }
  __device__ u64 all_ones() const { return 2 * sign() - 1; }

  __device__ bool is_nan(u64 bits) const {
    u64 infinity = bytes == 4 ? 0xffull << 23 : 0x7ffull << 52;
    return kind == KeyKind::kFloat && (bits & ~sign()) > infinity;
  }

  // Both zeros become one word.
  __device__ u64 encode(u64 bits) const {
    if (kind == KeyKind::kUnsigned) return bits;
    if (kind == KeyKind::kSigned) return bits ^ sign();
    return bits > sign() ? bits ^ all_ones() : bits | sign();
  }

  __device__ u64 decode(u64 word) const {
    if (kind == KeyKind::kUnsigned) return word;
    return word ^ (kind == KeyKind::kFloat && word < sign() ? all_ones() : sign());
  }
};

// A set's values have no bytes, and read as zero.
__device__ __forceinline__ u64 word_at(const void* words, u32 bytes, u64 index) {
  if (!bytes) return 0;
  return bytes == 4 ? static_cast<const u32*>(words)[index] : static_cast<const u64*>(words)[index];
}

__device__ __forceinline__ void set_word(void* words, u32 bytes, u64 index, u64 word) {
  if (bytes == 4) static_cast<u32*>(words)[index] = word;
  if (bytes == 8) static_cast<u64*>(words)[index] = word;
}

template <class Value>
__device__ __forceinline__ u64 to_word(const Value& value) {
  return bits_as<typename WordOf<sizeof(Value)>::Type>(value);
}

template <class Value>
__device__ __forceinline__ Value from_word(u64 word) {
  return bits_as<Value>(static_cast<typename WordOf<sizeof(Value)>::Type>(word));
}

}  // namespace detail
}  // namespace ws
