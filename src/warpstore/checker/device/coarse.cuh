// Coarse cells: a second, compact shadow of shared memory, for the plain accesses of one size that
// make up a kernel's inner loops. It needs no lock, and it fits in shared memory where cells of the
// smallest write do not. Every other access goes to the fine cells, and leaves a mark here.
//
// A read is coarse only if nothing but the block's next barrier can order it before another thread.
// So its time does not matter, and it races with any other thread's write until that barrier.
//
// Invariants
// - `write` is the last coarse write. It subsumes the one before, or their race has been reported.
// - `readers` has the two that are farthest apart among those since one barrier.
// - A mark has the low bits of the floor at a granule's last fine access.
// - An access first records itself, and then looks at the others' records. Shared memory performs
//   volatile and atomic accesses in order, and in the arena a fence does. So of two that run at
//   once, at least one sees the other.
#pragma once

#include "cells.cuh"

namespace ws {
namespace detail {
namespace checking {

// A reader is an entry's site and its thread in the block. Two lie below the floor that they share.
constexpr u32 kReaderBits = 21, kReaderMask = (1u << kReaderBits) - 1;

// Returns the start of the coarse cells: below the threads' state, or else in the arena.
__device__ __forceinline__ char* coarse_cells(const Config& c) {
  return kCoarseInArena ? in_scratch<char>(0, 0)
                        : &in_shared<char>(block_address() - c.coarse_offset);
}

// The cells are three arrays, which keeps their banks apart.
struct CoarseCell {
  char* first;
  u32 count, index;

  __device__ __forceinline__ CoarseCell(const Config& c, u32 address)
      : first(coarse_cells(c)),
        count(c.coarse_cells),
        index(address % (1u << kBlockPlaceShift) >> c.coarse_shift) {}

  __device__ __forceinline__ bool exists() const { return index < count; }
  __device__ __forceinline__ Entry* write() const {
    return reinterpret_cast<Entry*>(first + 8 * index);
  }

  __device__ __forceinline__ u64* readers() const {
    return reinterpret_cast<u64*>(first + 8 * (count + index));
  }

  __device__ __forceinline__ u8* mark() const {
    return reinterpret_cast<u8*>(first + (16 * count + index));
  }
};

template <class Word>
__device__ __forceinline__ Word look_at(const Word* word) {
  if constexpr (kCoarseInArena) return peek(word);
  return load_volatile(word);
}

__device__ __forceinline__ void finish_recording() {
  if (kCoarseInArena) cluster_fence();
}

// A thread's access to a coarse cell. `c` is the kernel's parameter, or the block's copy of it.
struct CoarseAccess {
  Thread me;
  const Config& c;
  u32 tag, thread_shift;

  __device__ __forceinline__ u32 floor() const { return me.floor >> c.time_shift - 32; }

  __device__ __forceinline__ u32 reader() const {
    return (me.entry(tag) & ~c.block_bits) >> kSiteShift & (1u << c.block_shift - kSiteShift) - 1;
  }

  // Returns 0 for the same thread, less than 32 for the same warp, and otherwise more.
  __device__ __forceinline__ u32 apart(u32 reader, u32 other) const {
    return (reader ^ other) >> thread_shift - kSiteShift;
  }

  __device__ __forceinline__ u64 with_reader(u64 readers) const {
    u32 first = u32(readers) & kReaderMask, second = readers >> kReaderBits & kReaderMask;
    u32 own = reader(), distance = apart(first, own), cover = apart(first, second);
    if (readers >> 2 * kReaderBits != floor()) {
      return u64(floor()) << 2 * kReaderBits | u64(own) << kReaderBits | own;
    }
    bool is_farther = distance && (!cover || (cover < 32 && distance >= 32));
    return is_farther ? readers ^ u64(second ^ own) << kReaderBits : readers;
  }

  __device__ __forceinline__ bool follows_readers(u64 readers) const {
    u32 first = u32(readers) & kReaderMask, second = readers >> kReaderBits & kReaderMask;
    return readers >> 2 * kReaderBits != floor() ||
           !(apart(first, reader()) | apart(second, reader()));
  }

  // A false result only means that the slow path must decide.
  __device__ __forceinline__ bool follows_write(Self self, Entry write) const {
    u32 time = write >> c.time_shift;
    if (is_async(write)) return time < min(me.oldest_copy_at_barrier(), floor());
    if (time < floor() || !((write ^ me.self) & c.thread_bits)) return true;
    return !((write ^ me.self) & c.warp_bits) &&
           time < load_volatile(&cold_state_of(Thread::rank_at(self), c.cold_bytes).warp_floor);
  }
};

// Reports the coarse accesses that race with one, given the write that it saw or replaced.
__device__ __noinline__ inline void check_coarse_cell(Self self, u32 address, u32 tag,
                                                      Entry write) {
  const Thread& me = thread(self);
  const Config& c = config();
  CoarseAccess access{me, c, tag, c.thread_shift};
  u64 place = me.shared_place(address);
  if (write && !me.follows(write, distance(write, me.self))) {
    suspect(self, write, me.entry(as_shared(tag)), place);
  }
  u64 readers = look_at(CoarseCell(c, address).readers());
  if (!(tag & kWrites) || readers >> 2 * kReaderBits != access.floor()) return;
#pragma unroll 1
  for (u32 which = 0, last = 0; which < 2; ++which, readers >>= kReaderBits) {
    u32 reader = u32(readers) & kReaderMask;
    Entry read = at_time((me.self & c.block_bits) | u64(reader) << kSiteShift, access.floor());
    if (reader != last && access.apart(reader, access.reader())) {
      report(self, read, me.entry(as_shared(tag)), place);
    }
    last = reader;
  }
}

// Records a coarse access, and returns the write that it saw or replaced. A read that its own
// thread's write is sure to follow needs no record.
__device__ __forceinline__ Entry record_coarse(CoarseAccess access, CoarseCell cell, bool records) {
  if (access.tag & kWrites) {
    Entry old = atomicExch(cell.write(), access.me.entry(access.tag));
    finish_recording();
    return old;
  }
#pragma unroll 1
  for (u64 seen = records ? look_at(cell.readers()) : 0, wanted; records;) {
    if ((wanted = access.with_reader(seen)) == seen) break;
    u64 found = atomicCAS(cell.readers(), seen, wanted);
    if (found == seen) break;
    seen = found;
  }
  if (records) finish_recording();
  return look_at(cell.write());
}

// Returns whether an access is sure to race with none of the coarse ones.
__device__ __forceinline__ bool is_clear(Self self, CoarseAccess access, CoarseCell cell,
                                         Entry write) {
  bool follows_readers = !(access.tag & kWrites) || access.follows_readers(look_at(cell.readers()));
  return access.follows_write(self, write) & follows_readers;
}

// Marks a granule after a fine access has been recorded, and checks that against the coarse ones.
__device__ __forceinline__ bool mark_coarse(Self self, CoarseAccess access, CoarseCell cell) {
  if (u8 mark = access.floor(); look_at(cell.mark()) != mark) store_volatile(cell.mark(), mark);
  finish_recording();
  return is_clear(self, access, cell, look_at(cell.write()));
}

__device__ __noinline__ inline void mark_coarse_cells(Self self, u32 first, u32 bytes, u32 tag) {
  const Config& c = config();
#pragma unroll 1
  for (u32 address = first; address < first + bytes;
       address = (address | (1 << c.coarse_shift) - 1) + 1) {
    CoarseCell cell(c, address);
    if (cell.exists() && !mark_coarse(self, {thread(self), c, tag, c.thread_shift}, cell)) {
      check_coarse_cell(self, address, tag, look_at(cell.write()));
    }
  }
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
