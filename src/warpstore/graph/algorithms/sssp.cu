// One pass of Bellman-Ford, over the vertices whose distance has fallen since the last pass began.
//
// A distance is stored as the bits of a double. None is negative, so they compare as integers do.
#include <frontier.cuh>

template <class Edges, class Weights>
__global__ void __launch_bounds__(kBlockThreads)
    relax(Edges edges, Weights weights, u64* distances, int* due_in, const long long* offsets,
          const unsigned* first_vertex, unsigned* active, unsigned* ring, u64* tail, Pass pass) {
  Tiles tiles{offsets, first_vertex};
  Frontier frontier{active, ring, tail, pass};
  frontier.walk(
      tiles, edges, weights,
      [&](unsigned vertex) { return load_relaxed(&due_in[vertex]) >= pass.number; },
      [&](unsigned vertex, unsigned next, double weight) {
        double here = __longlong_as_double(load_relaxed(&distances[vertex]));
        u64 there = __double_as_longlong(here + weight);
        if (there < load_relaxed(&distances[next]) && there < atomicMin(&distances[next], there) &&
            atomicExch(&due_in[next], pass.number + 1) != pass.number + 1) {
          frontier.add(tiles, next);
        }
      });
}
