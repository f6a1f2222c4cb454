// The keys that have come since the list was last settled: a lock-free skip list.
//
// Invariants, besides those of search.cuh and node_pool.cuh
// - An insert takes effect when it links level 0, and an erase when it marks level 0.
// - A node's key is written only before it is linked.
// - A value may be read or written just after its node was marked, by a call that saw the node
//   unmarked. Such calls take effect just before the mark, in the order of their accesses. Each of
//   them was under way then, and an erase gives no value, so nobody can tell.
//
// Pairs
// - A read of a value acquires the store of an `assign`. The first value comes with the link.
// - A mark on level 0 releases the marks above it, to whoever acquires that link.
#pragma once

#include "../backoff.cuh"
#include "../faults.cuh"
#include "search.cuh"

namespace ws {
namespace detail {

struct Linked {
  NodePool pool;

  __device__ __forceinline__ u32 first_from(u64 key, bool& found) const {
    Place place;
    place.seek(pool, key);
    found = place.found;
    return place.after;
  }

  __device__ u64 key(u32 node) const { return pool.nodes[node].key; }
  __device__ u64 value(u32 node) const { return load_acquire(&pool.nodes[node].value); }

  // The first unmarked node from `node` on, and in `next` the one after it.
  __device__ u32 skip_erased(u32 node, u32& next) const {
    for (; node != kEnd; node = next) {
      u32 link = load_acquire(pool.nodes[node].links);
      next = link >> 1;
      if (!(link & kMark)) break;
    }
    return node;
  }

  __device__ __forceinline__ bool add(u64 key, u64 value, bool replaces,
                                      const Faults& faults) const {
    Place place;
    place.start(pool);
    Shortage shortage;
    u32 node = kEnd, level = 0, own_link = kEnd;
    // One loop for all levels. If each had its own, the lanes that won level 0 would wait there for
    // the rest of their warp, and a crowd would build a list with no short cuts.
    for (bool more = true; more;) {
      place.resume(pool, key, level);
      if (!level) {
        if (place.found) break;
        if (!node) node = prepare(shortage.take(pool), key, value);
        if (!node) {
          more = shortage.may_end(pool, faults);
          continue;
        }
        store_relaxed(pool.nodes[node].links, place.after << 1);
      } else {
        if (compare_swap(pool.link(node, level), own_link, place.after << 1) != own_link) break;
        own_link = place.after << 1;
      }
      if (publish(place, node)) {
        more = level++ < NodePool::top_of(node);
        own_link = kEnd;
        place.step_up();
      }
    }
    if (level) return true;
    if (place.found && replaces) store_release(&pool.nodes[place.after].value, value);
    if (node) pool.give_back(node);
    return false;
  }

  __device__ __forceinline__ bool erase(u64 key) const {
    Place place;
    place.seek(pool, key);
    if (!place.found) return false;
    u32 node = place.after;
    for (u32 level = NodePool::top_of(node); level; --level) {
      or_relaxed(pool.link(node, level), kMark);
      place.step_up();
    }
    if (fetch_or(pool.nodes[node].links, kMark) & kMark) return false;
    add_relaxed(&pool.control->marked, 1);
    place.resume(pool, key, 0);
    return true;
  }

 private:
  // A crowd that inserts one key takes a node each, and all but one come back. So an insert that
  // finds no node tries again until all are linked, and overdraws if that takes milliseconds.
  class Shortage {
   public:
    __device__ u32 take(const NodePool& pool) const {
      u32 node = pool.take();
      return node || !is_long_ ? node : pool.overdraw();
    }

    __device__ bool may_end(const NodePool& pool, const Faults& faults) {
      if (hopeless_) faults.report(Cause::kListFull);
      if (hopeless_ || faults.is_set()) return false;
      u32 linked;
      hopeless_ = pool.is_used_up(linked);
      is_long_ = !hopeless_ && wait_.nap(backoff_ns(wait_.naps()));
      if (is_long_) hopeless_ = wait_.stalled(linked, false, kPatienceNs);
      return true;  // even so, since the key itself may have got the last node
    }

   private:
    static constexpr u64 kPatienceNs = 10'000'000'000;

    Wait wait_;
    bool is_long_ = false, hopeless_ = false;
  };

  __device__ u32 prepare(u32 node, u64 key, u64 value) const {
    if (!node) return node;
    pool.nodes[node].key = key;
    pool.nodes[node].value = value;
    for (u32 level = NodePool::top_of(node); level; --level) *pool.link(node, level) = kEnd;
    return node;
  }

  __device__ bool publish(const Place& place, u32 node) const {
    u32* link = pool.link(place.before, place.level);
    u32 expected = place.after << 1;
    if (compare_swap(link, expected, node << 1) != expected) return false;
    if (!place.level) pool.count_linked();
    // Only a level's first node follows the head and ends the list.
    if (place.before == kHead && place.after == kEnd) max_relaxed(&pool.control->top, place.level);
    return true;
  }
};

}  // namespace detail
}  // namespace ws
