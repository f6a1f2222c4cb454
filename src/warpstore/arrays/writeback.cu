// Write-back and invalidation. The first three kernels have a thread for each slot. The host has
// waited for the cache's launches, but it cannot keep another thread from replaying a graph.
#include <warpstore.cuh>

using namespace ws::detail;

// Writes back the dirty pages of one array, or of every array in its cache.
extern "C" __global__ void write_dirty_pages(View<const void> view, bool of_every_array) {
  const ArrayState& array = *view.pages.state;
  u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  const Slot& slot = view.pages.slots[min(index, array.slot_count - 1)];
  bool wanted = index < array.slot_count && slot.is_dirty();
  // A flush may complete a prefetch, and so give the slot to another page. The tag says which.
  const u32* entry = wanted ? slot.entry() : nullptr;
  bool own = u64(entry - view.pages.table) << view.pages.page_shift < view.pages.bytes &&
             entry >= view.pages.table;
  flush_pages(array, LaneGroup{kWholeWarp}, own || of_every_array ? entry : nullptr);
}

// Drops one array's pages, dirty or not.
extern "C" __global__ void invalidate(u64 slots_address, u32 slot_count, u64 array_address) {
  constexpr u32 kMostTries = 1 << 20;  // then the references are those of a thread that has exited
  u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= slot_count) return;
  Slot& slot = reinterpret_cast<Slot*>(slots_address)[index];
  const u64* owner = reinterpret_cast<const u64*>(&slot.owner);
  for (u32 tries = 0; load_relaxed(owner) == array_address; ++tries) {
    u32 dirty = load_relaxed(&slot.state) & kDirty;
    if (slot.try_lock(dirty)) {
      if (load_relaxed(owner) != array_address) return slot.unlock();
      slot.drop_page();
      return add_release(&slot.state, -(kLocked | dirty));
    }
    if (tries == kMostTries) return slot.drop_page(), store_release(&slot.state, 0);
    __nanosleep(1000);
  }
}

// Drops one array's pages that are neither dirty nor in use, even while other kernels run.
extern "C" __global__ void drop_clean_pages(u64 slots_address, u32 slot_count, u64 array_address) {
  u64 index = thread_in_grid();
  if (index >= slot_count) return;
  Slot& slot = reinterpret_cast<Slot*>(slots_address)[index];
  if (!slot.try_lock(0)) return;
  if (reinterpret_cast<u64>(slot.owner) == array_address) slot.drop_page();
  slot.unlock();
}

// Drops clean pages that no kernel is using. A block takes each pair of a first page and an end.
extern "C" __global__ void invalidate_ranges(View<const void> view, const u64* ranges) {
  const u64* range = ranges + 2 * blockIdx.x;
  for (u64 page = range[0] + threadIdx.x; page < range[1]; page += blockDim.x) {
    u32 entry = load_relaxed(view.pages.table + page);
    if (entry & kResident) view.pages.slots[entry - kResident].drop_page();
  }
}
