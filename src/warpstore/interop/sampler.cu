// A keyed permutation of [0, count), any part of which can be computed alone.
//
// A saved loader state is a position in this order, so a change needs a new state version.
using u32 = unsigned;
using u64 = unsigned long long;

constexpr u32 kRounds = 12;
// With halves of fewer than four bits, some orders of a few samples would be far likelier.
constexpr u32 kFewestBits = 8;

// The output of SplitMix64 at `position`.
__device__ u64 splitmix(u64 key, u64 position) {
  u64 z = key + position * 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

// A Feistel network on `bits` bits. It adds, since with XOR every permutation would be even.
__device__ u64 feistel(u64 value, u64 key, u32 bits) {
  u32 low_bits = bits / 2;
  u64 low_mask = (1ull << low_bits) - 1, high_mask = (1ull << (bits - low_bits)) - 1;
  u64 low = value & low_mask, high = value >> low_bits;
#pragma unroll 1
  for (u64 round = 0; round < kRounds; round += 2) {
    high = (high + splitmix(key, round << 32 | low)) & high_mask;
    low = (low + splitmix(key, (round + 1) << 32 | high)) & low_mask;
  }
  return high << low_bits | low;
}

extern "C" __global__ void order(u64* samples, u64 wanted, u64 first, u64 step, u64 count, u64 key,
                                 bool shuffles) {
  u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= wanted) return;
  u64 sample = first + i * step;
  if (shuffles) {
    u32 bits = max(64 - __clzll(count - 1), kFewestBits);
    // Cycle walking: repeating until the value is back in range permutes the range.
    do sample = feistel(sample, key, bits);
    while (sample >= count);
  }
  samples[i] = sample;
}
