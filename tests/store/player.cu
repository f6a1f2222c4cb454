// Each thread makes its own line of calls, on a store of any type.
#include <warpstore.cuh>

struct Byte {
  char bits;
};

extern "C" __global__ void play(ws::Store<Byte> store, const unsigned char* calls,
                                const unsigned long long* keys, unsigned threads, unsigned steps,
                                Byte* rows, unsigned long long row_bytes, bool* results) {
  unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  for (unsigned at = thread * steps; thread < threads && at < (thread + 1) * steps; ++at) {
    Byte* row = rows + at * row_bytes;
    results[at] = calls[at] == 0   ? store.get(keys[at], row)
                  : calls[at] == 1 ? store.put(keys[at], row)
                                   : store.erase(keys[at]);
  }
}
