// Weak components by lock-free union-find.
//
// A vertex's parent is never above it, so there is no cycle and a root is the smallest vertex of
// its tree. Only a compare-and-swap changes a root. Any other vertex stays in its tree for good,
// so a stale or overwritten parent is still a way to the root.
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
      // If another thread hooked it first, go on from where that led.
      one = atomicCAS(&parents[high], high, low);
      if (one == high) return;
      other = low;
    }
  });
}

// Not in place, where a late halving could overwrite a root that was already found.
__global__ void __launch_bounds__(kBlockThreads)
    flatten(unsigned* parents, unsigned* roots, u64 vertices) {
  if (u64 vertex = thread_index(); vertex < vertices) roots[vertex] = find_root(parents, vertex);
}
