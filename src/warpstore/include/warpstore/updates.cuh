// Updates of one element. Each is called with the element's slot, which is referenced, and its
// address. It marks the slot dirty before it writes, and returns the old value.
#pragma once

#include "slots.cuh"
#include "values.cuh"

namespace ws {
namespace detail {

template <class Value>
using WordFor = typename WordOf<sizeof(Value)>::Type;

template <class Value>
struct Store {
  Value value;

  __device__ Value operator()(Slot& slot, char* address) const {
    slot.mark_dirty();
    store_relaxed(reinterpret_cast<WordFor<Value>*>(address), bits_as<WordFor<Value>>(value));
    return Raw<Value>().value;  // unused
  }
};

// Replaces the element with `next(element)`, unless that has the same bits.
template <class Value, class Page, class Next>
__device__ __forceinline__ Value transform(Page& slot, char* address, Next next) {
  // No compare-and-swap is as narrow as a byte.
  using Word = typename WordOf<sizeof(Value) == 1 ? 2 : sizeof(Value)>::Type;
  using Bits = WordFor<Value>;
  u32 skip = sizeof(Value) == 1 ? reinterpret_cast<u64>(address) % 2 : 0;
  Word* word = reinterpret_cast<Word*>(address - skip);
  for (Word seen = load_relaxed(word);;) {
    Bits before = seen >> 8 * skip;
    Bits after = bits_as<Bits>(Value(next(bits_as<Value>(before))));
    if (after == before) return bits_as<Value>(before);
    slot.mark_dirty();
    Word found = atomicCAS(word, seen, Word(seen ^ Word(before ^ after) << 8 * skip));
    if (found == seen) return bits_as<Value>(before);
    seen = found;
  }
}

// The type for which the GPU has an atomic addition that suits Value, or void.
template <class Value>
struct Addend {
  using Type = void;
};
#define WS_ADDEND(Value, Native) \
  template <>                    \
  struct Addend<Value> {         \
    using Type = Native;         \
  };
WS_ADDEND(int, u32)
WS_ADDEND(unsigned, u32)
WS_ADDEND(long, u64)
WS_ADDEND(unsigned long, u64)
WS_ADDEND(long long, u64)
WS_ADDEND(unsigned long long, u64)
WS_ADDEND(float, float)
WS_ADDEND(double, double)
#undef WS_ADDEND

template <class Value, class Native = typename Addend<Value>::Type>
struct Add {
  Value value;

  template <class Page>
  __device__ Value operator()(Page& slot, char* address) const {
    slot.mark_dirty();
    __builtin_assume(__isGlobal(address));
    return atomicAdd(reinterpret_cast<Native*>(address), Native(value));
  }
};

template <class Value>
struct Add<Value, void> {
  Value value;

  template <class Page>
  __device__ Value operator()(Page& slot, char* address) const {
    return transform<Value>(slot, address, [&](Value old) { return old + value; });
  }
};

template <class Value, bool kLarger>
struct Extreme {
  Value value;

  __device__ Value operator()(Slot& slot, char* address) const {
    return transform<Value>(slot, address, [&](Value old) {
      return (kLarger ? old < value : value < old) ? value : old;
    });
  }
};

template <class Value>
struct Exchange {
  Value value;

  __device__ Value operator()(Slot& slot, char* address) const {
    if constexpr (sizeof(Value) < 4) {
      return transform<Value>(slot, address, [&](Value) { return value; });
    } else {
      using Word = WordFor<Value>;
      slot.mark_dirty();
      __builtin_assume(__isGlobal(address));
      return bits_as<Value>(atomicExch(reinterpret_cast<Word*>(address), bits_as<Word>(value)));
    }
  }
};

template <class Value>
struct Replace {
  Value expected, desired;

  __device__ Value operator()(Slot& slot, char* address) const {
    return transform<Value>(slot, address, [&](Value old) {
      return bits_as<WordFor<Value>>(old) == bits_as<WordFor<Value>>(expected) ? desired : old;
    });
  }
};

}  // namespace detail
}  // namespace ws
