// One level of breadth-first search.
//
// The edges are cut into tiles the size of a page. A level visits the tiles that hold an edge of
// its frontier, one warp to a tile, so it reads each page once and its reads coalesce.
#include <warpstore.cuh>

using u64 = unsigned long long;

constexpr unsigned kTileEdges = 1024;  // shared with bfs.py
constexpr unsigned kBlockThreads = 128;
constexpr unsigned kWholeWarp = 0xffffffffu;

__device__ auto reader(ws::Array<const unsigned> edges) { return edges.cursor(); }
__device__ auto reader(const unsigned* edges) { return edges; }

// `queue` is a ring of tiles. This level takes `count` from `head`, and appends at `tail`.
template <class Edges>
__global__ void __launch_bounds__(kBlockThreads)
    expand(Edges edges, const long long* offsets, const unsigned* first_vertex, int* depths,
           int* queued_for, unsigned* queue, u64 queue_size, u64* tail, u64 head, u64 count,
           int level) {
  __shared__ unsigned all_ends[kBlockThreads], all_shifts[kBlockThreads];
  unsigned lane = threadIdx.x % 32;
  unsigned* ends = all_ends + threadIdx.x - lane;
  unsigned* shifts = all_shifts + threadIdx.x - lane;
  u64 warp = (u64(blockIdx.x) * kBlockThreads + threadIdx.x) / 32;
  if (warp >= count) return;

  unsigned tile = queue[(head + warp) % queue_size];
  long long base = u64(tile) * kTileEdges;
  auto neighbours = reader(edges);
  for (u64 group = first_vertex[tile]; group <= first_vertex[tile + 1]; group += 32) {
    // Each lane finds one vertex's edges in the tile, and a scan lays them end to end.
    u64 vertex = group + lane;
    unsigned start = 0, length = 0;
    if (vertex <= first_vertex[tile + 1] && __nv_atomic_load_n(&depths[vertex], __NV_ATOMIC_RELAXED,
                                                               __NV_THREAD_SCOPE_DEVICE) == level) {
      start = min(max(offsets[vertex] - base, 0ll), 1ll * kTileEdges);
      length = min(max(offsets[vertex + 1] - base, 0ll), 1ll * kTileEdges) - start;
    }
    if (!__any_sync(kWholeWarp, length)) continue;
    unsigned end = length;
    for (unsigned distance = 1; distance < 32; distance *= 2) {
      unsigned below = __shfl_up_sync(kWholeWarp, end, distance);
      if (lane >= distance) end += below;
    }
    ends[lane] = end;
    shifts[lane] = start - (end - length);
    __syncwarp();

    for (unsigned done = 0, total = ends[31]; done < total; done += 32) {
      // Spare lanes repeat the last edge, so that the whole warp is there to load a page.
      unsigned position = min(done + lane, total - 1);
      unsigned owner = 0;
      for (unsigned half = 16; half; half /= 2) {
        if (ends[owner + half - 1] <= position) owner += half;
      }
      unsigned next = neighbours[base + (position + shifts[owner])];
      if (__nv_atomic_load_n(&depths[next], __NV_ATOMIC_RELAXED, __NV_THREAD_SCOPE_DEVICE) < 0 &&
          atomicCAS(&depths[next], -1, level + 1) < 0 && offsets[next] < offsets[next + 1ull]) {
        u64 last = (offsets[next + 1ull] - 1) / kTileEdges;
        for (u64 wanted = offsets[next] / kTileEdges; wanted <= last; ++wanted) {
          if (atomicExch(&queued_for[wanted], level + 1) != level + 1) {
            queue[atomicAdd(tail, 1) % queue_size] = wanted;
          }
        }
      }
      __syncwarp();
    }
  }
}
