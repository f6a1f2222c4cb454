// A batch's rows: choosing them, adding them up, and their places.
#include <warpstore/store.cuh>

#include "../arrays/addends.cuh"

constexpr u32 kNowhere = ~0u;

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

// What the index says of each key, unless a batch that is still open has a `newer` place for it.
static __global__ void resolve(const u64* places, bool* found, const u64* newer,
                               const bool* is_newer, u32 count, u32* slots, u32* sums) {
  u64 at = thread_in_grid();
  if (at >= count) return;
  u64 word = newer && is_newer[at] ? newer[at] : found[at] ? places[at] : kNowhere;
  RowPlace place = RowPlace::of(word);
  slots[at] = place.slot, sums[at] = place.sum, found[at] = place.slot != kNowhere;
}

// `damaged` ends up as one more than the position of some row that is.
static __global__ void verify(const void* keys, const void* rows, u32 count, u32 row_bytes,
                              const u32* table, const bool* found, const u32* sums, u32* damaged) {
  u64 at = thread_in_grid();
  if (at >= count || !found[at]) return;
  if (sum_of(keys, rows, row_bytes, table, at) != sums[at]) max_relaxed(damaged, at + 1);
}
