// One level of breadth-first search.
#include <frontier.cuh>

template <class Edges>
__global__ void __launch_bounds__(kBlockThreads)
    expand(Edges edges, int* depths, const long long* offsets, const unsigned* first_vertex,
           int* queued_for, unsigned* ring, u64 ring_size, u64* tail, u64 head, u64 count,
           int level) {
  if (warp_index() >= count) return;
  Tiles tiles{offsets, first_vertex};
  Frontier frontier{queued_for, ring, ring_size, tail};
  tiles.walk(
      frontier.tile_at(head + warp_index()), edges, UnitWeights{},
      [&](unsigned vertex) { return load_relaxed(&depths[vertex]) == level; },
      [&](unsigned, unsigned next, int) {
        if (load_relaxed(&depths[next]) < 0 && atomicCAS(&depths[next], -1, level + 1) < 0) {
          frontier.add(tiles, next, level + 1);
        }
      });
}
