// Elements as bytes and as machine words.
#pragma once

#include "atomics.cuh"

namespace ws {
namespace detail {

template <class Element>
struct Unqualified {
  using Type = Element;
  static constexpr bool kWasConst = false;
};
template <class Element>
struct Unqualified<const Element> : Unqualified<Element> {
  static constexpr bool kWasConst = true;
};

// The word that one instruction loads, for the sizes that have one.
template <u64 kBytes>
struct WordOf {
  static constexpr bool kExists = false;
};
template <class Word>
struct WordIs {
  static constexpr bool kExists = true;
  using Type = Word;
};
template <>
struct WordOf<1> : WordIs<u8> {};
template <>
struct WordOf<2> : WordIs<u16> {};
template <>
struct WordOf<4> : WordIs<u32> {};
template <>
struct WordOf<8> : WordIs<u64> {};
template <>
struct WordOf<16> : WordIs<u128> {};

// A value made of bytes, which needs no constructor.
template <class Value>
union Raw {
  __device__ Raw() : bytes{} {}
  char bytes[sizeof(Value)];
  Value value;
};

template <class To, class From>
__device__ __forceinline__ To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  Raw<To> raw;
  memcpy(raw.bytes, &from, sizeof from);
  return raw.value;
}

}  // namespace detail
}  // namespace ws
