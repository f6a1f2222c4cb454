// ws::Store: rows by 64-bit keys. The host side, which shares these layouts, is store/state.py.
//
// Any subset of a warp may make these calls, and any calls may run together.
//
// Invariants
// - The index, and the pages that it names, do not change while any kernel has the store. Other
//   pages may be changing, so there is no read-ahead.
// - Each write takes a ticket, and is the only one to touch that entry of the staging area. Of
//   equal keys the host keeps the highest ticket, so a thread's later write beats its earlier one.
// - A write that is refused takes a ticket too, so the host knows that the batch is incomplete.
// - A graph may be replayed after the store is closed. It then touches only `faults` and the
//   staging area's ticket counter, which the graph keeps alive.
//
// Nothing here acquires: only the host reads the staging area, once the kernels have ended.
#pragma once

#include "checksum.cuh"
#include "elements.cuh"
#include "ranges.cuh"
#include "skiplist/map.cuh"

namespace ws {
namespace detail {

constexpr u32 kNowhere = ~0u;  // in place of a slot

// A value of the index: where a key's row is, and its checksum.
struct RowPlace {
  u32 slot, sum;

  __device__ static RowPlace of(u64 word) { return {u32(word), u32(word >> 32)}; }
  __device__ u64 word() const { return u64(sum) << 32 | slot; }
};

// The same map, with the index's types known to the compiler.
__device__ __forceinline__ Map as_index(Map map) {
  map.run.key_type = KeyType::of<u64>(), map.run.value_bytes = sizeof(u64);
  return map;
}

struct Staging {
  u64* tickets;  // null if the store takes no writes
  u64* keys;
  bool* erases;
  char* rows;
  u64 room;
};

struct Table {
  Pages rows;
  Map index;
  Staging staging;
  Faults faults;
  Checksum checksum;
  u64 row_bytes;

  __device__ __forceinline__ bool find(u64 key, RowPlace& place) const {
    u64 word;
    if (faults.is_set() || !as_index(index).find(key, word)) return false;
    place = RowPlace::of(word);
    return true;
  }

  __device__ __forceinline__ bool get(u64 key, char* row) const {
    if (RowPlace place; find(key, place)) {
      copy_alone<false, false>(*rows.state, place.slot * row_bytes, row_bytes, row);
      if (Checksum(checksum).of(key, row, row_bytes) == place.sum) return true;
      Faults(faults).report(Cause::kRowDamaged, key, place.slot);
    }
    copy_row(row, nullptr, row_bytes);
    return false;
  }

  __device__ __forceinline__ bool stage(u64 key, const char* row, bool erases) const {
    if (!staging.tickets) {
      Faults(faults).report(Cause::kReadOnly);
      return false;
    }
    u64 ticket = take_ticket(staging.tickets);
    if (ticket >= staging.room) Faults(faults).report(Cause::kStagingFull, staging.room);
    if (ticket >= staging.room || faults.is_set()) return false;
    staging.keys[ticket] = key, staging.erases[ticket] = erases;
    if (!erases) copy_row(staging.rows + ticket * row_bytes, row, row_bytes);
    return true;
  }

 private:
  __device__ __noinline__ static void copy_row(char* target, const char* source, u32 bytes) {
    copy_bytes(LaneGroup::alone(), target, source, bytes);
  }
};

}  // namespace detail

// A row is as many Elements as the store's shape has. With const Elements it only reads.
template <class Element>
class Store {
  using Value = typename detail::Unqualified<Element>::Type;
  using Key = unsigned long long;

 public:
  // For the check of a launch's arguments.
  static constexpr int __ws_shape = 5;
  using __ws_element = Element;

  // Copies the last committed row. Returns false, with zeros, if the key is missing or an error is
  // on record.
  [[nodiscard]] __device__ bool get(Key key, Value* row) const {
    return table_.get(key, reinterpret_cast<char*>(row));
  }

  // These two take effect at the host's commit(). They return false if the write could not be
  // staged, and then commit() discards the whole batch and raises.
  [[nodiscard]] __device__ bool put(Key key, const Value* row) const {
    return stage(key, row, false);
  }
  [[nodiscard]] __device__ bool erase(Key key) const { return stage(key, nullptr, true); }

 private:
  __device__ bool stage(Key key, const Value* row, bool erases) const {
    static_assert(!detail::Unqualified<Element>::kWasConst,
                  "a store of const elements is read-only");
    return table_.stage(key, reinterpret_cast<const char*>(row), erases);
  }

  detail::Table table_;
};

}  // namespace ws
