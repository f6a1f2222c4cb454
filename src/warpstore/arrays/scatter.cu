// y[indices] = rows, add_at and prefetch. Rows are split where pages end, and a lane takes one
// piece.
#include "addends.cuh"
#include "rows.cuh"

// The layout is shared with scatter.py.
struct Batch {
  Rows rows;
  u64 pitch;  // from one row to the next in the file
  u64 pieces, pieces_per_row;
  u64 period;       // of the values, which may be one row or one element over and over
  u64 winner_mask;  // the size of the hash table, less one, or zero if there is none
  u32 pieces_per_warp;
  u32 is_located;  // the indices come from locate.cu, which has reported any bad one
};

// One call's scratch memory, which starts as zeros, in each replay of a graph too. The first word
// is set if the call is refused for a bad index, and the hash table follows.
constexpr u32 kRefused = 0, kHashTable = 1;

// Finds the last position that names each row. A hash table of positions, plus one, keyed by row.
struct Winners {
  u64* cells;
  const void* indices;
  const Batch& batch;

  __device__ u64 home(u64 row) const {
    return row * 0x9e3779b97f4a7c15ull >> 20 & batch.winner_mask;
  }
  __device__ u64 next(u64 cell) const { return (cell + 1) & batch.winner_mask; }
  __device__ bool is_for(u64 row, u64 seen) const {
    return batch.rows.row_of(batch.rows.index_at(indices, seen - 1)) == row;
  }

  __device__ void enter(u64 row, u64 position) const {
    for (u64 cell = home(row);; cell = next(cell)) {
      u64 seen = load_relaxed(cells + cell);
      if (!seen && !(seen = atomicCAS(cells + cell, 0, position + 1))) return;
      if (is_for(row, seen)) {
        if (seen <= position) atomicMax(cells + cell, position + 1);
        return;
      }
    }
  }

  __device__ bool has_won(u64 row, u64 position) const {
    for (u64 cell = home(row);; cell = next(cell)) {
      u64 seen = cells[cell];
      if (!seen || seen == position + 1 || is_for(row, seen)) return seen == position + 1;
    }
  }
};

// Runs first, so that one bad index stops the whole batch. It also fills the hash table.
extern "C" __global__ void __launch_bounds__(kBlockThreads, 8)
    check_indices(View<void> view, const void* indices, u64* scratch, Batch batch) {
  u64 position = thread_index();
  if (position >= batch.pieces / batch.pieces_per_row) return;
  u64 index = batch.rows.index_at(indices, position), row = batch.rows.row_of(index);
  if (row < batch.rows.count) {
    if (batch.winner_mask) Winners{scratch + kHashTable, indices, batch}.enter(row, position);
  } else if (batch.is_located ? index == kReportedIndex : batch.rows.report(view.pages, index)) {
    scratch[kRefused] = 1;
  }
}

// The part of one row that lies in one page.
struct Fragment {
  u64 position, row, page;
  u64 skip;          // into the row
  u32 first, bytes;  // within the page. It has no bytes if there is no such piece

  __device__ Fragment(const Pages& pages, const void* indices, const Batch& batch, u64 warp)
      : bytes(0) {
    const Rows& rows = batch.rows;
    u64 piece = warp * batch.pieces_per_warp + lane_id();
    position = row = page = skip = first = 0;
    if (lane_id() >= batch.pieces_per_warp || piece >= batch.pieces) return;
    position = piece / batch.pieces_per_row;
    row = rows.row_of(rows.index_at(indices, position));
    if (row >= rows.count) return;
    u64 start = rows.base + row * batch.pitch;
    page = (start >> pages.page_shift) + piece % batch.pieces_per_row;
    u64 begin = max(start, page << pages.page_shift);
    u64 end = min(start + rows.bytes, (page + 1) << pages.page_shift);
    if (begin < end) skip = begin - start, first = pages.within_page(begin), bytes = end - begin;
  }
};

struct AddingAccess : PlainAccess {
  __device__ void mark_dirty() const {}  // the lane whose piece it is has done that

  template <class Value>
  __device__ static void store(Value* target, Value value) {
    AddingAccess page;
    Add<Value>{value}(page, reinterpret_cast<char*>(target));
  }
};

struct Overwrite;  // in place of the type to add in

template <class Value>
constexpr bool kAdds = true;
template <>
constexpr bool kAdds<Overwrite> = false;

template <class Value>
__global__ void __launch_bounds__(kBlockThreads, 8)
    scatter(View<void> view, const void* indices, u64* scratch, const void* values, Batch batch) {
  const Pages& pages = view.pages;
  // Such a call is refused whole, by its own IndexError, and so it loses nothing.
  if (scratch && scratch[kRefused]) return;
  Fragment fragment(pages, indices, batch, thread_index() / 32);
  bool wants = fragment.bytes && may_write(pages) &&
               (!batch.winner_mask || Winners{scratch + kHashTable, indices, batch}.has_won(
                                          fragment.row, fragment.position));
  bool overwrites = !kAdds<Value> && wants && fragment.bytes == pages.bytes_of(fragment.page);
  const char* source = static_cast<const char*>(values) +
                       (fragment.position * batch.rows.bytes + fragment.skip) % batch.period;
  u32 longest = min(batch.rows.bytes, u64(pages.page_bytes()));
  visit_pages(pages, kWarp, wants, fragment.page, overwrites, [&](bool served, u32 slot) {
    if (served && slot == kFailed) pages.note_lost_write();
    served &= slot != kFailed;
    if (served) pages.slots[slot].mark_dirty();
    char* target = pages.slot_data(slot) + fragment.first;
    if constexpr (kAdds<Value>) {
      const WarpScratch& shared = share_pieces(served, target, source, fragment.bytes);
      move_words<Value, AddingAccess>(shared, kWarp.those(served).size(), longest);
    } else {
      copy_pieces<IntoSlot>(served, target, source, fragment.bytes, longest);
    }
  });
}

// A few large blocks that loop, which leave the other multiprocessors to the kernels beside them.
extern "C" __global__ void __launch_bounds__(1024, 1)
    prefetch(View<const void> view, const void* indices, Batch batch) {
  for (u64 warp = thread_in_grid() / 32; warp * batch.pieces_per_warp < batch.pieces;
       warp += grid_threads() / 32) {
    Fragment fragment(view.pages, indices, batch, warp);
    if (kWarp.any(view.pages.state->faults.is_set())) return;
    visit_pages(view.pages, kWarp, fragment.bytes, fragment.page, false, [](bool, u32) {});
  }
}
