// Finding the distinct keys of a batch, once they are sorted.
#include "scan.cuh"

static __global__ void number(const void* batch, u32 count, u64* keys, u32* order) {
  u64 at = thread_in_grid();
  if (at < count) keys[at] = static_cast<const u64*>(batch)[at], order[at] = at;
}

// Sets the bit of each key's last position. With `flags`, only if its flag is the `wanted` one.
static __global__ void mark_lasts(const u64* keys, const u32* order, u32 count, const bool* flags,
                                  bool wanted, u32* bits) {
  u64 at = thread_in_grid();
  bool is_last = at < count && (at + 1 == count || keys[at + 1] != keys[at]);
  u32 word = __ballot_sync(kWholeWarp, is_last && (!flags || flags[order[at]] == wanted));
  if (!lane_id() && at <= count) bits[at / 32] = word;
}

static __global__ void collect(Ranks marks, const u64* keys, u64* distinct, u32* lasts) {
  u64 at = thread_in_grid();
  if (at >= marks.last || !marks.has(at)) return;
  u32 rank = marks.below(at);
  distinct[rank] = keys[at], lasts[rank] = at;
}
