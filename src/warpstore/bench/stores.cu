// Rows that follow from their key and their version, with a thread for each word.
#include <warpstore/lanes.cuh>

using namespace ws::detail;

__device__ u32 word_of(const u64* keys, const u32* versions, u32 row_words, u64 at) {
  u64 key = keys[at / row_words];
  return scramble(scramble(scramble(key) + (key >> 32)) + versions[at / row_words] * row_words +
                  at % row_words);
}

static __global__ void fill(const u64* keys, const u32* versions, u32 row_words, u64 words,
                            u32* rows) {
  u64 at = thread_in_grid();
  if (at < words) rows[at] = word_of(keys, versions, row_words, at);
}

static __global__ void count_wrong(const u64* keys, const u32* versions, u32 row_words, u64 words,
                                   const u32* rows, u32* wrong) {
  u64 at = thread_in_grid();
  if (at < words && rows[at] != word_of(keys, versions, row_words, at)) add_relaxed(wrong, 1u);
}
