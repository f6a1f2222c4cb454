// Kernels as a user would write them, over a skip list.
#include <warpstore.cuh>

using Word = unsigned long long;
using Index = ws::SkipList<Word, Word>;

enum Op : unsigned char { kInsert, kErase, kFind };  // as ws.Op

__device__ Word thread_index() { return Word(blockIdx.x) * blockDim.x + threadIdx.x; }

static __global__ void insert_each(Index index, const Word* keys, Word count, bool* added) {
  Word at = thread_index();
  if (at < count) added[at] = index.insert(keys[at], at);
}

static __global__ void find_each(Index index, const Word* keys, Word count, Word* values) {
  Word at = thread_index(), value = ~0ull;
  if (at < count) values[at] = index.find(keys[at], value) ? value : ~0ull;
}

// A key's value is its complement, and a find that returns another counts as 2.
static __global__ void mix(Index index, const Op* ops, const Word* keys, Word count,
                           unsigned char* results) {
  for (Word at = thread_index(), value; at < count; at += Word(gridDim.x) * blockDim.x) {
    Word key = keys[at];
    if (ops[at] == kInsert)
      results[at] = index.insert(key, ~key);
    else if (ops[at] == kErase)
      results[at] = index.erase(key);
    else
      results[at] = index.find(key, value) ? 1 + (value != ~key) : 0;
  }
}
