// One level of breadth-first search.
#include <frontier.cuh>

template <class Edges>
__global__ void __launch_bounds__(kBlockThreads)
    expand(Edges edges, int* depths, const long long* offsets, const unsigned* first_vertex,
           unsigned* active, unsigned* ring, u64* tail, Pass pass) {
  Tiles tiles{offsets, first_vertex};
  Frontier frontier{active, ring, tail, pass};
  int level = pass.number;
  frontier.walk(
      tiles, edges, UnitWeights{},
      [&](unsigned vertex) { return load_relaxed(&depths[vertex]) == level; },
      [&](unsigned, unsigned next, int) {
        if (load_relaxed(&depths[next]) < 0 && atomicCAS(&depths[next], -1, level + 1) < 0) {
          frontier.add(tiles, next);
        }
      });
}
