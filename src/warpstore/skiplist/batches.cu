// The batch calls, with a thread for each key.
#include <warpstore/skiplist/map.cuh>

using namespace ws::detail;

enum Op : u8 { kInsert, kErase, kFind };  // as in skiplist.py

__device__ u64 key_at(const Map& map, const void* keys, u64 at) {
  return map.run.key_type.encode(word_at(keys, map.run.key_type.bytes, at));
}

// A hash table of the batch's keys. A cell ends up with the greatest claim of its key.
struct Election {
  u32 last_cell;
  u32 count;
  u64 last_wins;

  __device__ u32 claim_of(u32 at) const { return last_wins ? at + 1 : count - at; }
  __device__ u32 maker_of(u32 claim) const { return last_wins ? claim - 1 : count - claim; }

  __device__ u32* cell_of(u32* cells, const Map& map, const void* keys, u32 at) const {
    u64 key = key_at(map, keys, at);
    for (u32 probe = scramble(scramble(key) + (key >> 32));; ++probe) {
      u32* cell = cells + (probe & last_cell);
      u32 claim = atomicCAS(cell, 0, claim_of(at));
      if (!claim || key_at(map, keys, maker_of(claim)) == key) return cell;
    }
  }
};

static __global__ void elect(Map map, const void* keys, u32 count, u32* cells, Election election) {
  u64 at = thread_in_grid();
  if (at < count) atomicMax(election.cell_of(cells, map, keys, at), election.claim_of(at));
}

static __global__ void add(Map map, const void* keys, u32 count, u32* cells, Election election,
                           const void* values, bool* added) {
  u64 at = thread_in_grid();
  if (at >= count) return;
  bool wins = load_relaxed(election.cell_of(cells, map, keys, at)) == election.claim_of(at);
  u64 value = word_at(values, map.run.value_bytes, at);
  bool is_new = wins && map.add(key_at(map, keys, at), value, election.last_wins);
  if (added) added[at] = is_new;
}

static __global__ void erase(Map map, const void* keys, u32 count, bool* erased) {
  u64 at = thread_in_grid();
  if (at < count) erased[at] = map.erase(key_at(map, keys, at));
}

static __global__ void find(Map map, const void* keys, u32 count, void* values, bool* found) {
  u64 at = thread_in_grid(), value = 0;
  if (at >= count) return;
  if (!values) map.run.value_bytes = 0;
  found[at] = map.find(key_at(map, keys, at), value);
  set_word(values, map.run.value_bytes, at, value);
}

static __global__ void lower_bound(Map map, const void* keys, u32 count, void* first_keys,
                                   void* values, bool* found) {
  u64 at = thread_in_grid(), first_key = 0, value = 0;
  if (at >= count) return;
  bool any = false;
  map.for_each_from(key_at(map, keys, at), [&](u64 key, u64 its) {
    first_key = map.run.key_type.decode(key), value = its, any = true;
    return false;
  });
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
