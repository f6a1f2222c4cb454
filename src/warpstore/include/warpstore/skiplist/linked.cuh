// The keys that were added since the last compaction: a lock-free skip list.
//
// Invariants, besides those of search.cuh and node_pool.cuh
// - An insert takes effect when it links level 0, and an erase when it marks level 0.
// - A node's key is written only before it is linked.
// - A value may be read or written just after its node was marked, by a call that saw the node
//   unmarked. Such calls take effect just before the mark, in the order of their accesses. Each of
//   them was under way then, and an erase returns no value, so nobody can tell.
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

  __device__ __forceinline__ u32 lower_bound(u64 key, bool& found) const {
    Position position;
    position.seek(pool, key);
    found = position.found;
    return position.after;
  }

  __device__ u64 key(u32 node) const { return pool.nodes[node].key; }
  __device__ u64 value(u32 node) const { return load_acquire(&pool.nodes[node].value); }

  // Returns the first unmarked node from `node` on, and sets `next` to the one after it.
  __device__ u32 skip_erased(u32 node, u32& next) const {
    for (; node != kEnd; node = next) {
      u32 link = load_acquire(pool.nodes[node].links);
      next = link >> 1;
      if (!(link & kMark)) break;
    }
    return node;
  }

  // Returns true if the key is new.
  __device__ __forceinline__ bool add(u64 key, u64 value, bool replaces,
                                      const Faults& faults) const {
    Position position;
    position.start(pool);
    Allocator allocator;
    u32 node = kEnd, level = 0, own_link = kEnd;
    // One loop for all levels. If each had its own, the lanes that won level 0 would wait
    // there for the rest of their warp, and many threads at once would build a list with no upper
    // levels.
    for (bool more = true; more;) {
      position.resume(pool, key, level);
      if (!level) {
        if (position.found) break;
        if (!node) node = initialize(allocator.take(pool), key, value);
        if (!node) {
          more = allocator.should_retry(pool, faults);
          continue;
        }
        store_relaxed(pool.nodes[node].links, position.after << 1);
      } else {
        if (compare_swap(pool.link(node, level), own_link, position.after << 1) != own_link) break;
        own_link = position.after << 1;
      }
      if (publish(position, node)) {
        more = level++ < NodePool::top_level(node);
        own_link = kEnd;
        position.step_up();
      }
    }
    if (level) return true;
    if (position.found && replaces) store_release(&pool.nodes[position.after].value, value);
    if (node) pool.push_free(node);
    return false;
  }

  __device__ __forceinline__ bool erase(u64 key) const {
    Position position;
    position.seek(pool, key);
    if (!position.found) return false;
    u32 node = position.after;
    for (u32 level = NodePool::top_level(node); level; --level) {
      or_relaxed(pool.link(node, level), kMark);
      position.step_up();
    }
    if (fetch_or(pool.nodes[node].links, kMark) & kMark) return false;
    add_relaxed(&pool.control->marked, 1);
    position.resume(pool, key, 0);
    return true;
  }

 private:
  // Threads that race to insert one key take a node each, and all but one are freed again. So an
  // insert that finds no node retries until all are linked, and turns to the reserve if that takes
  // milliseconds.
  class Allocator {
   public:
    __device__ u32 take(const NodePool& pool) const {
      u32 node = pool.take();
      return node || !is_long_ ? node : pool.take_from_reserve();
    }

    __device__ bool should_retry(const NodePool& pool, const Faults& faults) {
      if (is_hopeless_) faults.report(Cause::kListFull);
      if (is_hopeless_ || faults.is_set()) return false;
      u32 linked;
      is_hopeless_ = pool.is_exhausted(linked);
      is_long_ = !is_hopeless_ && wait_.sleep(backoff_ns(wait_.sleeps()));
      if (is_long_) is_hopeless_ = wait_.stalled(linked, false, kTimeoutNs);
      return true;  // once more even if it is hopeless, as this key may have got the last node
    }

   private:
    static constexpr u64 kTimeoutNs = 10'000'000'000;

    Wait wait_;
    bool is_long_ = false, is_hopeless_ = false;
  };

  __device__ u32 initialize(u32 node, u64 key, u64 value) const {
    if (!node) return node;
    pool.nodes[node].key = key;
    pool.nodes[node].value = value;
    for (u32 level = NodePool::top_level(node); level; --level) *pool.link(node, level) = kEnd;
    return node;
  }

  __device__ bool publish(const Position& position, u32 node) const {
    u32* link = pool.link(position.before, position.level);
    u32 expected = position.after << 1;
    if (compare_swap(link, expected, node << 1) != expected) return false;
    if (!position.level) pool.count_linked();
    // Only a level's first node follows the head and ends the list.
    if (position.before == kHead && position.after == kEnd)
      max_relaxed(&pool.control->top, position.level);
    return true;
  }
};

}  // namespace detail
}  // namespace ws
