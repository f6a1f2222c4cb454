// Kernels as a user would write them. Each thread handles one element.
#include <warpstore.cuh>

using Word = unsigned long long;

constexpr int kStoreRowWords = 16;  // as in stores.py

__device__ int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void pick(int count, ws::Array<const unsigned> x, const long long* at, unsigned* out) {
  if (int i = thread_index(); i < count) out[i] = x[at[i]];
}

__global__ void add_one(int count, ws::Array<unsigned> y, const long long* at) {
  if (int i = thread_index(); i < count) y.atomic_add(at[i], 1);
}

__global__ void append(int count, ws::Log log, const unsigned* words, bool commits, bool* done) {
  if (int i = thread_index(); i < count)
    done[i] = log.append(words[i]) && (!commits || log.commit());
}

// Erases the keys that are there, and inserts the others with their complements.
__global__ void toggle(int count, ws::SkipList<Word, Word> index, const Word* keys, bool* added) {
  if (int i = thread_index(); i < count)
    added[i] = !index.erase(keys[i]) && index.insert(keys[i], ~keys[i]);
}

__global__ void triple(int count, ws::Store<unsigned> store, const Word* keys, bool* done) {
  unsigned row[kStoreRowWords];
  int i = thread_index();
  if (i >= count || !store.get(keys[i], row)) return;
  for (unsigned& word : row) word *= 3;
  done[i] = store.put(keys[i], row);
}

// Only checks launch this one.
__global__ void checked_pick(int count, ws::Array<const unsigned> x, const long long* at,
                             unsigned* out) {
  if (int i = thread_index(); i < count) out[i] = x[at[i]];
}
