// The forward pass of attention in fp16, after FlashAttention-2. Values arrive while the scores are
// computed, and the next keys while the values are used. Sizes divide evenly.

#include "tiles.cuh"

constexpr int kThreads = 128;  // these four are shared with checker_real_workloads.py
constexpr int kQueries = 128;
constexpr int kKeys = 64;
constexpr int kWidth = 128;

constexpr int kBands = kQueries / (kThreads / 32) / 16;  // of 16 queries, in a warp
constexpr float kScale = 1.44269504f / 11.3137085f;      // log2(e) / sqrt(kWidth)

struct Shared {
  Tile<kQueries, kWidth> q;  // and then the output
  Tile<kKeys, kWidth> k, v;
};

__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The online softmax of 16 queries. A lane has a quarter of each of two rows.
struct Band {
  float out[kWidth / 8][4] = {};
  float most[2] = {-1e30f, -1e30f}, total[2] = {};

  // Turns scores into weights, and rescales the sums to the new maximum.
  __device__ void weigh(float (&scores)[kKeys / 8][4]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top = most[row];
#pragma unroll
      for (auto& each : scores) top = fmaxf(top, fmaxf(each[2 * row], each[2 * row + 1]));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      float factor = power_of_two((most[row] - top) * kScale);
      most[row] = top;
      total[row] *= factor;
      scale(row, factor);
#pragma unroll
      for (auto& each : scores) {
#pragma unroll
        for (int i = 2 * row; i < 2 * row + 2; ++i) {
          total[row] += each[i] = power_of_two(fmaf(each[i], kScale, -top * kScale));
        }
      }
    }
  }

  __device__ void normalize() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      total[row] += __shfl_xor_sync(~0u, total[row], 1);
      total[row] += __shfl_xor_sync(~0u, total[row], 2);
      scale(row, __fdividef(1, total[row]));
    }
  }

  __device__ void scale(int row, float factor) {
#pragma unroll
    for (auto& each : out) each[2 * row] *= factor, each[2 * row + 1] *= factor;
  }
};

// Each tensor is heads x length x kWidth. The grid is the tiles of queries by the heads.
__global__ void __launch_bounds__(kThreads, 2)
    attention(const Half* __restrict__ q, const Half* __restrict__ k, const Half* __restrict__ v,
              Half* __restrict__ out, int length) {
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  int head = blockIdx.y * length * kWidth, queries = head + blockIdx.x * kQueries * kWidth;
  auto& own = reinterpret_cast<Tile<kBands * 16, kWidth>*>(&shared.q)[threadIdx.x / 32];
  shared.q.fetch<kThreads>(q + queries, kWidth);
  shared.k.fetch<kThreads>(k + head, kWidth);
  commit_copies();

  Band bands[kBands];
#pragma unroll 1
  for (int first = 0; first < length; first += kKeys) {
    wait_for_copies<0>();
    __syncthreads();
    shared.v.fetch<kThreads>(v + head + first * kWidth, kWidth);
    commit_copies();

    float scores[kBands][kKeys / 8][4] = {};
    Fragment a[kBands], b;
#pragma unroll
    for (int depth = 0; depth < kWidth; depth += 16) {
#pragma unroll
      for (int i = 0; i < kBands; ++i) own.load_a(a[i], 16 * i, depth);
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        shared.k.load_b(b, key, depth);
#pragma unroll
        for (int i = 0; i < kBands; ++i) multiply(scores[i] + key / 8, a[i], b);
      }
    }

    wait_for_copies<0>();
    __syncthreads();
    if (first + kKeys < length) {
      shared.k.fetch<kThreads>(k + head + (first + kKeys) * kWidth, kWidth);
      commit_copies();
    }

#pragma unroll
    for (int i = 0; i < kBands; ++i) bands[i].weigh(scores[i]);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int i = 0; i < kBands; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float* pair = scores[i][key / 8 + j / 2] + j % 2 * 2;
          a[i][j] = pack(pair[0], pair[1]);
        }
      }
#pragma unroll
      for (int column = 0; column < kWidth; column += 16) {
        shared.v.load_b_transposed(b, key, column);
#pragma unroll
        for (int i = 0; i < kBands; ++i) multiply(bands[i].out + column / 8, a[i], b);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kBands; ++i) {
    bands[i].normalize();
    own.put(bands[i].out, 16 * i, 0);
  }
  __syncthreads();
  shared.q.store<kThreads>(out + queries, kWidth);
}
