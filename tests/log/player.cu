// Each thread makes the calls of its column of a script. tests/logs.py writes the scripts.
#include <warpstore.cuh>

enum Call { kNothing, kAppend, kPeek, kPop, kDrop, kClear, kSize, kCommit };

struct Step {
  long long call, partition, bytes, place;
};

constexpr long long kOwn = 1ll << 62;

template <int kBytes>
struct Record {
  unsigned char bytes[kBytes];
};

template <int kBytes>
__device__ bool by_value(ws::Log log, long long call, unsigned char* memory) {
  Record<kBytes> record;
  memcpy(&record, memory, kBytes);
  bool done = call == kAppend ? log.append(record)
              : call == kPeek ? log.peek(record)
                              : log.pop(record);
  memcpy(memory, &record, kBytes);
  return done;
}

__device__ long long make(ws::Log log, Step step, unsigned char* memory) {
  if (step.call == kNothing) return 0;
  if (step.call == kDrop) return log.drop(step.bytes);
  if (step.call == kClear) return log.clear();
  if (step.call == kSize) return log.empty() ? 0 : log.size();
  if (step.call == kCommit) return log.commit();
  if (step.bytes == 3) return by_value<3>(log, step.call, memory);
  if (step.bytes == 8) return by_value<8>(log, step.call, memory);
  if (step.call == kAppend) return log.append(memory, step.bytes);
  return step.call == kPeek ? log.peek(memory, step.bytes) : log.pop(memory, step.bytes);
}

// `finished` is in host memory, and counts each thread's calls as they return.
extern "C" __global__ void play(ws::Log log, const Step* script, int steps, unsigned char* memory,
                                long long* results, volatile int* finished) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int size = blockDim.x * blockDim.y * blockDim.z,
      threads = gridDim.x * gridDim.y * gridDim.z * size;
  int thread = block * size + (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  for (int index = 0; index < steps; ++index) {
    Step step = script[index * threads + thread];
    ws::Log chosen = step.partition == kOwn ? log : log.partition(step.partition);
    results[index * threads + thread] = make(chosen, step, memory + step.place);
    finished[thread] = index + 1;
  }
}
