// Kernels that write. `play` makes whatever calls a script names, since each kernel takes seconds
// to compile. tests/scripts.py shares its numbers and layouts.
#include <warpstore.cuh>

using u64 = unsigned long long;

enum Call {
  kNothing,
  kLoad,
  kStore,
  kAdd,
  kMin,
  kMax,
  kExchange,
  kReplace,
  kRead,
  kWrite,
  kFlush,
  kPrefetch,
  kBarrier,
};
enum Way { kArray, kCursor, kPin, kTlb };

struct Step {
  unsigned call, way, index;
  unsigned value;  // or a count of elements
  unsigned other;  // the value expected, or where in `memory` a copy's other end is
  unsigned mask;
};

template <class Access>
__device__ unsigned use(const Access& access, u64 index, const Step& step) {
  switch (step.call) {
    case kLoad:
      return access[index];
    case kStore:
      access.store(index, step.value);
      return 0;
    case kAdd:
      return access.atomic_add(index, step.value);
    case kMin:
      return access.atomic_min(index, step.value);
    case kMax:
      return access.atomic_max(index, step.value);
    case kExchange:
      return access.atomic_exchange(index, step.value);
    default:
      return access.atomic_cas(index, step.other, step.value);
  }
}

// The script and `out` have a row for each step, and a column for each thread.
extern "C" __global__ void play(ws::Array<unsigned> y, const void* script, u64 cells,
                                unsigned* memory, unsigned* out) {
  __shared__ ws::Tlb<unsigned, 2> tlb;  // so small that pages collide
  tlb.attach(y);
  auto cursor = y.cursor();
  for (u64 at = blockIdx.x * blockDim.x + threadIdx.x; at < cells; at += gridDim.x * blockDim.x) {
    Step step = static_cast<const Step*>(script)[at];
    if (step.call == kNothing) continue;
    if (step.call == kRead) {
      y.read(step.index, step.value, memory + step.other, step.mask);
    } else if (step.call == kWrite) {
      y.write(step.index, step.value, memory + step.other, step.mask);
    } else if (step.call == kFlush) {
      y.flush(step.index, step.value);
    } else if (step.call == kPrefetch) {
      y.prefetch(step.index);
    } else if (step.call == kBarrier) {
      __syncthreads();
    } else if (step.way == kArray) {
      out[at] = use(y, step.index, step);
    } else if (step.way == kCursor) {
      out[at] = use(cursor, step.index, step);
    } else if (step.way == kTlb) {
      out[at] = use(tlb, step.index, step);
    } else {
      auto page = y.pin(step.index);
      out[at] = use(page, step.index - page.first(), step);
      if (step.mask) {
        y.flush(step.index, 1);
        page.store(step.index - page.first(), step.other);
      }
    }
  }
}

#ifdef TYPED
#include <cuda_bf16.h>
#include <cuda_fp16.h>

struct Triple {
  unsigned a, b, c;
};

// Thread t writes element t of those that are stored, and updates element t % size() of the rest.
extern "C" __global__ void typed(ws::Array<bool> flags, ws::Array<double2> pairs,
                                 ws::Array<Triple> triples, ws::Array<unsigned char> bytes,
                                 ws::Array<__half> halves, ws::Array<__nv_bfloat16> brains,
                                 ws::Array<float> lowest, ws::Array<long long> highest) {
  unsigned t = blockIdx.x * blockDim.x + threadIdx.x;
  flags.store(t, t % 3 == 0);
  pairs.store(t, {double(t), -1.0});
  triples.store(t, {t, t + 1, t + 2});
  bytes.atomic_add(t % bytes.size(), 200);
  halves.atomic_add(t % halves.size(), __half(0.5f));
  brains.atomic_add(t % brains.size(), __nv_bfloat16(-2.0f));
  lowest.atomic_min(t % lowest.size(), 100.0f - t);
  highest.atomic_max(t % highest.size(), (t - 100ll) * (1ll << 32));
}
#endif
