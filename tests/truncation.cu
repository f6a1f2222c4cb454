// Kernels that store an array's last element, which a truncation turns into zero.
#include <warpstore.cuh>

using Words = ws::Array<const unsigned>;

__global__ void log_last(Words x, ws::Log log, bool* done) { *done = log.append(x[x.size() - 1]); }

__global__ void log_word(const unsigned* word, ws::Log log) { (void)log.append(*word); }

// As another library's kernel would, it takes the view's bytes and no lease.
__global__ void read_view(const Words* x, unsigned* word) { *word = (*x)[x->size() - 1]; }

__global__ void copy_word(const unsigned* word, ws::Array<unsigned> y) { y.store(0, *word); }

__global__ void insert_last(Words x, ws::SkipList<long long, long long> list) {
  (void)list.insert(1, x[x.size() - 1]);
}

__global__ void put_last(Words x, ws::Store<unsigned> store) {
  unsigned word = x[x.size() - 1];
  (void)store.put(1, &word);
}

// Cycles through more of the last pages than the cache holds, so that its reads miss.
__global__ void log_pages(Words x, ws::Log log, int reads) {
  for (int read = 0; read < reads; ++read) {
    if (!log.append(x[x.size() - 1 - read % 32 * 1024ull])) return;
  }
}
