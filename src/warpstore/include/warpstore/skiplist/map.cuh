// One map made of the run and the linked nodes, over keys and values as words.
//
// Invariants
// - A key that is in the run with no tombstone has no node. Any other key is in the map exactly if
//   it has an unmarked node. A key goes from the first state to the second at most once, so a call
//   that has seen the second need look only at the nodes.
// - To a call that begins while an error is on record, the map is empty and takes no key. If it
//   only refused to erase, a loop that takes the least key would never end.
#pragma once

#include "linked.cuh"
#include "run.cuh"

namespace ws {
namespace detail {

struct Map {
  // For the check of a launch's arguments.
  static constexpr int __ws_shape = 4;
  using __ws_element = void;
  using __ws_value = void;

  Linked linked;
  Run run;
  Faults faults;

  __device__ __forceinline__ bool find(u64 key, u64& value) const {
    if (faults.is_set()) return false;
    u32 at;
    if (is_in_run(key, at)) {
      value = run.value(at);
      return true;
    }
    bool found;
    u32 node = linked.lower_bound(key, found);
    if (found && run.value_bytes) value = linked.value(node);
    return found;
  }

  // Returns true if the key is new.
  __device__ __forceinline__ bool add(u64 key, u64 value, bool replaces) const {
    if (faults.is_set()) return false;
    u32 at;
    if (!is_in_run(key, at)) return linked.add(key, value, replaces, faults);
    if (replaces) run.set_value(at, value);
    return false;
  }

  __device__ __forceinline__ bool erase(u64 key) const {
    if (faults.is_set()) return false;
    bool equal;
    u32 at = run.lower_bound(key, equal);
    if (!equal || !run.set_tombstone(at)) return linked.erase(key);
    add_relaxed(&linked.pool.control->tombstones, 1);
    return true;
  }

  // Calls `visit(key, value)` on ascending keys until it returns false. It may change the map.
  template <class Visit>
  __device__ __forceinline__ void for_each_from(u64 lowest, Visit&& visit) const {
    if (faults.is_set()) return;
    bool equal;
    u32 at = run.lower_bound(lowest, equal), node = linked.lower_bound(lowest, equal);
    for (bool more = true; more;) {
      u32 next;
      at = run.skip_tombstones(at), node = linked.skip_erased(node, next);
      if (at == run.count && node == kEnd) return;
      u64 key = at < run.count ? run.key(at) : ~u64(0), value = 0;
      u64 node_key = node != kEnd ? linked.key(node) : ~u64(0);
      // Both, if the key was erased and inserted between the two reads.
      bool in_run = at < run.count && key <= node_key, in_node = node != kEnd && node_key <= key;
      if (run.value_bytes) value = in_node ? linked.value(node) : run.value(at);
      more = visit(min(key, node_key), value);
      at += in_run;
      if (in_node) node = next;
    }
  }

 private:
  __device__ __forceinline__ bool is_in_run(u64 key, u32& at) const {
    bool equal;
    at = run.lower_bound(key, equal);
    return equal && !run.has_tombstone(at);
  }
};

}  // namespace detail
}  // namespace ws
