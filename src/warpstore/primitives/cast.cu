// Checking a batch that is on the device already.
#include <warpstore/lanes.cuh>
#include <warpstore/skiplist/keys.cuh>

using namespace ws::detail;

// Floats are only checked for NaN. There is no target if the bits stay as they are.
static __global__ void fit(const void* source, KeyType type, u64 count, long long least,
                           u64 greatest, void* target, u32 target_bytes, u32* refused) {
  u64 at = thread_in_grid();
  if (at >= count) return;
  u64 bits = type.bytes == 1   ? static_cast<const u8*>(source)[at]
             : type.bytes == 2 ? static_cast<const u16*>(source)[at]
                               : word_at(source, type.bytes, at);
  bool negative = type.kind == KeyKind::kSigned && bits >= type.sign();
  if (negative) bits |= ~type.all_ones();
  bool fits = negative ? static_cast<long long>(bits) >= least : bits <= greatest;
  if (type.kind == KeyKind::kFloat ? type.is_nan(bits) : !fits) store_relaxed(refused, 1);
  if (!target) return;
  if (target_bytes == 1) static_cast<u8*>(target)[at] = bits;
  set_word(target, target_bytes, at, bits);
}
