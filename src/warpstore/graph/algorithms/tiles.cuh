// The walk over edges that every algorithm uses.
//
// The edges are cut into tiles of whole pages, and a pass gives each tile to one warp. So it reads
// each page once, its reads coalesce, and the whole warp is there to load a page that is missing.
#pragma once

#include <warpstore.cuh>

using u64 = unsigned long long;

constexpr unsigned kTileEdges = TILE;    // shared with tiles.py
constexpr unsigned kBlockThreads = 128;  // likewise
constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr unsigned kPartEdges = kTileEdges / 32;  // a mask of 32 bits says which parts are wanted

__device__ inline u64 thread_index() { return u64(blockIdx.x) * kBlockThreads + threadIdx.x; }
__device__ inline u64 warp_index() { return thread_index() / 32; }

// For the state of a vertex, which other warps change during a pass.
template <class Word>
__device__ Word load_relaxed(Word* address) {
  return __nv_atomic_load_n(address, __NV_ATOMIC_RELAXED, __NV_THREAD_SCOPE_DEVICE);
}

struct UnitWeights {
  __device__ int operator[](u64) const { return 1; }
};
template <class Weights>
constexpr bool kIsRead = true;
template <>
constexpr bool kIsRead<UnitWeights> = false;

template <class Element>
__device__ auto reader(ws::Array<const Element> values) {
  return values.cursor();
}
template <class Values>
__device__ Values reader(Values values) {
  return values;
}

// Lanes that miss together make one request for all their pages. Plain memory has none to load.
template <class Element>
__device__ void load_pages(ws::Array<const Element> values, u64 index, bool wanted) {
#if TOUCH == 1
  if (__any_sync(kWholeWarp, wanted)) {
    u64 first = __shfl_sync(kWholeWarp, index, __ffs(__ballot_sync(kWholeWarp, wanted)) - 1);
    (void)values[wanted ? index : first];
  }
#elif TOUCH == 2
  if (wanted) values.prefetch(index);
#endif
  __syncwarp();
}
template <class Values>
__device__ void load_pages(Values, u64, bool) {}

struct Tiles {
  const long long* offsets;
  const unsigned* first_vertex;  // of each tile, and then the vertex of the last edge

  // Calls `visit(vertex, neighbour, weight)` once for each edge in the tile that leaves a vertex
  // for which `chosen(vertex)` holds. A whole warp calls this, and the host has checked that every
  // neighbour is a vertex.
  template <class Edges, class Weights, class Chosen, class Visit>
  __device__ void walk(u64 tile, unsigned parts, Edges edges, Weights weights, Chosen chosen, Visit visit) const {
    __shared__ unsigned all_ends[kBlockThreads], all_shifts[kBlockThreads];
    unsigned lane = threadIdx.x % 32;
    unsigned* ends = all_ends + threadIdx.x - lane;
    unsigned* shifts = all_shifts + threadIdx.x - lane;
    long long base = tile * kTileEdges;
    u64 own_part = base + lane * kPartEdges;
    bool wanted = parts >> lane & 1 && own_part < offsets[first_vertex[tile + 1] + 1ull];
    load_pages(edges, own_part, wanted);
    load_pages(weights, own_part, wanted);
    auto neighbour_of = reader(edges);
    auto weight_of = reader(weights);

    for (u64 group = first_vertex[tile], last = first_vertex[tile + 1]; group <= last;
         group += 32) {
      // Each lane finds one vertex's edges in the tile, and a scan lays them end to end.
      u64 vertex = group + lane;
      unsigned start = 0, length = 0;
      if (vertex <= last && chosen(unsigned(vertex))) {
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
        // Spare lanes read the last edge again, so that the whole warp is there to load a page.
        unsigned position = min(done + lane, total - 1);
        unsigned owner = 0;
        for (unsigned half = 16; half; half /= 2) {
          if (ends[owner + half - 1] <= position) owner += half;
        }
        u64 edge = base + (position + shifts[owner]);
        unsigned neighbour = neighbour_of[edge];
        if constexpr (kIsRead<Weights>) __syncwarp();
        auto weight = weight_of[edge];
        if (done + lane < total) visit(unsigned(group + owner), neighbour, weight);
        __syncwarp();
      }
    }
  }

  // The same for every edge in the tile, without weights.
  template <class Edges, class Visit>
  __device__ void walk_all(u64 tile, Edges edges, Visit visit) const {
    walk(
        tile, kWholeWarp, edges, UnitWeights{}, [](unsigned) { return true; },
        [&](unsigned vertex, unsigned neighbour, int) { visit(vertex, neighbour); });
  }
};
