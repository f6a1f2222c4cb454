// Reading rows for Store.get: with one kernel, or with find_slots, the cache's gather and verify.
//
// A row that fails its checksum is replaced by zeros, and counts as not found.
#include <warpstore/store.cuh>

using namespace ws::detail;

// In host memory, for a caller that waits. The layout is shared with status.py.
struct Status {
  u64 has_negative_key;
  u64 damage;  // of some damaged row: its slot in the high half, and one more than its position
};

// Integer keys of any width. `key_type` is twice their size in bytes, plus one if they are signed.
struct Keys {
  const void* data;
  u32 key_type;

  __device__ u64 operator[](u64 at) const {
    u32 bytes = key_type / 2, spare = 64 - 8 * bytes;
    u64 bits = bytes == 1   ? static_cast<const u8*>(data)[at]
               : bytes == 2 ? static_cast<const u16*>(data)[at]
                            : word_at(data, bytes, at);
    return key_type % 2 ? static_cast<long long>(bits << spare) >> spare : bits;
  }

  __device__ bool is_negative(u64 key) const { return key_type % 2 && key >> 63; }
};

__device__ void note_damage(Status* status, u32 slot, u64 at) {
  release_to_host(&status->damage, u64(slot) << 32 | at + 1);
}

// A ws::Store of any type, which is only read.
struct AnyStore {
  static constexpr int __ws_shape = 5;
  using __ws_element = const void;
  Table table;
};

// Each of a warp's first `keys_per_warp` lanes has a key, and the whole warp copies their rows.
// With no `status`, errors go to the store's record.
static __global__ void get(AnyStore store, const void* key_data, u32 key_type, u32 count,
                           u32 keys_per_warp, void* rows, bool* found, Status* status) {
  const Table& table = store.table;
  const Keys keys{key_data, key_type};
  const LaneGroup warp{kWholeWarp};
  u64 at = thread_in_grid() / 32 * keys_per_warp + lane_id();
  bool has_key = lane_id() < keys_per_warp && at < count;
  u64 key = has_key ? keys[at] : 0;
  bool is_negative = keys.is_negative(key);
  RowPlace place{};
  bool is_found = has_key && !is_negative && table.find(key, place);

  char* row = static_cast<char*>(rows) + at * table.row_bytes;
  char* target = row;
  u64 offset = place.slot * table.row_bytes;
  for (u32 left = is_found ? table.row_bytes : 0; warp.any(left);) {
    const Pages& pages = table.rows;
    u32 skip = pages.within_page(offset), part = min(left, pages.page_bytes() - skip);
    visit_pages(pages, warp, left, offset >> pages.page_shift, false, [&](bool served, u32 slot) {
      for (u32 lanes = warp.those(served).mask; lanes; lanes &= lanes - 1) {
        u32 lane = __ffs(lanes) - 1;
        copy_part<false>(pages, warp, warp.from(lane, slot), warp.from(lane, skip),
                         reinterpret_cast<char*>(warp.from(lane, u64(target))),
                         warp.from(lane, part));
      }
    });
    offset += part, target += part, left -= part;
  }

  bool is_damaged = is_found && Checksum(table.checksum).of(key, row, table.row_bytes) != place.sum;
  if (has_key) found[at] = is_found && !is_damaged;
  if (status) {
    if (is_negative) release_to_host(&status->has_negative_key, 1ull);
    if (is_damaged) note_damage(status, place.slot, at);
  } else if (is_negative || is_damaged) {
    Faults(table.faults)
        .report(is_damaged ? Cause::kRowDamaged : Cause::kOutOfRange, key, place.slot);
  }
  warp.sync();
  for (u32 lanes = warp.those(has_key && (!is_found || is_damaged)).mask; lanes;
       lanes &= lanes - 1) {
    char* zeros = reinterpret_cast<char*>(warp.from(__ffs(lanes) - 1, u64(row)));
    copy_bytes(warp, zeros, nullptr, table.row_bytes);
  }
}

// Each key's slot and checksum, from the index, unless an open batch has a `newer` place for it.
static __global__ void find_slots(Map index, const void* key_data, u32 key_type, u32 count,
                                  const u64* newer, const bool* is_newer, u32* slots, u32* sums,
                                  Status* status) {
  const Keys keys{key_data, key_type};
  u64 at = thread_in_grid(), word = kNowhere;
  if (at >= count) return;
  if (u64 key = keys[at]; keys.is_negative(key)) {
    release_to_host(&status->has_negative_key, 1ull);
  } else if (newer && is_newer[at]) {
    word = newer[at];
  } else if (!as_index(index).find(key, word)) {
    word = kNowhere;
  }
  RowPlace place = RowPlace::of(word);
  slots[at] = place.slot, sums[at] = place.sum;
}

static __global__ void verify(const void* key_data, u32 key_type, u32 count, const u32* slots,
                              const u32* sums, const u32* table, void* rows, u32 row_bytes,
                              bool* found, Status* status) {
  const Keys keys{key_data, key_type};
  u64 at = thread_in_grid();
  if (at >= count) return;
  char* row = static_cast<char*>(rows) + at * row_bytes;
  bool is_found = slots[at] != kNowhere;
  bool is_damaged = is_found && Checksum{table}.of(keys[at], row, row_bytes) != sums[at];
  found[at] = is_found && !is_damaged;
  if (!is_damaged) return;
  note_damage(status, slots[at], at);
  copy_bytes(LaneGroup::alone(), row, nullptr, row_bytes);
}
