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
  if (keeps_rows(pages, batch) && place == 0) misses.counts->epoch = pages.state->clock->epoch;
  if (cell != kNoPlace && !is_repeat) misses.firsts[cell] = {number, place};
  misses.append_repeat(kWarp, is_repeat, number, cell);
  return is_listed || is_repeat;
}

// Returns the same value in a new register. The path of a miss spills registers, and the assembler
// would store them where they are first set, which costs cached rows a tenth of their rate.
template <class Word>
__device__ __forceinline__ Word renamed(Word value) {
  return kWarp.from(lane_id(), value);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads, 8)
    gather(View<const void> view, const void* indices, void* out, Batch batch) {
  const Pages& pages = view.pages;
  auto number_of = [&](u32 block) {
    return (u64(block) * kBlockThreads + threadIdx.x) / 32 * batch.chunks_per_warp + lane_id();
  };
  u64 number = number_of(blockIdx.x);
  bool has = lane_id() < batch.chunks_per_warp && number < batch.chunks;
  Chunk chunk = find_chunk(pages, indices, out, batch, has, number);
  copy_cached_pages(pages, batch, chunk);
  if (!kWarp.any(chunk.left)) return;

  number = number_of(renamed(blockIdx.x));
  chunk = {renamed(chunk.offset), reinterpret_cast<char*>(renamed(u64(chunk.target))),
           renamed(chunk.left)};
  copy_cached_rows(pages, batch, chunk);
  if (batch.misses.counts && kWarp.any(chunk.left) && defer(pages, batch, chunk, number)) {
    chunk.left = 0;
  }
  copy_misses(pages, batch, chunk, number);
}
