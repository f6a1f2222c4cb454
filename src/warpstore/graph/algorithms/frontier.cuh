// The tiles that a search has yet to walk, in a ring. A pass takes `count` tiles from `head`, and
// appends those of the next pass at `tail`.
#pragma once

#include <tiles.cuh>

struct Frontier {
  int* queued_for;  // the last pass that each tile was queued for
  unsigned* ring;
  u64 ring_size;
  u64* tail;

  __device__ unsigned tile_at(u64 position) const { return ring[position % ring_size]; }

  // Queues the tiles that hold the edges of `vertex`, each at most once for a pass.
  __device__ void add(const Tiles& tiles, u64 vertex, int pass) const {
    long long start = tiles.offsets[vertex], stop = tiles.offsets[vertex + 1];
    if (start == stop) return;
    for (u64 tile = u64(start) / kTileEdges; tile <= u64(stop - 1) / kTileEdges; ++tile) {
      if (atomicExch(&queued_for[tile], pass) != pass) ring[atomicAdd(tail, 1) % ring_size] = tile;
    }
  }
};
