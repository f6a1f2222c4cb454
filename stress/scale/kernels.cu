// Each key is computed from its number, so the host needs no copy of the keys to verify them.
using Word = unsigned long long;

__device__ Word thread_index() { return Word(blockIdx.x) * blockDim.x + threadIdx.x; }

// Each step is a bijection, so the keys are distinct.
__device__ Word key_of(Word number) {
  number *= 0x9E3779B97F4A7C15;
  return (number ^ number >> 29) * 0x9E3779B97F4A7C15;
}

static __global__ void make_keys(Word count, Word first, Word stride, Word total, Word* numbers,
                                 Word* keys) {
  Word at = thread_index();
  if (at >= count) return;
  numbers[at] = (first + at) * stride % total;
  keys[at] = key_of(numbers[at]);
}

static __global__ void count_wrong_pairs(Word count, const Word* numbers, const Word* keys,
                                         bool must_rise, Word* wrong) {
  Word at = thread_index();
  if (at >= count) return;
  bool falls = must_rise && at && keys[at - 1] >= keys[at];
  if (falls || numbers[at] >= count || keys[at] != key_of(numbers[at])) atomicAdd(wrong, 1);
}

// The last thread races with the first.
static __global__ void wrap_around(Word count, unsigned* out) {
  if (Word at = thread_index(); at < count) out[at % (count - 1)] = 1;
}
