// A gather on a few multiprocessors, which is enough to fill the bus. It takes the sorted list of
// misses if the batch has one, and else every chunk. Large blocks keep its warps together.
#define WS_BLOCK_THREADS 1024
#include "gather.cuh"

extern "C" __global__ void __launch_bounds__(kBlockThreads, 1)
    gather(View<const void> view, const void* indices, void* out, Batch batch) {
  const Pages& pages = view.pages;
  const MissList& misses = batch.misses;
  u64 count = misses.counts ? misses.length() : batch.chunks;
  u32 warps = grid_threads() / 32;
  u32 each = min((count + warps - 1) / warps, u64(batch.chunks_per_warp));
  for (u64 first = thread_in_grid() / 32 * each; first < count; first += warps * each) {
    u64 number = first + lane_id();
    bool has = lane_id() < each && number < count;
    if (has && misses.counts) number = misses.sorted[number];
    Chunk chunk = find_chunk(pages, indices, out, batch, has, number);
    if (!misses.counts) copy_hits(pages, batch, chunk);
    copy_misses(pages, batch, chunk, number);
  }
}
