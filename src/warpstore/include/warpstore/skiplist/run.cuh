// The keys as of the last compaction: a sorted array under a static search tree. The host side is
// skiplist/run.py.
//
// Invariants
// - The keys and the layers do not change while any kernel has the list.
// - Erasing a key sets its tombstone bit, for good. If it is inserted again, it gets a node.
// - A bit on a higher level of the bitmap says that a word on the level below is full. It may lag.
// - A value may be read or written just after its key's tombstone was set, as in linked.cuh.
//
// Pairs
// - Each read of the bitmap acquires the `set_tombstone` that set its bits, so a thread that goes
//   on to the nodes does so after the erase. A read of a value acquires the store of an `assign`.
#pragma once

#include "keys.cuh"

namespace ws {
namespace detail {

constexpr u32 kGroupBytes = 32;  // the entries that a search reads of each layer: one sector
constexpr u32 kTombstoneLevels = 4;

struct Run {
  // From the root down to the keys themselves. An entry is the last key under it, and each layer is
  // padded with at least one word of all ones, so that a search needs no bounds.
  void* layers;
  void* values;
  u32* tombstones;  // a bit for each key, then a bit for each word of those, and so on
  u32 count;
  u32 depth;      // the layers above the keys
  u32 first_key;  // the words that they take
  u32 value_bytes;
  KeyType key_type;

  __device__ u32 fanout_bits() const { return key_type.bytes == 4 ? 3 : 2; }

  __device__ u32 layer_size(u32 above_keys) const {
    return ((u64(count) >> fanout_bits() * (above_keys + 1)) + 1) << fanout_bits();
  }

  // Returns the position of the first key that is not less, erased or not, or `count`.
  __device__ __forceinline__ u32 lower_bound(u64 key, bool& equal) const {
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

  __device__ bool has_tombstone(u32 at) const {
    return load_acquire(tombstones + at / 32) >> at % 32 & 1;
  }

  // Returns false if another thread was first.
  __device__ bool set_tombstone(u32 at) const {
    for (u32 level = 0; level < kTombstoneLevels; ++level, at /= 32) {
      u32 bit = 1u << at % 32, old = fetch_or(level_at(level) + at / 32, bit);
      if (old & bit) return false;
      if (~(old | bit)) break;
    }
    return true;
  }

  // Returns the first position from `at` on with no tombstone, or `count`. Without the higher
  // levels, a queue that is emptied from the front would take longer with every key.
  __device__ u32 skip_tombstones(u32 at) const {
    for (u32 level = 0; u64(at) << 5 * level < count;) {
      u32 clear = ~load_acquire(level_at(level) + at / 32) >> at % 32;
      if (clear) {
        at += __ffs(clear) - 1;
        if (!level) return min(at, count);
        at *= 32, --level;
      } else if (level + 1 < kTombstoneLevels) {
        at = at / 32 + 1, ++level;
      } else {
        at = (at / 32 + 1) * 32;
      }
    }
    return count;
  }

 private:
  __device__ u32* level_at(u32 level) const {
    u32* words = tombstones;
    for (u32 below = 1; below <= level; ++below) words += (count >> 5 * below) + 1;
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
