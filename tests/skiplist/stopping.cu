// Thread 0 stops before one of its atomic instructions, and only then do the other warps begin.
// The test puts a call of `step` before each such instruction of the list's.
#include "player.cu"

struct Stage {
  u32 stop_at, steps, stopped, others_done, blocked, patience, lock;
};
__device__ volatile Stage* stage;

extern "C" __device__ __noinline__ void step() {
  if (thread_in_grid() || ++stage->steps != stage->stop_at) return;
  stage->stopped = 1;
  for (u32 naps = 0; stage->others_done < gridDim.x * blockDim.x - 32; ++naps) {
    __nanosleep(10000);
    if (naps < stage->patience) continue;
    stage->blocked = 1;
    return;
  }
}

extern "C" __global__ void stopping(ws::SkipList<u64, u64> index, Step* script, u32 length,
                                    u32* clock, Stage* given, u32 locks) {
  u32 thread = thread_in_grid();
  if (thread && thread < 32) return;
  stage = given;
  if (!thread) step();
  while (thread && !stage->stopped) __nanosleep(1000);
  while (locks && atomicExch(&given->lock, 1)) __nanosleep(1000);
  play_row(index, script + thread * length, length, clock);
  if (locks) atomicExch(&given->lock, 0);
  if (thread)
    atomicAdd(&given->others_done, 1);
  else
    stage->stopped = 1;
}
