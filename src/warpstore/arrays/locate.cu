// Indexing on several axes: a thread computes the offset, in elements, of each contiguous run that
// a key selects. gather.cu and scatter.cu then take those offsets as the indices of rows.
#include "rows.cuh"

// The limits and layouts are shared with locate.py. Loops over these are unrolled, so that the
// parameters are not copied to local memory.
constexpr u32 kMostLoops = 8, kMostArrays = 8;
constexpr u64 kMostAxes = 64;

// An axis of the result. Each step along it moves within the array, and within each index array.
struct Loop {
  u64 length, stride;
  u64 index_strides[kMostArrays];
};

struct IndexArray {
  u64 length, stride;  // of the axis that it indexes
  u32 axis;
  u16 index_bytes, index_is_signed;
};

struct Key {
  u64 runs, base;
  u32 loop_count, reports;
  Loop loops[kMostLoops];  // the innermost first
  IndexArray arrays[kMostArrays];
};

extern "C" __global__ void locate_runs(View<const void> view, u64* offsets, Key key,
                                       const void* first, const void* second, const void* third,
                                       const void* fourth, const void* fifth, const void* sixth,
                                       const void* seventh, const void* eighth) {
  const void* indices[kMostArrays] = {first, second, third, fourth, fifth, sixth, seventh, eighth};
  u64 run = thread_index();
  if (run >= key.runs) return;

  u64 offset = key.base, rest = run, positions[kMostArrays] = {};
#pragma unroll
  for (u32 k = 0; k < kMostLoops; ++k) {
    if (k >= key.loop_count) break;
    u64 outer = rest / key.loops[k].length, coordinate = rest - outer * key.loops[k].length;
    rest = outer;
    offset += coordinate * key.loops[k].stride;
#pragma unroll
    for (u32 n = 0; n < kMostArrays; ++n)
      positions[n] += coordinate * key.loops[k].index_strides[n];
  }

#pragma unroll
  for (u32 n = 0; n < kMostArrays; ++n) {
    if (!indices[n]) break;
    IndexArray array = key.arrays[n];
    Rows axis{0, 1, array.length, 0, 0, array.index_bytes, array.index_is_signed};
    u64 index = axis.index_at(indices[n], positions[n]), coordinate = axis.row_of(index);
    if (coordinate >= array.length) {
      u64 bound = u64(!array.index_is_signed) << 63 | (array.length * kMostAxes + array.axis);
      bool is_first =
          key.reports && view.pages.state->faults.report(Cause::kAxisOutOfRange, index, bound);
      offset = is_first ? kReportedIndex : kBadIndex;
      break;
    }
    offset += coordinate * array.stride;
  }
  offsets[run] = offset;
}
