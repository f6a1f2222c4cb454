// The benchmark's file holds word_at(i) at index i, so every result can be checked in full.
#include <warpstore.cuh>

using u64 = unsigned long long;

constexpr unsigned kPageWords = 1024;

__device__ unsigned word_at(u64 index) { return unsigned(index) * 2654435761u + 1; }

__device__ u64 thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Counts the wrong words, and zeroes them all so that the next run has to write them.
extern "C" __global__ void check_rows(unsigned* out, const long long* rows, u64 words,
                                      unsigned row_words, u64* wrong) {
  u64 at = thread_index();
  if (at >= words) return;
  if (out[at] != word_at(rows[at / row_words] * row_words + at % row_words)) atomicAdd(wrong, 1);
  out[at] = 0;
}

// Writes what check_rows expects.
extern "C" __global__ void fill_rows(unsigned* out, const long long* rows, u64 words,
                                     unsigned row_words) {
  u64 at = thread_index();
  if (at < words) out[at] = word_at(rows[at / row_words] * row_words + at % row_words);
}

// The peer of the cached gather: 512-byte rows from plain memory, four to a warp.
extern "C" __global__ void gather_plain(const uint4* __restrict__ table, const long long* rows,
                                        u64 count, uint4* __restrict__ out) {
  u64 first = thread_index() / 32 * 4;
  unsigned lane = threadIdx.x % 32;
  if (first >= count) return;
  uint4 values[4];
  for (int k = 0; k < 4; ++k) values[k] = table[rows[first + k] * 32 + lane];
  for (int k = 0; k < 4; ++k) out[(first + k) * 32 + lane] = values[k];
}

// Kernels as a user would write them: a warp copies a page, by each of the four ways to read.
enum Method { kIndex, kCursor, kPin, kRead };

template <Method method>
__global__ void copy_pages(ws::Array<const unsigned> x, const long long* pages, u64 count,
                           unsigned* out) {
  u64 warp = thread_index() / 32;
  unsigned lane = threadIdx.x % 32;
  if (warp >= count) return;
  u64 first = pages[warp] * kPageWords;
  out += warp * kPageWords;
  if constexpr (method == kIndex) {
    for (unsigned k = lane; k < kPageWords; k += 32) out[k] = x[first + k];
  } else if constexpr (method == kCursor) {
    auto cursor = x.cursor();
    for (unsigned k = lane; k < kPageWords; k += 32) out[k] = cursor[first + k];
  } else if constexpr (method == kPin) {
    auto page = x.pin(first);
    for (unsigned k = lane; k < page.size(); k += 32) out[k] = page[k];
  } else {
    x.read(first, kPageWords, out);
  }
}

// What the calls on an Array are for plain memory.
__device__ auto cursor_of(ws::Array<const unsigned> x) { return x.cursor(); }
__device__ auto cursor_of(const unsigned* x) { return x; }

__device__ void read(ws::Array<const unsigned> x, u64 first, unsigned count, unsigned* out) {
  x.read(first, count, out);
}
__device__ void read(const unsigned* x, u64 first, unsigned count, unsigned* out) {
  for (unsigned k = threadIdx.x % 32; k < count / 4; k += 32) {
    reinterpret_cast<uint4*>(out)[k] = __ldg(reinterpret_cast<const uint4*>(x + first) + k);
  }
}

// A warp copies a row, from an Array or from plain memory.
template <class Table, Method method>
__global__ void copy_rows(Table x, const long long* rows, u64 count, unsigned width,
                          unsigned* __restrict__ out) {
  u64 warp = thread_index() / 32;
  if (warp >= count) return;
  u64 first = rows[warp] * width;
  out += warp * width;
  if constexpr (method == kIndex) {
    for (unsigned k = threadIdx.x % 32; k < width; k += 32) out[k] = x[first + k];
  } else if constexpr (method == kCursor) {
    auto cursor = cursor_of(x);
    for (unsigned k = threadIdx.x % 32; k < width; k += 32) out[k] = cursor[first + k];
  } else {
    read(x, first, width, out);
  }
}

__device__ void add_from_warp(u64* total, u64 sum) {
  for (unsigned distance = 16; distance; distance /= 2) {
    sum += __shfl_down_sync(0xffffffffu, sum, distance);
  }
  if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}

// Sums as a user would write them. Here each warp takes one long run, with a cursor.
extern "C" __global__ void sum_runs(ws::Array<const unsigned> x, u64* total) {
  u64 run = x.size() / (gridDim.x * blockDim.x / 32), first = thread_index() / 32 * run, sum = 0;
  auto cursor = x.cursor();
  for (u64 i = first + threadIdx.x % 32; i < first + run; i += 32) sum += cursor[i];
  add_from_warp(total, sum);
}

__device__ u64 sum_of(unsigned word) { return word; }
__device__ u64 sum_of(uint4 words) { return u64(words.x) + words.y + words.z + words.w; }

// A grid-stride sum.
template <class Words>
__global__ void sum_strided(ws::Array<const Words> x, u64* total) {
  u64 sum = 0;
  for (u64 i = thread_index(); i < x.size(); i += gridDim.x * blockDim.x) sum += sum_of(x[i]);
  add_from_warp(total, sum);
}
