// The tiles that a search has yet to walk. Its layout is shared with frontier.py.
#pragma once

#include <tiles.cuh>

struct Pass {
  u64 head;  // of the ring
  u64 turns, tiles;
  int number;
  int sweeps;  // so many tiles are wanted that it looks at them all, in order
};

// A pass takes its tiles from a ring, and appends those of the next pass at `tail`.
struct Frontier {
  unsigned* wanted;  // the parts of each tile: for even passes, and then for odd ones
  unsigned* ring;
  u64* tail;
  Pass pass;

  __device__ unsigned* wanted_in(int number) const { return wanted + number % 2 * pass.tiles; }

  // Sweeps go back and forth, so that each starts among the pages that the last left cached.
  __device__ u64 tile_at(u64 turn) const {
    if (!pass.sweeps) return ring[(pass.head + turn) % (2 * pass.tiles)];
    return pass.number % 2 ? pass.tiles - 1 - turn : turn;
  }

  // Calls `tiles.walk` for each tile of the pass. The whole grid calls this.
  template <class Edges, class Weights, class Chosen, class Visit>
  __device__ void walk(const Tiles& tiles, Edges edges, Weights weights, Chosen chosen,
                       Visit visit) const {
    for (u64 turn = warp_index(); turn < pass.turns; turn += warp_count()) {
      u64 tile = tile_at(turn);
      unsigned parts = threadIdx.x % 32 ? 0 : atomicExch(&wanted_in(pass.number)[tile], 0);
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
      if (!atomicOr(&wanted_in(pass.number + 1)[tile], parts)) {
        ring[atomicAdd(tail, 1) % (2 * pass.tiles)] = tile;
      }
    }
  }
};
