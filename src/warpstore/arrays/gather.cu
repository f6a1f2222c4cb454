// A gather on the whole GPU, with a lane for each chunk. If the batch has a list of misses, those
// that are pinned are left to gather_misses.cu.
#include "gather.cuh"

// Lists the chunks that later launches are to copy, and returns true for those.
__device__ __forceinline__ bool defer(const Pages& pages, const Batch& batch, const Chunk& chunk,
                                      u32 number) {
  const MissList& misses = batch.misses;
  bool defers = chunk.left && pages.state->zero_copy.find(chunk.offset, chunk.left);
  if (!batch.epoch_bytes) return misses.append(kWarp, defers, number, chunk.offset), defers;

  Admission admission = batch.admission(number);
  u64 page = chunk.offset >> pages.page_shift;
  defers = defers && chunk.left == batch.chunk_bytes && is_in_file(pages, chunk) &&
           !admission.admits(pages, load_relaxed(pages.table + page));
  bool is_repeat = false;
  u32 cell = defers ? misses.enter(chunk.offset, is_repeat) : kNoPlace;
  bool is_listed = defers && !is_repeat && admission.bypasses(pages, page);
  u32 place = misses.append(kWarp, is_listed, number, chunk.offset);
  if (cell != kNoPlace && !is_repeat) misses.firsts[cell] = {number, place};
  misses.append_repeat(kWarp, is_repeat, number, cell);
  return is_listed || is_repeat;
}

extern "C" __global__ void __launch_bounds__(kBlockThreads, 8)
    gather(View<const void> view, const void* indices, void* out, Batch batch) {
  const Pages& pages = view.pages;
  u64 number = thread_index() / 32 * batch.chunks_per_warp + lane_id();
  bool has = lane_id() < batch.chunks_per_warp && number < batch.chunks;
  Chunk chunk = find_chunk(pages, indices, out, batch, has, number);
  copy_hits(pages, batch, chunk);
  if (batch.misses.counts) {
    if (thread_index() < 32 && keeps_rows(pages, batch) && kWarp.leads()) {
      batch.misses.counts->epoch = pages.state->clock->epoch;
    }
    if (kWarp.any(chunk.left) && defer(pages, batch, chunk, number)) chunk.left = 0;
  }
  copy_misses(pages, batch, chunk, number);
}
