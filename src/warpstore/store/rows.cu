// Writing a batch: choosing each key's row, adding rows up, and their entries and places.
#include <warpstore/store.cuh>

#include "../arrays/addends.cuh"

using namespace ws::detail;

// Each key's last row, with a thread for each word.
template <class Word>
__global__ void pack(const void* rows, const u32* lasts, const u32* order, u64 words, u32 row_words,
                     void* packed) {
  u64 at = thread_in_grid();
  if (at >= words) return;
  u64 source = u64(order[lasts[at / row_words]]) * row_words + at % row_words;
  static_cast<Word*>(packed)[at] = static_cast<const Word*>(rows)[source];
}

// In the batch's own order, so that a sum of floats is the same in every run.
template <class Value>
__global__ void add(const void* rows, const u32* lasts, const u32* order, u64 values,
                    u32 row_values, void* sums) {
  u64 at = thread_in_grid(), group = at / row_values;
  if (at >= values) return;
  const Value* column = static_cast<const Value*>(rows) + at % row_values;
  Value sum = static_cast<Value*>(sums)[at];
  u32 last = lasts[group];
#pragma unroll 4
  for (u32 next = group ? lasts[group - 1] + 1 : 0; next <= last; ++next) {
    sum = sum + column[u64(order[next]) * row_values];
  }
  static_cast<Value*>(sums)[at] = sum;
}

__device__ u32 sum_of(const void* keys, const void* rows, u32 row_bytes, const u32* table, u64 at) {
  const char* row = static_cast<const char*>(rows) + at * row_bytes;
  return Checksum{table}.of(static_cast<const u64*>(keys)[at], row, row_bytes);
}

struct Entry {  // as in the file of keys
  u32 key_low, key_high, sum;
};

static __global__ void make_entries(const u64* keys, const void* rows, u32 count, u32 row_bytes,
                                    const u32* table, Entry* entries) {
  u64 at = thread_in_grid();
  if (at >= count) return;
  entries[at] = {u32(keys[at]), u32(keys[at] >> 32), sum_of(keys, rows, row_bytes, table, at)};
}

struct SlotRun {
  u32 first_row, first_slot;
};

static __global__ void make_places(const Entry* entries, u32 count, const SlotRun* runs,
                                   u32 run_count, u64* places) {
  u64 at = thread_in_grid();
  if (at >= count) return;
  u32 run = 0;
  for (u32 step = 1u << 31 - __clz(run_count); step; step /= 2) {
    if (run + step < run_count && runs[run + step].first_row <= at) run += step;
  }
  places[at] =
      RowPlace{u32(runs[run].first_slot + at - runs[run].first_row), entries[at].sum}.word();
}

// The part of a small batch that goes to one run of slots. The layout is shared with rows.py.
struct SmallRun {
  // These three are in host memory.
  char* packed;
  Entry* entries;
  u32* old_slots;
  const u32* crc_table;
  u32 first, count;  // among the batch's distinct keys
  u32 first_slot, row_bytes, word_bytes;
  u32 key_threads;  // which come first in the grid. Each of the others copies a word
};

template <class Word>
__device__ void copy_word(char* target, const char* source) {
  *reinterpret_cast<Word*>(target) = *reinterpret_cast<const Word*>(source);
}

// pack, make_entries, make_places and the lookup of the old slots, all in one. With no `order`, the
// rows are already one to a key. The keys are also copied to `kept_keys`, unless that is null.
static __global__ void encode(Map index, const void* keys, const u32* lasts, const u32* order,
                              const void* rows, u64* kept_keys, u64* places, SmallRun run) {
  u32 thread = thread_in_grid(), byte = (thread - run.key_threads) * run.word_bytes;
  bool has_key = thread < run.key_threads;
  u32 at = has_key ? thread : byte / run.row_bytes;
  if (at >= run.count) return;
  u32 group = run.first + at;
  u64 source = order ? order[lasts[group]] : group;
  const char* row = static_cast<const char*>(rows) + source * run.row_bytes;
  if (has_key) {
    u64 key = static_cast<const u64*>(keys)[group], old;
    if (kept_keys) kept_keys[group] = key;
    u32 sum = Checksum{run.crc_table}.of(key, row, run.row_bytes);
    run.entries[at] = {u32(key), u32(key >> 32), sum};
    run.old_slots[at] = as_index(index).find(key, old) ? RowPlace::of(old).slot : kNowhere;
    places[group] = RowPlace{run.first_slot + at, sum}.word();
  } else if (run.word_bytes == 16) {
    copy_word<u128>(run.packed + byte, row + byte % run.row_bytes);
  } else if (run.word_bytes == 4) {
    copy_word<u32>(run.packed + byte, row + byte % run.row_bytes);
  } else {
    copy_word<u8>(run.packed + byte, row + byte % run.row_bytes);
  }
}

// Gives new places to keys that are all in the index, which takes no node.
static __global__ void replace_places(Map index, const u64* keys, const u64* places, u32 count) {
  u64 at = thread_in_grid();
  if (at < count) as_index(index).add(keys[at], places[at], true);
}
