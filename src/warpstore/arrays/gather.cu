// A gather on the whole GPU, with a lane for each chunk.
#include "gather.cuh"

extern "C" __global__ void __launch_bounds__(kBlockThreads, 8)
    gather(View<const void> view, const void* indices, void* out, Batch batch) {
  const Pages& pages = view.pages;
  u64 number = thread_index() / 32 * batch.chunks_per_warp + lane_id();
  bool has = lane_id() < batch.chunks_per_warp && number < batch.chunks;
  Chunk chunk = find_chunk(pages, indices, out, batch, has, number);
  copy_hits(pages, batch, chunk);
  if (batch.misses.counts && kWarp.any(chunk.left)) {
    // The service gains nothing from the order, and needs many warps to hide its latency.
    bool defers =
        chunk.left && (batch.is_scan || pages.state->zero_copy.find(chunk.offset, chunk.left));
    batch.misses.append(kWarp, defers, number, chunk.offset);
    if (defers) chunk.left = 0;
  }
  copy_misses(pages, batch, chunk, number);
}
