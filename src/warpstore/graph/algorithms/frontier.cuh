// The tiles that a search has yet to walk. Its layout is shared with frontier.py.
#pragma once

#include <tiles.cuh>

struct Pass {
  u64 head;  // of the ring
  u64 turns, tiles;
  int number;
  int sweeps;          // so many tiles are wanted that it looks at them all, in order
  u64 turns_per_warp;  // at most 32
};

__device__ inline unsigned from_lane(unsigned lane, unsigned value) {
  return __shfl_sync(kWholeWarp, value, lane);
}

// A warp's tiles, one for each lane that has any wanted parts.
struct Share {
  unsigned tile, parts;

  // Calls `walk(tile)` for each, once its parts are loaded. A request costs the host as much as
  // several pages, so each has as many whole tiles as the lanes can ask for. Pages of a split
  // tile could be evicted while the rest waited their turn.
  template <class Edges, class Weights, class Walk>
  __device__ void load_in_step(Edges edges, Weights weights, Walk walk) const {
    unsigned end = running_sum(__popc(parts)), loaded = 0;
    for (unsigned lanes = __ballot_sync(kWholeWarp, parts); lanes; lanes &= lanes - 1) {
      unsigned next = __ffs(lanes) - 1;
      if (loaded < from_lane(next, end)) {
        unsigned stop = from_lane(__popc(__ballot_sync(kWholeWarp, end <= loaded + 32)) - 1, end);
        unsigned position = min(loaded + threadIdx.x % 32, stop - 1);
        unsigned owner = lane_past(position, [&](unsigned lane) { return from_lane(lane, end); });
        // Counted down from the owner's last part.
        int rank = position - from_lane(owner, end);
        unsigned part = __fns(from_lane(owner, parts), 31, rank);
        u64 first = u64(from_lane(owner, tile)) * kTileEdges + part * kPartEdges;
        load_parts(edges, first);
        load_parts(weights, first);
        loaded = stop;
      }
      walk(from_lane(next, tile));
    }
  }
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

  __device__ Share take(u64 first_turn, unsigned turns) const {
    if (threadIdx.x % 32 >= turns) return {};
    unsigned tile = tile_at(first_turn + threadIdx.x % 32);
    return {tile, atomicExch(&wanted_in(pass.number)[tile], 0)};
  }

  // Calls `tiles.walk` for each tile of the pass. The whole grid calls this.
  template <class Edges, class Weights, class Chosen, class Visit>
  __device__ void walk(const Tiles& tiles, Edges edges, Weights weights, Chosen chosen,
                       Visit visit) const {
    if constexpr (kIsPaged<Edges> || kIsPaged<Weights>) {
      u64 share = pass.turns_per_warp;
      for (u64 turn = warp_index() * share; turn < pass.turns; turn += warp_count() * share) {
        Share own = take(turn, min(share, pass.turns - turn));
        own.load_in_step(edges, weights,
                         [&](u64 tile) { tiles.walk(tile, edges, weights, chosen, visit); });
      }
    } else {
      for (u64 turn = warp_index(); turn < pass.turns; turn += warp_count()) {
        Share own = take(turn, 1);
        if (from_lane(0, own.parts))
          tiles.walk(from_lane(0, own.tile), edges, weights, chosen, visit);
      }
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
