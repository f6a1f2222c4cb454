// The allocator of a skip list's nodes. The host side is skiplist/node_pool.py.
//
// Invariants
// - Nodes are numbered from 1 in the order of their tickets, up to `limit`. Only the reserve's
//   lie past it. Kernels that take nodes at the same time have the same limit. The head is node 0.
// - A node that was linked is not used again while any kernel runs, so a number that a thread has
//   read always means the same key.
// - A node that was taken and not needed goes on a free list, marked. Between launches each
//   node with a ticket is therefore in the list or marked.
// - A free list is a lock-free stack. The upper half of its word counts its changes, against ABA.
//
// Pairs
// - A pop acquires the push's release, so a free node's next owner writes it after its last one.
// - `is_exhausted` acquires `count_linked`, so that a search after it sees every node.
#pragma once

#include "../lanes.cuh"

namespace ws {
namespace detail {

// A link is twice a node's number, and odd once the node that holds it is erased.
constexpr u32 kMark = 1;
constexpr u32 kHead = 0;
constexpr u32 kEnd = 0;
constexpr u32 kLevels = 16;
constexpr u32 kLevelsInNode = 4;
constexpr u32 kNodesPerTower = 256;
constexpr u32 kReserve = 1024;

struct alignas(32) Node {  // one sector, so that a step of a search is one read of memory
  u64 key;
  u64 value;
  u32 links[kLevelsInNode];
};

struct Control {  // a cache line for each word that all threads change
  alignas(128) u64 tickets;
  u64 reserve_tickets;
  alignas(128) u64 linked;
  alignas(128) u64 marked;
  alignas(128) u64 tombstones;  // in the run
  alignas(128) u32 top;         // a hint: the highest level in use
  alignas(128) u32 head[kLevels];
};

struct NodePool {
  Control* control;  // followed by the free lists
  Node* nodes;
  u32* towers;  // the further links of the one tall node in each kNodesPerTower
  u32 limit;
  u32 free_lists;  // a power of two

  __device__ u32* link(u32 node, u32 level) const {
    if (node == kHead) return control->head + level;
    if (level < kLevelsInNode) return nodes[node].links + level;
    return towers + node / kNodesPerTower * (kLevels - kLevelsInNode) + (level - kLevelsInNode);
  }

  // Of each four nodes on a level one goes on to the next. The number decides, so that all nodes
  // have one size and the room that is left is exact. A hash picks the one in each four, or keys
  // that come round-robin from several ranges would leave some ranges with no upper levels.
  __device__ static u32 top_level(u32 node) {
    u32 top = 0;
    while (top < kLevels - 1 && (node + scramble(node / 4 + (top + 1) * 0x9e3779b9u)) % 4 == 0)
      node /= 4, ++top;
    return top;
  }

  // Returns a node, or kEnd if there is none just now.
  __device__ u32 take() const {
    u64 ticket = take_ticket(&control->tickets);
    return ticket < limit ? ticket + 1 : pop_free(scramble(ticket));
  }

  // Returns a node past the limit, or kEnd if those are gone too. It is for when the threads that
  // hold the last nodes seem to have stopped.
  __device__ u32 take_from_reserve() const {
    u64 ticket = take_ticket(&control->reserve_tickets);
    return ticket < kReserve ? limit + ticket + 1 : kEnd;
  }

  __device__ void push_free(u32 node) const {
    u64* stack = free_list_at(node);
    u64 seen = load_relaxed(stack), expected;
    do {
      expected = seen;
      store_relaxed(nodes[node].links, u32(expected) << 1 | kMark);
      seen = compare_swap(stack, expected, changed(expected, node));
    } while (seen != expected);
  }

  __device__ void count_linked() const { add_release(&control->linked, 1); }

  // Returns whether every node is linked. If not, those that `take` did not find are held by
  // other threads, which may free them.
  __device__ bool is_exhausted(u32& linked) const {
    linked = load_acquire(&control->linked);
    return linked >= limit;
  }

 private:
  __device__ u64* free_list_at(u32 index) const {
    return reinterpret_cast<u64*>(control + 1) + (index & (free_lists - 1));
  }

  __device__ static u64 changed(u64 stack, u32 top) { return ((stack >> 32) + 1) << 32 | top; }

  __device__ u32 pop_free(u32 start) const {
    if (load_relaxed(&control->linked) >= limit) return kEnd;
    for (u32 tried = 0; tried < free_lists; ++tried) {
      u64* stack = free_list_at(start + tried);
      for (u64 seen = load_acquire(stack); u32 node = seen;) {
        u64 expected = seen;
        u32 below = load_relaxed(nodes[node].links) >> 1;
        seen = compare_swap(stack, expected, changed(expected, below));
        if (seen == expected) return node;
      }
    }
    return kEnd;
  }
};

}  // namespace detail
}  // namespace ws
