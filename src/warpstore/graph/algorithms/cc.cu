// Weakly connected components by lock-free union-find, with path halving.
//
// A vertex's parent is never greater than the vertex, so there is no cycle and a root is the
// smallest vertex of its tree. Only a compare-and-swap changes a root. Any other vertex never
// leaves its tree, so a stale or overwritten parent still leads to the root.
#include <tiles.cuh>

__device__ unsigned find_root(unsigned* parents, unsigned vertex) {
  while (true) {
    unsigned parent = load_relaxed(&parents[vertex]);
    if (parent == vertex) return vertex;
    unsigned grandparent = load_relaxed(&parents[parent]);
    if (grandparent == parent) return parent;
    __nv_atomic_store_n(&parents[vertex], grandparent, __NV_ATOMIC_RELAXED,
                        __NV_THREAD_SCOPE_DEVICE);
    vertex = grandparent;
  }
}

template <class Edges>
__global__ void __launch_bounds__(kBlockThreads)
    unite(Edges edges, unsigned* parents, const long long* offsets, const unsigned* first_vertex,
          u64 count) {
  Tiles{offsets, first_vertex}.walk_all(count, edges, [&](unsigned one, unsigned other) {
    while (true) {
      one = find_root(parents, one);
      other = find_root(parents, other);
      unsigned low = min(one, other), high = max(one, other);
      if (low == high) return;
      // If another thread linked this root first, continue from its new parent.
      one = atomicCAS(&parents[high], high, low);
      if (one == high) return;
      other = low;
    }
  });
}

// Writes to a separate array: in place, a late path halving could overwrite a finished root.
__global__ void __launch_bounds__(kBlockThreads)
    flatten(unsigned* parents, unsigned* roots, u64 vertices) {
  if (u64 vertex = thread_index(); vertex < vertices) roots[vertex] = find_root(parents, vertex);
}
