// ws::SkipList: an ordered map, or with no Value a set, that any thread may read and change.
//
// Any subset of a warp may make these calls, and any calls may run together. Those on one key are
// linearizable and lock-free. A NaN key is an error. While an error is on record the list reads
// as empty and does not change, and the next warpstore call in Python raises it.
#pragma once

#include "skiplist/map.cuh"

namespace ws {
namespace detail {

// What maps and sets have in common.
template <class Key, u32 kValueBytes>
class Ordered {
  static_assert(sizeof(Key) == 4 || sizeof(Key) == 8, "a key is a number of 4 or 8 bytes");

 public:
  // Removes a key. Returns false if it was not there.
  __device__ bool erase(Key key) const {
    u64 word;
    return begin(key, word) && map().erase(word);
  }

  [[nodiscard]] __device__ bool contains(Key key) const {
    u64 word, value;
    return begin(key, word) && map().find(word, value);
  }

 protected:
  // Returns the map with its types as constants, so that the code for other types is dropped.
  __device__ __forceinline__ Map map() const {
    Map typed = map_;
    typed.run.key_type = KeyType::of<Key>();
    typed.run.value_bytes = kValueBytes;
    return typed;
  }

  // Encodes a call's key. Returns false, having reported it, for NaN.
  __device__ __forceinline__ bool begin(Key key, u64& word) const {
    if (KeyType::of<Key>().is_nan(to_word(key))) {
      Faults(map_.faults).report(Cause::kNanKey);
      return false;
    }
    word = KeyType::of<Key>().encode(to_word(key));
    // Releases and acquires alone would let two threads each insert a key and miss the other's.
    fence_in_one_order();
    return true;
  }

  template <class Visit>
  __device__ __forceinline__ void visit_from(Key lowest, Visit&& visit) const {
    u64 word;
    if (!begin(lowest, word)) return;
    map().for_each_from(word, [&](u64 key, u64 value) -> bool {
      return visit(from_word<Key>(KeyType::of<Key>().decode(key)), value);
    });
  }

 private:
  Map map_;
};

}  // namespace detail

template <class Key, class Value = void>
class SkipList : public detail::Ordered<Key, sizeof(Value)> {
  static_assert(sizeof(Value) == 4 || sizeof(Value) == 8, "a value has 4 or 8 bytes");
  using Word = detail::u64;

 public:
  // For the check of a launch's arguments.
  static constexpr int __ws_shape = detail::Map::__ws_shape;
  using __ws_element = Key;
  using __ws_value = Value;

  // Adds a key. Returns false, with nothing changed, if it was there.
  __device__ bool insert(Key key, const Value& value) const {
    Word word;
    return this->begin(key, word) && this->map().add(word, detail::to_word(value), false);
  }

  // Inserts the key, or replaces its value.
  __device__ void assign(Key key, const Value& value) const {
    Word word;
    if (this->begin(key, word)) this->map().add(word, detail::to_word(value), true);
  }

  // Reads a key's value. Returns false, with `value` unchanged, if the key is not there.
  [[nodiscard]] __device__ bool find(Key key, Value& value) const {
    Word word, found;
    if (!this->begin(key, word) || !this->map().find(word, found)) return false;
    value = detail::from_word<Value>(found);
    return true;
  }

  // Reads the first key that is not less than `lowest`, and its value. Returns false, with both
  // unchanged, if there is none.
  [[nodiscard]] __device__ bool lower_bound(Key lowest, Key& key, Value& value) const {
    bool found = false;
    for_each_from(lowest, [&](Key first, const Value& first_value) {
      key = first, value = first_value, found = true;
      return false;
    });
    return found;
  }

  // Calls `visit(key, value)` on ascending keys until it returns false. It may change the list.
  template <class Visit>
  __device__ void for_each_from(Key lowest, Visit&& visit) const {
    this->visit_from(lowest, [&](Key key, Word word) {
      Value value = detail::from_word<Value>(word);
      return visit(key, value);
    });
  }
};

// A set. Its calls are those of the map, without the values.
template <class Key>
class SkipList<Key, void> : public detail::Ordered<Key, 0> {
  using Word = detail::u64;

 public:
  static constexpr int __ws_shape = detail::Map::__ws_shape;
  using __ws_element = Key;
  using __ws_value = void;

  __device__ bool insert(Key key) const {
    Word word;
    return this->begin(key, word) && this->map().add(word, 0, false);
  }

  [[nodiscard]] __device__ bool lower_bound(Key lowest, Key& key) const {
    bool found = false;
    for_each_from(lowest, [&](Key first) {
      key = first, found = true;
      return false;
    });
    return found;
  }

  template <class Visit>
  __device__ void for_each_from(Key lowest, Visit&& visit) const {
    this->visit_from(lowest, [&](Key key, Word) { return visit(key); });
  }
};

}  // namespace ws
