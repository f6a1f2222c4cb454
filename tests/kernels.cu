// Kernels that the tests of arrays share. Thread t works on indices[t].
#include <warpstore.cuh>

using u64 = unsigned long long;
using Words = ws::Array<const unsigned>;

__device__ u64 thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

struct Triple {
  unsigned a, b, c;
};

template <class T>
__global__ void pick(ws::Array<const T> x, const long long* indices, u64 count, T* out) {
  u64 t = thread_index();
  if (t < count) out[t] = x[indices[t]];
}

// Lanes part ways, use two arrays at one call, and make different numbers of calls.
__global__ void diverge(Words x, Words y, const long long* indices, unsigned* out) {
  u64 t = thread_index();
  unsigned sum = 0;
  for (unsigned k = 0; k < t % 5; ++k) sum += (t % 3 ? x : y)[indices[t] + k];
  out[t] = sum;
}

__global__ void two_cursors(Words x, Words y, const long long* indices, int steps, unsigned* out) {
  u64 t = thread_index();
  auto left = x.cursor(), right = y.cursor();
  unsigned sum = 0;
  for (int k = 0; k < steps; ++k) {
    sum += left[indices[t] + k];
    __syncthreads();
    sum += 3 * right[indices[t] + k];
  }
  out[t] = sum;
}

// Each warp dwells on a page, which the other warps' misses take from under its cursor.
__global__ void dwell(Words x, unsigned page_words, int visits, unsigned* wrong) {
  auto cursor = x.cursor();
  u64 pages = x.size() / page_words, warp = thread_index() / 32;
  for (int visit = 0; visit < visits; ++visit) {
    u64 first = (warp * 37 + visit * (warp + 1)) % pages * page_words;
    for (unsigned k = 0; k < 16; ++k) {
      u64 index = first + (threadIdx.x + k * 33) % page_words;
      if (cursor[index] != index) atomicAdd(wrong, 1);
    }
  }
}

// The lanes of `mask` in each warp read one run, and a lane that did not copy it checks the end.
template <class T>
__global__ void read_runs(ws::Array<const T> x, const long long* starts, u64 length, unsigned mask,
                          T* out, T* last) {
  u64 warp = blockIdx.x * ((blockDim.x + 31) / 32) + threadIdx.x / 32;
  if (!(mask >> threadIdx.x % 32 & 1)) return;
  x.read(starts[warp], length, out + warp * length, mask);
  if (length && threadIdx.x % 32 == __ffs(mask) - 1) last[warp] = out[(warp + 1) * length - 1];
}

__global__ void read_to_shared_and_local(Words x, u64 start, unsigned* out) {
  __shared__ unsigned tile[300];
  unsigned own[5];
  x.read(start, 300, tile);
  x.read(start + 300 + 5 * threadIdx.x, 5, own, 1u << threadIdx.x);
  out[threadIdx.x] = tile[299 - threadIdx.x] + own[4];
}

// Lanes that share a mask but not their arguments, and lanes whose equal targets are local.
__global__ void read_apart(Words x, unsigned* out) {
  unsigned t = threadIdx.x, own[40];
  x.read(t / 3 * 500, 7, out + t / 3 * 7);
  x.read(t % 2 * 1000, 40, own);
  for (unsigned k = 0; k < 40; ++k) out[77 + t] += own[k];
}

// The lanes of one warp are inside different calls at once.
__global__ void every_way(Words x, unsigned* out) {
  u64 t = thread_index();
  const auto cursor = x.cursor();
  unsigned own[2];
  out[t] = cursor[t * 99] + x[t * 50];
  x.read(t * 70, 2, own, 1u << t % 32);
  auto page = x.pin(t * 20);
  out[t] += own[1] + page[t * 20 - page.first()];
}

__global__ void pin_one(Words x, const long long* indices, u64* spans, unsigned* out) {
  u64 t = thread_index();
  auto page = x.pin(indices[t]);
  spans[2 * t] = page.first();
  spans[2 * t + 1] = page.end() - page.begin();
  out[t] = page[indices[t] - page.first()];
}

// Block 0 holds the first page while all read the rest, and then looks at what it holds.
__global__ void pin_while_others_read(Words x, unsigned* held, unsigned* sum) {
  auto churn = [&] {
    unsigned total = 0;
    for (u64 i = thread_index(); i < x.size(); i += gridDim.x * blockDim.x) total += x[i];
    atomicAdd(sum, total);
  };
  if (blockIdx.x) return churn();
  auto page = x.pin(0);
  churn();
  held[threadIdx.x] = page[threadIdx.x];
}

// Each thread holds a page of its own across a barrier.
__global__ void pin_all(Words x, unsigned page_words, unsigned* out) {
  auto page = x.pin(thread_index() * page_words);
  __syncthreads();
  out[thread_index()] = page.size() ? page[0] : 0;
}

__global__ void describe(Words x, int axes, u64* out) {
  out[0] = x.size();
  out[1] = x.ndim();
  for (int axis = 0; axis < axes; ++axis) out[2 + axis] = x.shape(axis);
}

__global__ void past_the_pin(Words x, unsigned* out) {
  auto page = x.pin(0);
  *out = page[page.size()];
}

// Reads until a read fails, which no read of a file without zeros does by itself.
__global__ void read_forever(Words x) {
  for (u64 i = thread_index() * 1024; x[i % x.size()]; i += 1024 * 33) {
  }
}
