// The hooks that an instrumented kernel calls. checker/instrument/ inserts the calls.
#include "copies.cuh"
#include "quick.cuh"
#include "signals.cuh"

using namespace ws::detail;
using namespace ws::detail::checking;

#define HOOK extern "C" __device__

static_assert(sizeof(Config) == 216 && sizeof(Block) == 272 && sizeof(ColdState) == 48);
static_assert(sizeof(Copies) == 1040 && sizeof(Element) == 32);

HOOK Self __ws_self() { return Thread::address_of(thread_in_block()); }

// Initialises the block's and the thread's state, and returns true in the grid's first thread.
// `first` is the lowest address of the kernel's shared variables.
HOOK u32 __ws_begin(Self self, u32 first) {
  Config params = param_config();
  u32 end = shared_address(__ws_shared_memory) + params.own_dynamic_bytes;
  u32 shift = params.granule_shift[kShared], rank = thread_in_block();
  first = min(first, end) >> shift << shift;
  u32 count = min(params.shared_cells, (end - first + (1u << shift) - 1) >> shift);
  // The extras follow the heads, and are loaded in pairs. The host left room for an even count.
  SharedCells cells{((end + 15) & ~15u) + count % 2 * u32(sizeof(Entry)), count, first, end};
#pragma unroll 1
  for (u32 cell = rank; cell < count; cell += block_threads()) {
    (&in_shared<Entry>(cells.heads))[cell] = 0;
  }
  if (rank == 0) {
    block() = {param_config(), 0, false, cells};
    // A block that starts late learns here that the log is already full.
    if (params.tracked_events)
      block().first_flags = log_flags(load_relaxed(&params.header->records));
  }
  __syncthreads();
  u64 number = (u64(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  Entry identity = number << params.block_shift | u64(rank) << params.thread_shift;
  Entry tick = 1ull << params.time_shift;
  set_copy_of_thread(thread(self) = {identity | tick, u32(tick >> 32), block().first_flags});
  uint4* cold = reinterpret_cast<uint4*>(&cold_state_of(rank));
  cold[0] = {};
  if (params.tracked_events) cold[1] = cold[2] = {};
  return !identity;
}

HOOK void __ws_place_variable(u32 index, u32 address) {
  config().mirror->shared_variables[index] = address;
}

HOOK u32 __ws_dynamic_bytes() { return config().own_dynamic_bytes; }

HOOK void __ws_exit(Self self, u32 tag) { leave_block(self, tag); }

HOOK void __ws_global(Self self, u64 address, u32 bytes, u32 tag) {
  if (bytes) check_places(self, address & kWithinSpace, bytes, tag);
}

HOOK void __ws_shared(Self self, u32 address, u32 bytes, u32 tag) {
  check_places(self, thread(self).shared_place(address), bytes, tag);
}

HOOK void __ws_quick_global(Self self, u64 address, u32 bytes, u32 tag, u32 shift, u32 thread_shift,
                            u64 first, u64 length, Entry* heads) {
  if (check_global_quickly({self, tag, thread_shift}, address, shift, {first, length, heads}))
    return;
  __ws_global(self, address, bytes, tag);
}

HOOK void __ws_quick_shared(Self self, u32 address, u32 bytes, u32 tag, u32 shift,
                            u32 thread_shift) {
  if (check_shared_quickly({self, tag, thread_shift}, address, shift)) return;
  __ws_shared(self, address, bytes, tag);
}

HOOK void __ws_quick_warp_read(Self self, u32 address, u32 bytes, u32 tag, u32 shift,
                               u32 thread_shift) {
  if (read_with_warp({self, tag, thread_shift}, address, shift)) return;
  __ws_shared(self, address, bytes, tag);
}

HOOK void __ws_generic(Self self, const void* address, u32 bytes, u32 tag) {
  check_generic(self, address, bytes, tag);
}

HOOK void __ws_array(Self self, u64 identity, u64 offset, u64 bytes, u32 tag) {
  if (!bytes) return;
  if (u64 first = place_array(identity, offset + bytes))
    check_places(self, first + offset, bytes, tag);
}

HOOK void __ws_no_element(Self self) { element_of(self) = {}; }

HOOK void __ws_array_atomic(Self self, u64 identity, u64 offset, u64 bytes, u32 tag) {
  announce_atomic(self, identity, offset, bytes, tag);
}

HOOK void __ws_hold_element(Self self, u64 address) { hold_element(self, address); }

HOOK void __ws_no_copies(Self self, u32 local_address) {
  thread(self).cold().copies = local_address;
  copies_of(self).first = copies_of(self).end = copies_of(self).groups = 0;
}

HOOK void __ws_copy(Self self, u32 address, u32 bytes, u32 tag) {
  start_copy(self, address, bytes, tag);
}

HOOK void __ws_commit_copies(Self self) { ++copies_of(self).groups; }

HOOK void __ws_check_copies(Self self, u32 unfinished) { check_copies(self, unfinished); }

HOOK void __ws_before_barrier(Self self, u32 tag, u32 aligned) {
  arrive_at_barrier(self, tag, aligned);
}

HOOK void __ws_after_barrier(Self self, u32 tag, u32 aligned) { pass_barrier(self, tag, aligned); }

HOOK void __ws_quick_before_barrier(Self self, u32 tag, u32 aligned) {
  Thread me = copy_of_thread();
  if (aligned) barrier_slot_of(me).arrival = me.entry(tag);
}

HOOK void __ws_quick_after_barrier(Self self, u32 tag, u32 aligned, u32 thread_shift) {
  if (!pass_quickly(tag, aligned, thread_shift)) pass_barrier(self, tag, aligned);
}

// `waiting` is how many threads are known to wait, which may be the whole block.
HOOK void __ws_before_named(Self self, u32 barrier, u32 waiting, u32 tag) {
  if (waiting >= block_threads()) return arrive_at_barrier(self, tag, false);
  log_warp_barrier_event(self, kArrive, barrier, tag);
}

HOOK void __ws_after_named(Self self, u32 barrier, u32 waiting, u32 tag) {
  if (waiting >= block_threads()) return pass_barrier(self, tag, false);
  log_warp_barrier_event(self, kDepart, barrier, tag);
}

HOOK void __ws_arrive_named(Self self, u32 barrier, u32 tag) {
  log_barrier_event(self, kArrive, thread(self).shared_place(kFirstBarrier + barrier), tag);
}

// Logs an arrival at an mbarrier, or a completed wait.
HOOK void __ws_mbarrier(Self self, const void* address, u32 departs, u32 tag) {
  log_barrier_event(self, departs ? kDepart : kArrive, place_of(self, address), tag);
}

// These wrap the real calls. Memory may be reused, so any `free` happens before a later `malloc`.
HOOK void* __ws_malloc(size_t bytes) {
  void* memory = malloc(bytes);
  log_barrier_event(__ws_self(), kDepart, 0, 0);
  return memory;
}

HOOK void __ws_free(void* memory) {
  log_barrier_event(__ws_self(), kArrive, 0, 0);
  free(memory);
}

HOOK void __ws_warp(Self self, u32 mask, u32 tag) { sync_warp(self, mask, tag); }

HOOK void __ws_quick_warp(Self self, u32 tag) {
  if (!sync_warp_quickly(self)) sync_warp(self, kWholeWarp, tag);
}

HOOK u32 __ws_quick_is_untracked(Self self) { return copy_of_thread().flags & kUntracked; }

HOOK void __ws_fence(Self self, u32 tag) { log_fence(self, tag); }

HOOK u32 __ws_before_read(Self self, const void* address, u32 bytes, u32 tag, u32 failures) {
  return read_stripe({self, address, bytes, tag}, failures);
}

// This and __ws_after_update return the number of failed attempts, or zero on success.
HOOK u32 __ws_after_read(Self self, const void* address, u32 bytes, u32 tag, u32 stripe,
                         u32 failures) {
  return finish_read({self, address, bytes, tag}, stripe) ? 0 : failures + 1;
}

HOOK Update __ws_before_update(Self self, const void* address, u32 bytes, u32 tag, NoOp rule,
                               u64 operand, u32 failures) {
  return begin_update({self, address, bytes, tag}, rule, operand, failures);
}

HOOK u32 __ws_after_update(Self self, const void* address, u32 bytes, u32 tag, u32 reads,
                           u64 before, u32 stripe, Outcome outcome, u32 failures) {
  finish_update({self, address, bytes, tag}, reads, before, stripe);
  return outcome == kFailed ? failures + 1 : 0;
}

// The compiler requires an entry point.
extern "C" __global__ void hooks() {}
