// Kernels on a cache that no other kernel may be using. The first two have a thread for each slot.
#include <warpstore.cuh>

using namespace ws::detail;

// Those of one array, or of every array in its cache.
extern "C" __global__ void write_dirty_pages(View<const void> view, bool of_every_array) {
  const ArrayState& array = *view.pages.state;
  u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  const Slot& slot = view.pages.slots[min(index, array.slot_count - 1)];
  bool wanted = index < array.slot_count && slot.is_dirty();
  // A flush may land a prefetch, and so give the slot to another page. The stamp tells.
  const u32* entry = wanted ? slot.entry() : nullptr;
  bool own = u64(entry - view.pages.table) << view.pages.page_shift < view.pages.bytes &&
             entry >= view.pages.table;
  flush_pages(array, Team{kWholeWarp}, own || of_every_array ? entry : nullptr);
}

// Drops one array's pages, dirty or not.
extern "C" __global__ void forget(u64 slots_address, u32 slot_count, u64 array_address) {
  u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= slot_count) return;
  Slot& slot = reinterpret_cast<Slot*>(slots_address)[index];
  if (reinterpret_cast<u64>(slot.owner) == array_address) slot.drop_page(), slot.state = 0;
}

// Drops clean pages: a block for each pair of a first page and an end.
extern "C" __global__ void forget_ranges(View<const void> view, const u64* ranges) {
  const u64* range = ranges + 2 * blockIdx.x;
  for (u64 page = range[0] + threadIdx.x; page < range[1]; page += blockDim.x) {
    u32 entry = load_relaxed(view.pages.table + page);
    if (entry & kResident) view.pages.slots[entry - kResident].drop_page();
  }
}
