// Swizzled tiles of fp16 in shared memory, and the instructions that copy and multiply them.
#pragma once

struct Half {
  unsigned short bits;
};

using Fragment = unsigned[4];  // a lane's part of 16 x 16 halves

constexpr int kChunk = 8;  // the halves in 16 bytes

__device__ inline int lane() { return threadIdx.x % 32; }

__device__ inline unsigned shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

__device__ inline unsigned pack(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Returns the row and the column of the product's tile number `index`. Tiles that run together
// form a compact patch, so that their inputs stay in L2.
__device__ inline int2 place_tile(int index, int rows, int columns) {
  int height = min(rows, 16), band = index / (height * columns), rest = index % (height * columns);
  return {band * height + rest % height, rest / height};
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Adds a 16 x 16 product to two accumulators of 16 x 8.
__device__ inline void multiply(float (*sums)[4], const Fragment& a, const Fragment& b) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * i]), "r"(b[2 * i + 1]));
  }
}

// Eight consecutive rows of a chunk are in different banks. With 64 columns, this is the layout of
// a tensor map with the 128-byte swizzle.
template <int kRows, int kColumns>
struct Tile {
  static constexpr int kChunks = kColumns / kChunk;

  uint4 chunks[kRows * kChunks];

  // Returns a lane's chunk, `below` rows and `right` chunks from a corner that the warp shares.
  // Keeping the two apart turns most of an address into an immediate. `row` is a multiple of 8,
  // and `column` is a multiple of a power of two that is above `right` chunks.
  __device__ uint4* at(int row, int column, int below, int right) {
    int swizzle = kChunks >= 8 ? below & 7 : below >> 1 & 3, chunk = column / kChunk;
    int own = (below * kChunks + (right ^ swizzle)) ^ (chunk & 7);
    return chunks + own + (row * kChunks + (chunk & ~7));
  }

  // Starts the block's copy of a matrix whose rows are `stride` halves apart.
  template <int kThreads>
  __device__ void fetch(const Half* matrix, int stride) {
    int below = threadIdx.x / kChunks, chunk = threadIdx.x % kChunks;
#pragma unroll
    for (int row = 0; row < kRows; row += kThreads / kChunks) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(
                       shared_address(at(row, 0, below, chunk))),
                   "l"(matrix + (below * stride + chunk * kChunk) + row * stride)
                   : "memory");
    }
  }

  template <int kThreads>
  __device__ void store(Half* matrix, int stride) {
    int below = threadIdx.x / kChunks, chunk = threadIdx.x % kChunks;
#pragma unroll
    for (int row = 0; row < kRows; row += kThreads / kChunks) {
      reinterpret_cast<uint4*>(matrix + (row + below) * stride)[chunk] = *at(row, 0, below, chunk);
    }
  }

  // Loads a left operand, from a tile whose rows run along the sum.
  __device__ void load_a(Fragment& a, int row, int column) {
    load(a, at(row, column, lane() % 16, lane() / 16));
  }

  // Loads a right operand, from a tile whose rows run along the sum.
  __device__ void load_b(Fragment& b, int row, int column) {
    load(b, at(row, column, lane() % 8 + lane() / 16 * 8, lane() / 8 % 2));
  }

  // Loads a right operand, from a tile whose columns run along the sum.
  __device__ void load_b_transposed(Fragment& b, int row, int column) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"(shared_address(at(row, column, lane() % 16, lane() / 16)))
                 : "memory");
  }

  // Writes a warp's accumulators of 16 x 8, side by side.
  template <int kCount>
  __device__ void put(const float (&sums)[kCount][4], int row, int column) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint4* chunk = at(row + 8 * half, column + i * kChunk, lane() / 4, 0);
        reinterpret_cast<unsigned*>(chunk)[lane() % 4] =
            pack(sums[i][2 * half], sums[i][2 * half + 1]);
      }
    }
  }

 private:
  __device__ static void load(Fragment& to, const uint4* from) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(from))
                 : "memory");
  }
};
