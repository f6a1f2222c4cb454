// One pass of Bellman-Ford, over the vertices whose distance has fallen since the last began.
//
// A distance is kept as the bits of a double. None is negative, so they order as integers do.
#include <frontier.cuh>

template <class Edges, class Weights>
__global__ void __launch_bounds__(kBlockThreads)
    relax(Edges edges, Weights weights, u64* distances, int* due_in, const long long* offsets,
          const unsigned* first_vertex, int* queued_for, unsigned* ring, u64 ring_size, u64* tail,
          u64 head, u64 count, int pass) {
  if (warp_index() >= count) return;
  Tiles tiles{offsets, first_vertex};
  Frontier frontier{queued_for, ring, ring_size, tail};
  tiles.walk(
      frontier.tile_at(head + warp_index()), edges, weights,
      [&](unsigned vertex) { return load_relaxed(&due_in[vertex]) >= pass; },
      [&](unsigned vertex, unsigned next, double weight) {
        double here = __longlong_as_double(load_relaxed(&distances[vertex]));
        u64 there = __double_as_longlong(here + weight);
        if (there < load_relaxed(&distances[next]) && there < atomicMin(&distances[next], there) &&
            atomicExch(&due_in[next], pass + 1) != pass + 1) {
          frontier.add(tiles, next, pass + 1);
        }
      });
}
