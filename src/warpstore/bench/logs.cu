// Thread t appends the words from t * words_each on, in records of kWords.
#include <warpstore.cuh>

template <int kWords>
struct Record {
  unsigned words[kWords];
};

template <int kWords, bool kCommits>
__global__ void append(ws::Log log, unsigned words_each) {
  unsigned first = (blockIdx.x * blockDim.x + threadIdx.x) * words_each;
  for (unsigned word = first; word < first + words_each; word += kWords) {
    Record<kWords> record;
    for (int k = 0; k < kWords; ++k) record.words[k] = word + k;
    if (!log.append(record)) return;
    if (kCommits) log.commit();
  }
}

// Counts the right words of a thread log. `copy` has room for them all.
extern "C" __global__ void audit(ws::Log log, unsigned words_each, unsigned* copy,
                                 unsigned* right) {
  unsigned first = (blockIdx.x * blockDim.x + threadIdx.x) * words_each, count = 0;
  if (log.size() != 4 * words_each || !log.peek(copy + first, 4 * words_each)) return;
  for (unsigned word = first; word < first + words_each; ++word) count += copy[word] == word;
  atomicAdd(right, count);
}
