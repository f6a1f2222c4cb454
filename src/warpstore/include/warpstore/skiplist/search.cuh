// The one traversal of the linked nodes, which also unlinks the marked ones that it meets.
//
// Invariants
// - Keys ascend strictly along level 0, and a key is in the list while its node is on level 0 with
//   that link unmarked. Keys never descend along the other levels, which only speed up searches.
// - A marked link never changes again. A node is marked from the top down, so a search that starts
//   anew because of a mark unlinks that node before it could step down from it.
//
// Pairs
// - Each read of a link acquires the compare-and-swap that put its node there: the one in `publish`
//   (linked.cuh), or one here, which passes on what its own thread acquired.
#pragma once

#include "node_pool.cuh"

namespace ws {
namespace detail {

// Where a key belongs on one level.
class Position {
 public:
  u32 level = 0;
  u32 before = kHead;
  u32 after = kEnd;
  bool found = false;  // `after` has the key, and was unmarked

  // Goes to the head's highest link.
  __device__ void start(const NodePool& pool, u32 floor = 0) {
    level = max(load_relaxed(&pool.control->top), floor);
    before = kHead;
    path_ = {};
  }

  __device__ __forceinline__ void seek(const NodePool& pool, u64 key) {
    start(pool);
    resume(pool, key, 0);
  }

  // Searches from where the last search ended, which may be stale by now, down to `floor`.
  __device__ __forceinline__ void resume(const NodePool& pool, u64 key, u32 floor) {
    // When many threads fill one gap, walking on takes linear time, so the search restarts from the
    // top after some steps. Doubling their number ends it even where the upper levels are missing.
    u32 most_steps = kFirstStepLimit, steps = 0;
    // Each iteration makes one read, whether the lane steps along or down, so a warp waits once.
    for (u32 node = before;;) {
      u64 node_key = pool.nodes[node].key;
      u32 next = load_acquire(pool.link(node, level));
      bool stops = false;
      if (node != before) {
        if (next & kMark)
          next = unlink(pool, node, next);
        else if (node_key < key)
          before = node;
        else
          stops = true;
      }
      if (!stops && (next & kMark || ++steps > most_steps)) {
        if (steps > most_steps) most_steps *= 2;
        start(pool, floor);
        node = kHead, steps = 0;
      } else if (!stops && next != kEnd) {
        node = next >> 1;
      } else if (level > floor) {
        step_down();
        node = before, steps = 0;
      } else {
        after = stops ? node : kEnd;
        found = stops && node_key == key;
        return;
      }
    }
  }

  // Goes to where the search left the level above, or to the head if that is forgotten.
  __device__ void step_up() {
    ++level;
    before = path_.low;
    path_ = {path_.low >> 32 | path_.high << 32, path_.high >> 32};
  }

 private:
  static constexpr u32 kFirstStepLimit = 24;

  __device__ void step_down() {
    --level;
    path_ = {path_.low << 32 | before, path_.high << 32 | path_.low >> 32};
  }

  // Unlinks a marked node, and returns what `before` links to afterwards.
  __device__ u32 unlink(const NodePool& pool, u32 node, u32 next) const {
    u32 seen = compare_swap(pool.link(before, level), node << 1, next & ~kMark);
    return seen == node << 1 ? next & ~kMark : seen;
  }

  u128 path_ = {};  // `before` on the four levels above, in registers
};

}  // namespace detail
}  // namespace ws
