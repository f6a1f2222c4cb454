// The layout of a log's bytes in GPU memory. The host side is log/partitions.py.
//
// Partitions lie in groups whose 4-byte words are interleaved, so that neighbouring threads'
// appends coalesce. In a shared log, each partition is its own group.
#pragma once

#include "atomics.cuh"

namespace ws {
namespace detail {

template <class>
constexpr bool kIsPointer = false;
template <class Target>
constexpr bool kIsPointer<Target*> = true;

// One partition's bytes. Calls on different bytes may run together, even within a word.
class PartitionData {
 public:
  __device__ PartitionData(u32* words, u32 group_shift)
      : words_(words), group_shift_(group_shift) {}

  template <class Value>
  __device__ void put(u64 at, const Value& value) const {
    Words<Value> words;
    memcpy(&words, &value, sizeof(Value));
    if (sizeof(Value) % 4 || at % 4) {
      Words<Value> copy = words;  // so that only this branch needs local memory
      return put(*this, at, &copy, sizeof(Value));
    }
#pragma unroll 16
    for (u32 k = 0; k < Words<Value>::kCount; ++k) word(at / 4 + k) = words.at[k];
  }

  template <class Value>
  __device__ void get(u64 at, Value& value) const {
    Words<Value> words;
#pragma unroll 16
    for (u32 k = 0; k < Words<Value>::kCount; ++k) {
      words.at[k] = word_at(at + 4 * k, at + sizeof(Value));
    }
    memcpy(&value, &words, sizeof(Value));
  }

  // These are static, since a call would put `this` in local memory.
  __device__ __noinline__ static void put(PartitionData data, u64 at, const void* source,
                                          u64 bytes) {
    auto* from = static_cast<const u8*>(source);
    u64 end = at + bytes;
#pragma unroll 1
    for (; at % 4 && at < end; ++at) data.byte(at) = *from++;
    bool aligned = reinterpret_cast<u64>(from) % 4 == 0;
    for (; at + 4 <= end; at += 4, from += 4) {
      data.word(at / 4) = aligned ? *reinterpret_cast<const AnyWord*>(from)
                                  : from[0] | from[1] << 8 | from[2] << 16 | u32(from[3]) << 24;
    }
#pragma unroll 1
    for (; at < end; ++at) data.byte(at) = *from++;
  }

  __device__ __noinline__ static void get(PartitionData data, u64 at, void* target, u64 bytes) {
    auto* to = static_cast<u8*>(target);
    for (u64 end = at + bytes; at < end; at += 4, to += 4) {
      u32 value = data.word_at(at, end);
      if (at + 4 <= end && reinterpret_cast<u64>(to) % 4 == 0) {
        *reinterpret_cast<AnyWord*>(to) = value;
      } else {
        for (u32 k = 0; k < min(end - at, 4ull); ++k) to[k] = value >> 8 * k;
      }
    }
  }

  // Returns the four bytes from `at`, with zeros from `end` on. It reads the whole words that they
  // are in. It has no branches, so the loads of several calls overlap.
  __device__ u32 word_at(u64 at, u64 end) const {
    u32 skipped = at % 4, wanted = at < end ? min(end - at, 4ull) : 0;
    u32 low = wanted ? word(at / 4) : 0, high = skipped + wanted > 4 ? word(at / 4 + 1) : 0;
    return __funnelshift_r(low, high, 8 * skipped) & u32((1ull << 8 * wanted) - 1);
  }

  // Writes those of the four bytes from `at` that come before `end`.
  __device__ void set_word_at(u64 at, u64 end, u32 value) const {
    if (at % 4 == 0 && at + 4 <= end) {
      word(at / 4) = value;
    } else {
      for (u32 k = 0; k < min(end - at, 4ull); ++k) byte(at + k) = value >> 8 * k;
    }
  }

 private:
  using AnyWord = u32 __attribute__((may_alias));

  template <class Value>
  struct Words {
    static_assert(!kIsPointer<Value>, "to log what a pointer points to, give a count of bytes too");
    static constexpr u32 kCount = (sizeof(Value) + 3) / 4;
    u32 at[kCount];
  };

  __device__ u32& word(u64 index) const { return words_[index << group_shift_]; }
  __device__ u8& byte(u64 at) const { return reinterpret_cast<u8*>(&word(at / 4))[at % 4]; }

  u32* words_;
  u32 group_shift_;
};

struct PartitionLayout {
  u32* words;
  u64 words_each;
  u32 group_shift;

  __device__ PartitionData operator[](u64 partition) const {
    u64 in_group = partition & ((1u << group_shift) - 1);
    return PartitionData(words + (partition - in_group) * words_each + in_group, group_shift);
  }
};

}  // namespace detail
}  // namespace ws
