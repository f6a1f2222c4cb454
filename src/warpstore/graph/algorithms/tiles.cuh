// The edge traversal that every algorithm uses.
//
// The edges are split into tiles of whole pages, and a pass gives each tile to one warp. So a pass
// reads each page once, its reads coalesce, and the whole warp cooperates on a cache miss.
#pragma once

#include <warpstore.cuh>

using u64 = unsigned long long;

constexpr unsigned kTileEdges = 4096;    // shared with tiles.py
constexpr unsigned kBlockThreads = 128;  // likewise
constexpr unsigned kPageBytes = 512;     // likewise
constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr unsigned kPartEdges = kTileEdges / 32;  // a 32-bit mask selects a tile's active parts
constexpr unsigned kDensePercent = 70;   // of the active parts' edges, from which their pages load
constexpr unsigned kStreamedCaches = 4;  // pinned edges that would fill more are never cached

__device__ inline u64 thread_index() { return u64(blockIdx.x) * kBlockThreads + threadIdx.x; }
__device__ inline u64 warp_index() { return thread_index() / 32; }
__device__ inline u64 warp_count() { return u64(gridDim.x) * kBlockThreads / 32; }

// Loads per-vertex state, which other warps change during a pass.
template <class Word>
__device__ Word load_relaxed(Word* address) {
  return __nv_atomic_load_n(address, __NV_ATOMIC_RELAXED, __NV_THREAD_SCOPE_DEVICE);
}

struct UnitWeights {
  __device__ int operator[](u64) const { return 1; }
  __device__ explicit operator bool() const { return true; }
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

// Touches the pages of the part that starts at each lane's `first`. Lanes that miss together make
// one request, and small pages avoid transferring inactive parts.
template <class Element>
__device__ void load_parts(ws::Array<const Element> values, u64 first) {
#pragma unroll 1
  for (unsigned skip = 0; skip < kPartEdges; skip += kPageBytes / sizeof(Element)) {
    (void)values[min(first + skip, values.size() - 1)];
    __syncwarp();
  }
}
template <class Values>
__device__ void load_parts(Values, u64) {}

template <class Element>
__device__ bool exceeds_cache(ws::Array<const Element> values, u64 times) {
  const ws::detail::ArrayState& array = ws::detail::state_of(values);
  return array.pages.bytes >> array.pages.page_shift > times * array.slot_count;
}

// Returns the values as plain memory, if the tile that starts at `first` is pinned in the OS cache
// and the array is too large to stay in the device's. Nothing writes a graph's files.
template <class Element>
__device__ const Element* pinned_tile(ws::Array<const Element> values, u64 first) {
  if (!exceeds_cache(values, 1)) return nullptr;
  const char* tile = ws::detail::state_of(values).zero_copy.find(
      first * sizeof(Element), min(values.size() - first, u64(kTileEdges)) * sizeof(Element));
  return tile ? reinterpret_cast<const Element*>(tile) - first : nullptr;
}
template <class Values>
__device__ Values pinned_tile(Values values, u64) {
  return values;
}

template <class Element>
__device__ void count_pinned_reads(ws::Array<const Element> values, unsigned count) {
  ws::detail::state_of(values).count_zero_copy(1, count * sizeof(Element));
}
template <class Values>
__device__ void count_pinned_reads(Values, unsigned) {}

template <class Values>
constexpr bool kIsArray = false;
template <class Element>
constexpr bool kIsArray<ws::Array<Element>> = true;

struct Tiles {
  const long long* offsets;
  const unsigned* first_vertex;  // of each tile, and then the vertex of the last edge

  // Calls `visit(vertex, neighbour, weight)` once for each edge in the tile that leaves a vertex
  // for which `chosen(vertex)` holds. Such edges should lie in `parts`, which are read together. A
  // whole warp calls this, and the host has checked that every neighbour is a vertex.
  template <class Edges, class Weights, class Chosen, class Visit>
  __device__ void walk(u64 tile, unsigned parts, Edges edges, Weights weights, Chosen chosen,
                       Visit visit) const {
    unsigned lane = threadIdx.x % 32;
    u64 base = tile * kTileEdges;
    if constexpr (kIsArray<Edges>) {
      // Pages would waste the bus where few edges are wanted, or where few will stay cached.
      auto pinned_edges = pinned_tile(edges, base);
      auto pinned_weights = pinned_tile(weights, base);
      if (__all_sync(kWholeWarp, pinned_edges && pinned_weights) &&
          (exceeds_cache(edges, kStreamedCaches) ||
           count_edges(tile, chosen) * 100 < __popc(parts) * kPartEdges * kDensePercent)) {
        unsigned count = visit_lines(tile, pinned_edges, pinned_weights, chosen, visit);
        if (lane == 0) count_pinned_reads(edges, count), count_pinned_reads(weights, count);
        return;
      }
    }
    u64 own_part = base + (parts >> lane & 1 ? lane : __ffs(parts) - 1) * kPartEdges;
    load_parts(edges, own_part);
    load_parts(weights, own_part);
    visit_edges(tile, reader(edges), reader(weights), chosen, visit);
  }

  // Returns where a vertex's edges start in the tile, and how many of them it has.
  __device__ uint2 edges_in(u64 tile, u64 vertex) const {
    long long base = tile * kTileEdges;
    unsigned start = min(max(offsets[vertex] - base, 0ll), 1ll * kTileEdges);
    unsigned end = min(max(offsets[vertex + 1] - base, 0ll), 1ll * kTileEdges);
    return {start, end - start};
  }

  template <class Chosen>
  __device__ unsigned count_edges(u64 tile, Chosen chosen) const {
    unsigned count = 0;
    for (u64 vertex = first_vertex[tile] + u64(threadIdx.x % 32), last = first_vertex[tile + 1];
         vertex <= last; vertex += 32) {
      unsigned length = edges_in(tile, vertex).y;
      if (chosen(unsigned(vertex))) count += length;
    }
    for (unsigned distance = 16; distance; distance /= 2) {
      count += __shfl_xor_sync(kWholeWarp, count, distance);
    }
    return count;
  }

  template <class Edges, class Weights, class Chosen, class Visit>
  __device__ void visit_edges(u64 tile, Edges neighbour_of, Weights weight_of, Chosen chosen,
                              Visit visit) const {
    __shared__ unsigned all_ends[kBlockThreads], all_shifts[kBlockThreads];
    unsigned lane = threadIdx.x % 32;
    unsigned* ends = all_ends + threadIdx.x - lane;
    unsigned* shifts = all_shifts + threadIdx.x - lane;
    u64 base = tile * kTileEdges;
    for (u64 group = first_vertex[tile], last = first_vertex[tile + 1]; group <= last;
         group += 32) {
      // Each lane finds one vertex's edges in the tile, and a prefix sum concatenates them.
      u64 vertex = group + lane;
      auto [start, length] =
          vertex <= last && chosen(unsigned(vertex)) ? edges_in(tile, vertex) : uint2{0, 0};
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
        // Spare lanes read the last edge again, so that the whole warp takes part in a cache miss.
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

  // Does what visit_edges() does, and returns how many edges it visited. Each load takes the wanted
  // edges among 32 aligned ones, so that a line of host memory costs one request and not two.
  template <class Edges, class Weights, class Chosen, class Visit>
  __device__ unsigned visit_lines(u64 tile, Edges neighbour_of, Weights weight_of, Chosen chosen,
                                  Visit visit) const {
    unsigned lane = threadIdx.x % 32, count = 0;
    for (u64 group = first_vertex[tile], last = first_vertex[tile + 1]; group <= last;
         group += 32) {
      u64 vertex = group + lane;
      auto [start, length] = vertex <= last ? edges_in(tile, vertex) : uint2{kTileEdges, 0};
      unsigned end = length && chosen(unsigned(vertex)) ? start + length : 0;
      for (unsigned line = 0; unsigned left = __ballot_sync(kWholeWarp, end > line); line += 32) {
        line = max(line, __shfl_sync(kWholeWarp, start, __ffs(left) - 1) / 32 * 32);
        unsigned at = line + lane, owner = 0;
        for (unsigned half = 16; half; half /= 2) {
          if (__shfl_sync(kWholeWarp, start, owner + half) <= at) owner += half;
        }
        bool is_wanted = at < __shfl_sync(kWholeWarp, end, owner);
        is_wanted &= at >= __shfl_sync(kWholeWarp, start, 0);
        count += __popc(__ballot_sync(kWholeWarp, is_wanted));
        u64 edge = tile * kTileEdges + at;
        if (is_wanted) visit(unsigned(group + owner), neighbour_of[edge], weight_of[edge]);
      }
    }
    return count;
  }

  // Calls `visit(vertex, neighbour)` for every edge of all `count` tiles. The whole grid calls
  // this.
  template <class Edges, class Visit>
  __device__ void walk_all(u64 count, Edges edges, Visit visit) const {
    for (u64 tile = warp_index(); tile < count; tile += warp_count()) {
      walk(
          tile, kWholeWarp, edges, UnitWeights{}, [](unsigned) { return true; },
          [&](unsigned vertex, unsigned neighbour, int) { visit(vertex, neighbour); });
    }
  }
};
