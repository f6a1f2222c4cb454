// A gather of a few thousand small, pinned rows, which are too few to repay the launches of a miss
// list. Each block sorts its own misses, and its last warp reads them a few at a time. The blocks
// move through the file at about one pace, so the reads under way stay close together.
//
// Invariants
// - Until the last barrier a warp may be loading ways, so it waits for no other lane's row.
//
// The barriers extend the pairs of row_cache.cuh from the lane that claims a way to the last warp,
// whose fence stands for the one that ends claim_way().
#define WS_BLOCK_THREADS 256
#include "gather.cuh"

constexpr u32 kOwnerWarps = kBlockThreads / 32 - 1;
constexpr u32 kRowsInFlight = 2;  // for each block

// Puts the block's pieces in order of source, and returns their number. It ends with a barrier.
__device__ __forceinline__ u32 sort_pieces(Piece* sorted, Piece own, u32 each) {
  __shared__ const char* sources[kBlockThreads];
  u32 place = threadIdx.x / 32 * each + lane_id();
  if (lane_id() < each) sources[place] = own.source;
  u32 count = __syncthreads_count(own.source != nullptr);
  if (own.source) {
    u32 rank = 0;
    for (u32 k = 0; k < kOwnerWarps * each; ++k) {
      rank += sources[k] && sources[k] < own.source + (k < place);
    }
    sorted[rank] = own;
  }
  __syncthreads();
  return count;
}

extern "C" __global__ void __launch_bounds__(kBlockThreads, 2)
    gather(View<const void> view, const void* indices, void* out, Batch batch) {
  __shared__ Piece sorted[kBlockThreads];
  const Pages& pages = view.pages;
  const ArrayState& array = *pages.state;
  u32 warp = threadIdx.x / 32, each = batch.chunks_per_warp, bytes = batch.chunk_bytes;
  u64 number = (u64(blockIdx.x) * kOwnerWarps + warp) * each + lane_id();
  bool has = warp < kOwnerWarps && lane_id() < each && number < batch.chunks;
  Chunk chunk = find_chunk(pages, indices, out, batch, has, number);
  copy_cached_pages(pages, batch, chunk);
  copy_cached_rows(pages, batch, chunk);

  Admission admission = batch.admission(number);
  u64 row = chunk.offset / bytes;
  u32 salt = scramble(u32(row)) + admission.epoch;
  const char* source = nullptr;
  if (keeps_rows(pages, batch) && chunk.left == bytes && !array.faults.giving_up() &&
      !admission.admits(pages, load_relaxed(pages.table + (chunk.offset >> pages.page_shift)))) {
    source = array.zero_copy.find(chunk.offset, bytes);
  }
  RowLoad load;
  if (kWarp.any(source)) load.begin(pages, batch.row_cache, admission, source, row, bytes, salt);
  u32 count = sort_pieces(sorted, {load.reads ? source : nullptr, load.into(chunk.target)}, each);

  if (warp == kOwnerWarps) {
    fence();
    for (u32 at = lane_id(); at - lane_id() < count; at += kRowsInFlight) {
      Piece piece = lane_id() < kRowsInFlight && at < count ? sorted[at] : Piece{};
      copy_from_host(piece.target, piece.source, bytes, bytes);
    }
  } else {
    if (kWarp.any(load.reads)) count_rows(array, load.reads ? bytes : 0, true);
    // Most lanes that lost a set lost it to another row. After the barrier they would be last.
    if (bool lost = source && !load.is_settled; kWarp.any(lost)) {
      RowLoad again;
      again.begin(pages, batch.row_cache, admission, lost, row, bytes, salt + 1);
      again.fetch(array, chunk.offset, bytes, chunk.target);
      if (again.reads) chunk.left = 0;
    }
  }
  __syncthreads();
  if (kWarp.any(load.is_settled)) load.finish(load.reads, bytes, chunk.target);
  if (load.reads) chunk.left = 0;
  copy_misses(pages, batch, chunk, number);
}
