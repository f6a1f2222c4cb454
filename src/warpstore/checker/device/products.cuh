// Checks of the operands of wgmma.
//
// The invariants and the pairs of fences are those of lines.cuh.
#pragma once

#include "lines.cuh"

namespace ws {
namespace detail {
namespace checking {

// The first and the last chunk of a core matrix between them lie in every line that it touches. So
// a thread takes half of one, and answers for the line of that half's outer chunk.
__device__ __forceinline__ u32 outer_chunk(const Product& product, bool is_b, u32 half) {
  return product.chunk(is_b, half / 2 * 8 + half % 2 * 7);
}

// Checks half of a core matrix against the cells, in a line that has had other writes.
__device__ __noinline__ inline void check_chunks(Self self, Product product, bool is_b, u32 half) {
  u32 outer = outer_chunk(product, is_b, half);
  bool is_split = (in_lines(outer_chunk(product, is_b, half ^ 1)) ^ in_lines(outer)) >> kLineShift;
#pragma unroll 1
  for (u32 step = 0; step < 8; ++step) {
    u32 offset = product.chunk(is_b, half / 2 * 8 + step);
    if (is_split ? (in_lines(offset) ^ in_lines(outer)) >> kLineShift : step / 4 != half % 2)
      continue;
#pragma unroll 1
    for (u32 at = 0; at < kChunkBytes; at += 1u << config().granule_shift[kShared]) {
      check_granule(self, thread(self).shared_place(offset + at), product.entry, kProxied);
    }
  }
}

// Checks half of a core matrix, whose line has a copy in flight or has had other writes.
__device__ __noinline__ inline void check_half(Self self, Product product, bool is_b, u32 half) {
  u64 place = thread(self).shared_place(outer_chunk(product, is_b, half));
  if (Pending write = peek(&line_at(place).write); !is_over(self, write)) {
    suspect(self, write.entry, product.entry, place);
  }
  if (peek(&line_at(place).use.warps[1])) check_chunks(self, product, is_b, half);
}

// Consecutive wgmma of one shape. They share a call, since every call spills their accumulators.
struct ProductRun {
  static constexpr u32 kLength = 4;

  u64 descriptors[kLength][2];
  u32 tags[kLength];  // zero past its end
  u32 a_rows, b_rows, transposed;
};

// Checks their reads. The threads of a warpgroup share B, and each warp has its own rows of A.
__device__ __forceinline__ void check_product_run(Self self, const ProductRun& run) {
  const Thread me = load_whole(thread(self));
  Counters& counters = counters_of(me.self);
  u32 rank = Thread::rank_at(self), in_group = rank % 128, per_group = run.b_rows / 2;
  u32 first = counters.products, group = counters.groups[0];
  u32 halves[] = {in_group / 32 * 8 + rank % 32, (in_group * per_group + 127) / 128};
  bool has_half[] = {rank % 32 < run.a_rows / 8, 128 * halves[1] < (in_group + 1) * per_group};
  auto product = [&](u32 index) {
    return Product{me.entry(run.tags[index]),
                   group,
                   u8(run.a_rows / 8),
                   u8(run.b_rows / 8),
                   u8(run.transposed),
                   lap_of(first + index),
                   {run.descriptors[index][0], run.descriptors[index][1]}};
  };
  learn(self, product_token(block().rank, rank / 128), group + 1);
  align_lines(0);
  u32 bias = in_lines(0), end = shadowed_bytes(), stride = arena().line_bytes, count = 0;
  char* start = in_zeroed<char>(block().rank, arena().lines_at);
  auto line = [&](u32 number) { return reinterpret_cast<Line*>(start + number * stride); };
  constexpr u32 kNone = ~0u;
  u32 lines[ProductRun::kLength][2];
  bool is_inside = true;
#pragma unroll
  for (u32 index = 0; index < ProductRun::kLength; ++index) {
    lines[index][0] = lines[index][1] = kNone;
    if (!run.tags[index]) continue;
    if (rank % 32 == 0) *product_at(block().rank, rank / 32, first + index) = product(index);
    ++count;
#pragma unroll
    for (u32 is_b = 0; is_b < 2; ++is_b) {
      u32 offset = outer_chunk(product(index), is_b, halves[is_b]);
      is_inside &= !has_half[is_b] || offset + kChunkBytes <= end;
      if (!has_half[is_b] || offset + kChunkBytes > end) continue;
      u32 number = lines[index][is_b] = offset + bias >> kLineShift;
      if (!index || number != lines[index - 1][is_b]) {
        max_relaxed(&line(number)->groups[0].x + rank / 128, group + 1);
      }
    }
  }
  counters.products = first + count;
  // Lane 0's records must be there before any lane looks.
  __syncwarp();
  cluster_fence();
  u32 busy = 0;  // a bit for each operand
#pragma unroll
  for (u32 index = 0; index < ProductRun::kLength; ++index) {
#pragma unroll
    for (u32 is_b = 0; is_b < 2; ++is_b) {
      u32 number = lines[index][is_b], bit = 1 << 2 * index + is_b;
      if (number == kNone) continue;
      if (index && number == lines[index - 1][is_b]) {
        busy |= busy << 2 & bit;
      } else if (!!peek(&line(number)->use.warps[1]) | !is_over(self, peek(&line(number)->write))) {
        busy |= bit;
      }
    }
  }
  if (!is_inside) note(kSharedOutOfBounds);
#pragma unroll
  for (u32 index = 0; index < ProductRun::kLength; ++index) {
#pragma unroll 1
    for (u32 left = busy >> 2 * index & 3; left; left &= left - 1) {
      check_half(self, product(index), left == 2, left == 2 ? halves[1] : halves[0]);
    }
  }
}

__device__ __forceinline__ void wait_for_products(Self self, u32 unfinished) {
  const Thread& me = thread(self);
  u32 groups = counters_of(me.self).groups[0];
  learn(self, product_token(block().rank, rank_of(me.self) / 128) + 1,
        groups - min(groups, unfinished));
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
