// One step of PageRank's power iteration: `spread`, and then `update_ranks`.
#include <tiles.cuh>

// `shares` is what each vertex sends along each of its edges.
template <class Edges>
__global__ void __launch_bounds__(kBlockThreads)
    spread(Edges edges, const double* shares, double* received, const long long* offsets,
           const unsigned* first_vertex, u64 count) {
  Tiles{offsets, first_vertex}.walk_all(count, edges, [&](unsigned vertex, unsigned next) {
    atomicAdd(&received[next], shares[vertex]);
  });
}

__device__ void add_from_warp(double* total, double value) {
  for (unsigned distance = 16; distance; distance /= 2) {
    value += __shfl_down_sync(kWholeWarp, value, distance);
  }
  if (threadIdx.x % 32 == 0) atomicAdd(total, value);
}

// Adds to `totals` the L1 change in the ranks, and the total rank of vertices with no out-edge.
__global__ void __launch_bounds__(kBlockThreads)
    update_ranks(double* ranks, double* shares, double* received, const long long* offsets,
                 u64 vertices, double damping, double teleport_share, double* totals) {
  double change = 0, dangling = 0;
  for (u64 vertex = thread_index(); vertex < vertices; vertex += u64(gridDim.x) * kBlockThreads) {
    double rank = teleport_share + damping * received[vertex];
    change += fabs(rank - ranks[vertex]);
    ranks[vertex] = rank;
    received[vertex] = 0;
    if (long long degree = offsets[vertex + 1] - offsets[vertex]) {
      shares[vertex] = rank / degree;
    } else {
      dangling += rank;
    }
  }
  add_from_warp(&totals[0], change);
  add_from_warp(&totals[1], dangling);
}
