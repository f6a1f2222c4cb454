// Drops one array's pages from the cache. No other kernel may be using the cache.
#include <warpstore.cuh>

using namespace ws::detail;

extern "C" __global__ void forget(u64 slots_address, u32 slot_count, u64 counters_address) {
  u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= slot_count) return;
  Slot& slot = reinterpret_cast<Slot*>(slots_address)[index];
  if (reinterpret_cast<u64>(slot.counters) == counters_address) slot.drop_page();
}
