// The batch calls, with a thread for each key. The host side is batches.py.
#include <warpstore/skiplist/map.cuh>

#include "../primitives/cast.cuh"
#include "../primitives/scan.cuh"

enum Op : u8 { kInsert, kErase, kFind };  // as in skiplist.py

__device__ u64 key_at(const Map& map, const void* keys, u64 at) {
  return map.run.key_type.encode(word_at(keys, map.run.key_type.bytes, at));
}

// Casts a key as it reads it. Returns false, having reported that, if it does not fit.
__device__ __forceinline__ bool cast_key(const Map& map, const Cast& cast, const void* keys, u64 at,
                                         u64& key) {
  if (!cast.load(keys, at, key, map.faults)) return false;
  key = map.run.key_type.encode(key & map.run.key_type.all_ones());
  return true;
}

// A hash table that picks one winner among a batch's equal keys. Each position has a priority,
// which is never zero, and a key's cell ends up with the greatest.
struct WinnerTable {
  u32 last_cell;
  u32 count;
  u64 last_wins;

  __device__ u32 priority_of(u32 at) const { return last_wins ? at + 1 : count - at; }
  __device__ u32 position_of(u32 priority) const {
    return last_wins ? priority - 1 : count - priority;
  }

  // The cell of the key at a position. A key that has none gets one if `inserts`, and else null.
  __device__ u32* cell_of(u32* cells, const Map& map, const void* keys, u32 at,
                          bool inserts = true) const {
    u64 key = key_at(map, keys, at);
    for (u32 probe = scramble(scramble(key) + (key >> 32));; ++probe) {
      u32* cell = cells + (probe & last_cell);
      u32 priority = atomicCAS(cell, 0, inserts ? priority_of(at) : 0);
      if (!priority) return inserts ? cell : nullptr;
      if (key_at(map, keys, position_of(priority)) == key) return cell;
    }
  }
};

__device__ __forceinline__ void add_if_winner(const Map& map, const void* keys, u32 at, u32 winner,
                                              const WinnerTable& table, const void* values,
                                              bool* added) {
  bool wins = winner == table.priority_of(at);
  u64 value = word_at(values, map.run.value_bytes, at);
  bool is_new = wins && map.add(key_at(map, keys, at), value, table.last_wins);
  if (added) added[at] = is_new;
}

static __global__ void pick_winners(Map map, const void* keys, u32* cells, WinnerTable table) {
  u64 at = thread_in_grid();
  if (at < table.count) atomicMax(table.cell_of(cells, map, keys, at), table.priority_of(at));
}

static __global__ void add(Map map, const void* keys, u32* cells, WinnerTable table,
                           const void* values, bool* added) {
  u64 at = thread_in_grid();
  if (at >= table.count) return;
  u32 winner = load_relaxed(table.cell_of(cells, map, keys, at));
  add_if_winner(map, keys, at, winner, table, values, added);
}

// Does the work of pick_winners and add in one launch. Each block makes a table of its own keys,
// and then looks the whole batch up in it.
static __global__ void add_few(Map map, const void* keys, u32 count, bool last_wins,
                               const void* values, bool* added) {
  __shared__ u32 cells[2 * kBlockThreads];
  WinnerTable table{2 * kBlockThreads - 1, count, last_wins};
  cells[threadIdx.x] = cells[kBlockThreads + threadIdx.x] = 0;
  __syncthreads();
  u32 at = thread_in_grid();
  u32* own = at < count ? table.cell_of(cells, map, keys, at) : nullptr;
  __syncthreads();
  for (u32 other = threadIdx.x; other < count; other += kBlockThreads) {
    if (u32* cell = table.cell_of(cells, map, keys, other, false))
      atomicMax(cell, table.priority_of(other));
  }
  __syncthreads();
  if (own) add_if_winner(map, keys, at, *own, table, values, added);
}

static __global__ void erase(Map map, const void* keys, u32 count, bool* erased) {
  u64 at = thread_in_grid();
  if (at < count) erased[at] = map.erase(key_at(map, keys, at));
}

static __global__ void find(Map map, const void* keys, u32 count, Cast cast, void* values,
                            bool* found) {
  u64 at = thread_in_grid(), key, value = 0;
  if (at >= count) return;
  if (!values) map.run.value_bytes = 0;
  found[at] = cast_key(map, cast, keys, at, key) && map.find(key, value);
  set_word(values, map.run.value_bytes, at, value);
}

static __global__ void lower_bound(Map map, const void* keys, u32 count, Cast cast,
                                   void* first_keys, void* values, bool* found) {
  u64 at = thread_in_grid(), lowest, first_key = 0, value = 0;
  if (at >= count) return;
  bool any = false;
  if (cast_key(map, cast, keys, at, lowest)) {
    map.for_each_from(lowest, [&](u64 key, u64 first_value) {
      first_key = map.run.key_type.decode(key), value = first_value, any = true;
      return false;
    });
  }
  found[at] = any;
  set_word(first_keys, map.run.key_type.bytes, at, first_key);
  set_word(values, map.run.value_bytes, at, value);
}

static __global__ void count_inserts(const void* ops, u32 count, u64* inserts) {
  u64 at = thread_in_grid();
  u32 in_block = __syncthreads_count(at < count && static_cast<const Op*>(ops)[at] == kInsert);
  if (!threadIdx.x) add_relaxed(inserts, in_block);
}

static __global__ void apply(Map map, const void* keys, u32 count, const void* ops,
                             const void* given, void* values, bool* ok) {
  u64 at = thread_in_grid(), value = 0;
  if (at >= count) return;
  u64 key = key_at(map, keys, at);
  Op op = static_cast<const Op*>(ops)[at];
  if (op == kInsert)
    ok[at] = map.add(key, word_at(given, map.run.value_bytes, at), false);
  else
    ok[at] = op == kErase ? map.erase(key) : map.find(key, value);
  set_word(values, map.run.value_bytes, at, value);
}
