// The launches that finish a gather with a list of misses.
//
// A multiprocessor's loads wait behind those that it has sent over the bus. So the launch that
// reads rows does nothing else, and the next does the bookkeeping at the speed of the GPU's memory.
#include "gather.cuh"

// Calls `visit(has, position)` on whole warps, for each position below `count`, roughly in order.
template <class Visit>
__device__ __forceinline__ void for_each_position(u32 count, u32 most_per_warp, Visit visit) {
  u32 warps = grid_threads() / 32, each = min(count / warps + 1, most_per_warp);
  for (u64 first = thread_index() / 32 * each; first < count; first += warps * each) {
    visit(lane_id() < each && first + lane_id() < count, u32(first) + lane_id());
  }
}

// Returns where a listed row is once it has been read.
__device__ __forceinline__ char* row_at(const Batch& batch, void* out, u32 place, u32 number) {
  bool is_staged = place < batch.misses.staged_rows;
  char* rows = is_staged ? batch.misses.staging : static_cast<char*>(out);
  return rows + u64(is_staged ? place : number) * batch.chunk_bytes;
}

// Loads the listed chunks' pages, for a batch in which every miss does.
extern "C" __global__ void __launch_bounds__(kBlockThreads, 8)
    load_pages(View<const void> view, const void* indices, void* out, Batch batch) {
  const MissList& misses = batch.misses;
  for_each_position(misses.counts->misses, batch.chunks_per_warp, [&](bool has, u32 position) {
    u32 number = has ? misses.list[misses.order[position]].number : 0;
    copy_pages(view.pages, batch, find_chunk(view.pages, indices, out, batch, has, number), number);
  });
}

extern "C" __global__ void __launch_bounds__(kBlockThreads, 8)
    read_rows(View<const void> view, const void*, void* out, Batch batch) {
  const MissList& misses = batch.misses;
  // The reads under way should span few addresses, so a sparse list has fewer of them.
  constexpr u32 kDenseMisses = 1 << 17;
  u32 count = misses.counts->misses, each = batch.chunks_per_warp >> (count < kDenseMisses);
  for_each_position(count, each, [&](bool has, u32 position) {
    u32 place = has ? misses.order[position] : 0, bytes = batch.chunk_bytes;
    Miss miss = has ? misses.list[place] : Miss{};
    char* target = row_at(batch, out, place, miss.number);
    if (!fetch_rows(*view.pages.state, has, miss.offset, bytes, target, bytes) && has) {
      store_relaxed(&misses.counts->epoch, 0ull);
    }
  });
}

// Copies the staged and the repeated rows to the result, and offers the staged ones to the row
// cache, unless the host has invalidated anything since the first launch.
extern "C" __global__ void __launch_bounds__(kBlockThreads, 8)
    place_rows(View<const void> view, const void*, void* out, Batch batch) {
  constexpr u32 kTries = 3;
  const Pages& pages = view.pages;
  const MissList& misses = batch.misses;
  u32 bytes = batch.chunk_bytes;
  bool keeps =
      keeps_rows(pages, batch) && !kWarp.any(misses.counts->epoch != pages.state->clock->epoch ||
                                             pages.state->faults.giving_up());
  for_each_position(min(misses.counts->misses, misses.staged_rows), 32, [&](bool has, u32 place) {
    Miss miss = has ? misses.list[place] : Miss{};
    const char* source = row_at(batch, out, place, miss.number);
    char* target = row_at(batch, out, kNoPlace, miss.number);
    copy_pieces<StreamingAccess>(has, target, source, bytes, bytes);
    for (u32 tries = 0; keeps && tries < kTries && kWarp.any(has); ++tries) {
      bool is_settled = has;
      u32 salt = scramble(u32(miss.offset)) + batch.traffic + tries;
      Way way = claim_way(pages, batch.row_cache, is_settled, miss.offset / bytes, salt);
      copy_pieces<IntoSlot>(way.data, way.data, source, bytes, bytes);
      if (way.data) way.finish_loading(true);
      kWarp.sync();
      has &= !is_settled;
    }
  });
  for_each_position(misses.counts->repeats, 32, [&](bool has, u32 place) {
    Miss repeat = has ? misses.repeat(place) : Miss{};
    FirstMiss first = has ? misses.firsts[repeat.offset] : FirstMiss{};
    copy_pieces<StreamingAccess>(has, row_at(batch, out, kNoPlace, repeat.number),
                                 row_at(batch, out, first.place, first.number), bytes, bytes);
  });
  if (!thread_index()) add_relaxed(&pages.counters().hits, u64(misses.counts->repeats));
}
