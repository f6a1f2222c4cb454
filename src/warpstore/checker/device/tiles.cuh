// Checks the shared-memory side of a bulk or tensor copy, a whole line at a time where it can.
//
// The invariants and the pairs of fences are those of lines.cuh.
#pragma once

#include "lines.cuh"

namespace ws {
namespace detail {
namespace checking {

// Checks a copy of a whole line against the accesses of the `warps` that wrote, or that read.
__device__ __noinline__ inline void check_summary(Self self, u64 first, Entry access, u32 warps,
                                                  bool writes) {
  bool is_ordered = true;
#pragma unroll 1
  for (; warps; warps &= warps - 1) {
#pragma unroll 1
    for (u32 warp = __ffs(warps) - 1; warp < arena().reader_warps; warp += 32) {
      u32 time = peek(line_at(first).times(writes) + warp);
      Entry latest = at_time(entry_of_warp(thread(self), warp, writes * kWrites), time);
      is_ordered &= !time || (follows_warp(self, latest) &&
                              (!writes || is_warp_fenced(self, latest, kShared)));
    }
  }
#pragma unroll 1
  for (u32 at = 0; at < kLineBytes && !is_ordered; at += 1u << config().granule_shift[kShared]) {
    check_granule(self, first + at, access, kProxied);
  }
}

// Up to 32 neighbouring lines. The loops over them make no calls, so that their accesses overlap.
struct Lines {
  char* first;
  u32 stride, count;

  __device__ __forceinline__ Line* at(u32 index) const {
    char* line = first + min(index, count - 1) * stride;
    __builtin_assume(__isGlobal(line));
    return reinterpret_cast<Line*>(line);
  }

  __device__ __forceinline__ u32 all() const { return ~0u >> 32 - count; }

  // Replaces the write of the lines that have `expected`, and returns a mask of the others.
  __device__ __forceinline__ u32 replace_writes(Entry expected, Entry write) const {
    u32 others = 0;
#pragma unroll 1
    for (u32 batch = 0; batch < count; batch += 16) {
#pragma unroll
      for (u32 index = batch; index < batch + 16; ++index) {
        others |= (atomicCAS(&at(index)->write.entry, expected, write) != expected) << index;
      }
    }
    return others & all();
  }

  // Returns a mask of the lines with any other use than by the `finished` groups of products.
  __device__ __forceinline__ u32 busy(uint4 finished) const {
    u32 found = 0;
    prefetch(&at(0)->use, stride, count);
    prefetch(&at(0)->groups[0], stride, count);
#pragma unroll 1
    for (u32 batch = 0; batch < count; batch += kBatch) {
#pragma unroll
      for (u32 index = batch; index < batch + kBatch; ++index) {
        LineUse use = peek(&at(index)->use);
        uint4 groups = peek(&at(index)->groups[0]);
        found |= (groups.x > finished.x | groups.y > finished.y | groups.z > finished.z |
                  groups.w > finished.w | !!(use.read | use.warps[0] | use.warps[1]))
                 << index;
      }
    }
    return found & all();
  }
};

// Checks a copy to a whole line against the other uses of it, which it then subsumes.
__device__ __noinline__ inline void check_uses(Self self, u64 place, Entry copy) {
  LineUse use = peek(&line_at(place).use);
  if (use.read && !completion_time(self, use.read)) suspect(self, use.read, copy, place);
  check_products(self, place, kLineBytes, copy);
  if (use.warps[0]) check_summary(self, place, copy, use.warps[0], false);
  if (use.warps[1]) check_summary(self, place, copy, use.warps[1], true);
  post(&line_at(place).use, {});
}

// Checks a copy to at most 32 whole lines. Most often one earlier copy wrote them all.
__device__ __noinline__ inline void write_lines(Self self, u64 first, u32 count, Pending copy) {
  Lines lines{reinterpret_cast<char*>(&line_at(first)), arena().line_bytes, count};
  VectorClock clock(self);
  auto finished = [&](u32 warpgroup) {
    return warpgroup < warpgroups() ? clock.token(product_token(owner_of(first), warpgroup) + 1)
                                    : 0;
  };
  uint4 groups{finished(0), finished(1), finished(2), finished(3)};
#pragma unroll 1
  for (u32 left = lines.all(); left;) {
    u32 index = __ffs(left) - 1;
    Pending old = peek(&lines.at(index)->write);
    bool is_ordered = is_over(self, old);
    // Another copy can take a line back, which is then a race that one of the two reports.
    u32 others =
        old.entry == copy.entry ? left & left - 1 : lines.replace_writes(old.entry, copy.entry);
    if (!is_ordered && old.entry != copy.entry)
      suspect(self, old.entry, copy.entry, first + index * kLineBytes);
    left &= others;
  }
#pragma unroll 4
  for (u32 index = 0; index < count; ++index) {
    store_relaxed(reinterpret_cast<u64*>(&lines.at(index)->write.token),
                  u64(copy.value) << 32 | copy.token);
  }
  cluster_fence();
#pragma unroll 1
  for (u32 busy = warpgroups() > 4 ? lines.all() : lines.busy(groups); busy; busy &= busy - 1) {
    check_uses(self, first + (__ffs(busy) - 1) * kLineBytes, copy.entry);
  }
}

// Checks a copy from one whole line.
__device__ __noinline__ inline void read_line(Self self, u64 first, u32 tag) {
  Entry access = thread(self).entry(tag);
  Line& line = line_at(first);
  Entry old = peek(&line.use).read;
  bool is_in_order = !distance(old, access) && queue_of(old) == kBulk && queue_of(tag) == kBulk;
  if ((old && !is_in_order && !completion_time(self, old)) ||
      atomicCAS(&line.use.read, old, access) != old) {
    return check_parts(self, first, kLineBytes, tag, kProxied);
  }
  cluster_fence();
  u32 writers = peek(&line.use).warps[1];
  if (Pending write = peek(&line.write); !is_over(self, write)) {
    suspect(self, write.entry, access, first);
  }
  if (writers) check_summary(self, first, access, writers, true);
}

// Checks one side of a copy by the async proxy. A write is over with the token's phase. Returns
// whether it left entries that need a Group.
__device__ __forceinline__ bool check_tile(Self self, u64 first, u32 bytes, u32 tag, u32 token,
                                           u32 phase) {
  if (!is_shadowed(first, bytes)) return false;
  align_lines(bytes < kLineBytes ? 0 : offset_of(first));
  u64 end = first + bytes, start = first + -in_lines(first) % kLineBytes;
  u32 count = start < end && !(tag & kStrength) ? (end - start) / kLineBytes : 0;
  if (!count) start = end;
#pragma unroll 1
  for (u32 index = 0; index < count; index += tag & kWrites ? 32 : 1) {
    u64 place = start + index * kLineBytes;
    if (tag & kWrites)
      write_lines(self, place, min(count - index, 32u), {thread(self).entry(tag), token, phase});
    if (!(tag & kWrites)) read_line(self, place, tag);
  }
  u64 rest = start + count * kLineBytes;
  // Reductions do not conflict with each other, so they go to the cells.
  if (tag & kStrength) token = 0;
  if (first < start) check_parts(self, first, start - first, tag, kProxied, token, phase);
  if (rest < end) check_parts(self, rest, end - rest, tag, kProxied, token, phase);
  return !token;
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
