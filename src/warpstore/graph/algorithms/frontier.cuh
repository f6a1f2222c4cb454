// The frontier of a search: the tiles that it has yet to walk. frontier.py shares its layout.
#pragma once

#include <tiles.cuh>

struct Pass {
  u64 head;  // where this pass starts in the ring buffer
  u64 steps, tiles;
  int number;
  int sweeps;  // nonzero if so many tiles are active that the pass scans them all, in order
};

// A pass takes its tiles from a ring buffer, and appends those of the next pass at `tail`.
struct Frontier {
  unsigned* active;  // each tile's mask of active parts: for even passes, then for odd ones
  unsigned* ring;
  u64* tail;
  Pass pass;

  __device__ unsigned* active_in(int number) const { return active + number % 2 * pass.tiles; }

  // Sweeps alternate direction, so that each starts among the pages that the last left cached.
  __device__ u64 tile_at(u64 step) const {
    if (!pass.sweeps) return ring[(pass.head + step) % (2 * pass.tiles)];
    return pass.number % 2 ? pass.tiles - 1 - step : step;
  }

  // Calls `tiles.walk` for each tile of the pass. The whole grid calls this.
  template <class Edges, class Weights, class Chosen, class Visit>
  __device__ void walk(const Tiles& tiles, Edges edges, Weights weights, Chosen chosen,
                       Visit visit) const {
    for (u64 step = warp_index(); step < pass.steps; step += warp_count()) {
      u64 tile = tile_at(step);
      unsigned parts = threadIdx.x % 32 ? 0 : atomicExch(&active_in(pass.number)[tile], 0);
      parts = __shfl_sync(kWholeWarp, parts, 0);
      if (parts) tiles.walk(tile, parts, edges, weights, chosen, visit);
    }
  }

  // Queues the tiles that hold the edges of `vertex`, each at most once, for the next pass.
  __device__ void add(const Tiles& tiles, u64 vertex) const {
    long long start = tiles.offsets[vertex], stop = tiles.offsets[vertex + 1];
    if (start == stop) return;
    u64 first = u64(start) / kPartEdges, last = u64(stop - 1) / kPartEdges;
    for (u64 tile = first / 32; tile <= last / 32; ++tile) {
      unsigned parts = (tile == first / 32 ? kWholeWarp << first % 32 : kWholeWarp) &
                       (tile == last / 32 ? kWholeWarp >> (31 - last % 32) : kWholeWarp);
      if (!atomicOr(&active_in(pass.number + 1)[tile], parts)) {
        ring[atomicAdd(tail, 1) % (2 * pass.tiles)] = tile;
      }
    }
  }
};
