// The settled keys: a sorted array under a dense search layer. The host side is skiplist/run.py.
//
// Invariants
// - The keys and the layers do not change while any kernel has the list.
// - Erasing strikes a key out, for good: if it is inserted again it goes among the linked nodes.
// - A bit on a higher tier says that all of a word on the tier below is struck. It may be late.
// - A value may be read or written just after its key was struck, as in linked.cuh.
//
// Pairs
// - Each read of a tier acquires the `strike` that set its bits, so a thread that goes on to the
//   nodes does so after the erase. A read of a value acquires the store of an `assign`.
#pragma once

#include "keys.cuh"

namespace ws {
namespace detail {

constexpr u32 kGroupBytes = 32;  // the entries that a search reads of each layer: one sector
constexpr u32 kTiers = 4;

struct Run {
  // From the root down to the keys themselves. An entry is the last key under it, and each layer is
  // filled up with at least one word of all ones, so that a search needs no bounds.
  void* layers;
  void* values;
  u32* tiers;  // a bit for each struck key, then a bit for each word of those, and so on
  u32 count;
  u32 depth;      // the layers above the keys
  u32 first_key;  // the words that they take
  u32 value_bytes;
  KeyType key_type;

  __device__ u32 fanout_bits() const { return key_type.bytes == 4 ? 3 : 2; }

  __device__ u32 layer_size(u32 above_keys) const {
    return ((u64(count) >> fanout_bits() * (above_keys + 1)) + 1) << fanout_bits();
  }

  // The position of the first key that is not less, struck or not, or `count`.
  __device__ __forceinline__ u32 first_from(u64 key, bool& equal) const {
    return key_type.bytes == 4 ? descend<u32>(key, equal) : descend<u64>(key, equal);
  }

  __device__ u64 key(u32 at) const { return word_at(layers, key_type.bytes, first_key + at); }

  __device__ u64 value(u32 at) const {
    if (!value_bytes) return 0;
    if (value_bytes == 4) return load_acquire(static_cast<u32*>(values) + at);
    return load_acquire(static_cast<u64*>(values) + at);
  }

  __device__ void set_value(u32 at, u64 value) const {
    if (value_bytes == 4) store_release(static_cast<u32*>(values) + at, u32(value));
    if (value_bytes == 8) store_release(static_cast<u64*>(values) + at, value);
  }

  __device__ bool is_struck(u32 at) const { return load_acquire(tiers + at / 32) >> at % 32 & 1; }

  // False if another thread was first.
  __device__ bool strike(u32 at) const {
    for (u32 tier = 0; tier < kTiers; ++tier, at /= 32) {
      u32 bit = 1u << at % 32, old = fetch_or(tier_at(tier) + at / 32, bit);
      if (old & bit) return false;
      if (~(old | bit)) break;
    }
    return true;
  }

  // The first position from `at` on that is not struck, or `count`. A queue that is emptied from
  // the front would otherwise take longer with every key.
  __device__ u32 skip_struck(u32 at) const {
    for (u32 tier = 0; u64(at) << 5 * tier < count;) {
      u32 clear = ~load_acquire(tier_at(tier) + at / 32) >> at % 32;
      if (clear) {
        at += __ffs(clear) - 1;
        if (!tier) return min(at, count);
        at *= 32, --tier;
      } else if (tier + 1 < kTiers) {
        at = at / 32 + 1, ++tier;
      } else {
        at = (at / 32 + 1) * 32;
      }
    }
    return count;
  }

 private:
  __device__ u32* tier_at(u32 tier) const {
    u32* words = tiers;
    for (u32 below = 1; below <= tier; ++below) words += (count >> 5 * below) + 1;
    return words;
  }

  template <class Word>
  __device__ __forceinline__ u32 descend(Word key, bool& equal) const {
    constexpr u32 kFanout = kGroupBytes / sizeof(Word);
    const Word* layer = static_cast<const Word*>(layers);
    u32 at = 0;
    for (u32 above_keys = depth;; layer += layer_size(above_keys--)) {
      const uint4* group = reinterpret_cast<const uint4*>(layer + at * kFanout);
      uint4 halves[] = {__ldg(group), __ldg(group + 1)};
      Word entries[kFanout];
      memcpy(entries, halves, kGroupBytes);
      at *= kFanout;
      equal = false;
#pragma unroll
      for (Word entry : entries) at += entry < key, equal |= entry == key;
      if (!above_keys) break;
    }
    equal &= at < count;
    return at;
  }
};

}  // namespace detail
}  // namespace ws
