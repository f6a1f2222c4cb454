// The hooks that an instrumented kernel calls. checker/instrument/ inserts the calls.
#include "products.cuh"
#include "quick.cuh"
#include "signals.cuh"
#include "startup.cuh"
#include "symmetry.cuh"
#include "transfers.cuh"

using namespace ws::detail;
using namespace ws::detail::checking;

#define HOOK extern "C" __device__

static_assert(sizeof(Config) == 336 && sizeof(Block) == 464 && sizeof(ColdState) == 48);
static_assert(sizeof(Element) == 32 && sizeof(Counters) == 32 && sizeof(Line) == 80);
static_assert(sizeof(Mbarrier) == 80 && sizeof(Product) == 32 && sizeof(Visits) == 32);

HOOK Self __ws_self() { return Thread::address_of(thread_in_block()); }

// Initialises the block's and the thread's state, and returns true in the grid's first thread.
// `first` is the lowest address of the kernel's shared variables.
HOOK u32 __ws_begin(Self self, u32 first, u32 is_symmetric) {
  return begin_thread(self, first, is_symmetric);
}

HOOK u32 __ws_quick_skips_shared(Self self) { return block().skips_shared; }

HOOK void __ws_clean_exit(Self self) { count_clean_exit(); }

HOOK void __ws_place_variable(u32 index, u32 address) {
  config().mirror->shared_variables[index] = address;
}

HOOK u32 __ws_dynamic_bytes() { return config().own_dynamic_bytes; }

HOOK void __ws_exit(Self self, u32 tag) { leave_block(self, tag); }

HOOK void __ws_leave_arena(Self self) { leave_arena(self); }

HOOK void __ws_global(Self self, u64 address, u32 bytes, u32 tag) {
  if (bytes) check_places(self, address & kWithinSpace, bytes, tag);
}

HOOK void __ws_shared(Self self, u32 address, u32 bytes, u32 tag) {
  check_places(self, thread(self).shared_place(address), bytes, tag);
}

HOOK void __ws_remote(Self self, u32 address, u32 bytes, u32 tag) {
  check_places(self, remote_place(self, address), bytes, tag);
}

// Checks the rows of a matrix that a warp loads or stores. Each row belongs to one lane.
HOOK void __ws_matrix(Self self, const char* address, u64 stride, u32 rows, u32 bytes, u32 tag) {
#pragma unroll 1
  for (u32 row = lane_id(); row < rows; row += 32)
    check_generic(self, address + row * stride, bytes, tag);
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

#if WS_FEATURES & 32
HOOK void __ws_coarse(Self self, u32 address, u32 tag, u32 records) {
  finish_coarse(self, address, tag, record_coarse(thread(self), address, tag, records));
}

HOOK void __ws_finish_coarse(Self self, u32 address, u32 tag, Entry write) {
  finish_coarse(self, address, tag, write);
}

HOOK void __ws_mark_coarse(Self self, u32 address, u32 bytes, u32 tag) {
  mark_coarse_cells(self, offset_of(address), bytes, tag);
}

HOOK void __ws_quick_find_coarse(Self self) { find_coarse_cells(); }

HOOK void __ws_quick_coarse_times(Self self) { load_coarse_times(self); }
#endif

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

#if WS_FEATURES & 1
HOOK void __ws_begin_copy(Self self) { begin_copy(thread(self).cold(), thread(self).clock()); }

HOOK void __ws_quick_begin_copy(Self self) {
  begin_copy(own_cold_state(self), copy_of_thread().self >> param_config().time_shift);
}

HOOK void __ws_quick_commit(Self self, u32 tag) { commit_quickly(self, tag); }

HOOK void __ws_quick_wait(Self self, u32 unfinished, u32 tag) {
  wait_quickly(self, unfinished, tag);
}

HOOK void __ws_commit(Self self, u32 queue, u32 tag) {
  log_event(self, kGroup, tag, 0, kCommit);
  end_group(self, queue, 0, 0);
}

HOOK void __ws_wait(Self self, u32 queue, u32 unfinished, u32 only_reads, u32 tag) {
  wait_for_groups(self, queue, unfinished, only_reads);
  log_event(self, kGroup, tag, 0, unfinished);
}
#endif

HOOK void __ws_before_barrier(Self self, u32 tag, u32 aligned) {
  arrive_at_barrier(self, tag, aligned);
}

HOOK void __ws_after_barrier(Self self, u32 tag, u32 aligned) { pass_barrier(self, tag, aligned); }

HOOK void __ws_quick_before_barrier(Self self, u32 tag, u32 aligned) {
  Thread me = copy_of_thread();
  if (aligned) barrier_slot_of(me).arrival = me.entry(tag);
  if (!kAsync) return;
  u32 shift = param_config().time_shift;
  atomicMax(&barrier_slot_of(me).clock, u32(me.self >> shift));
  announce_copies(me, me.floor >> shift - 32, own_cold_state(self).oldest_copy);
}

HOOK void __ws_quick_after_barrier(Self self, u32 tag, u32 aligned, u32 thread_shift) {
  if (!pass_quickly(tag, aligned, thread_shift)) pass_barrier(self, tag, aligned);
}

#if WS_FEATURES & 2
// `waiting` is how many threads are known to wait, which may be the whole block, or zero if this
// one only arrives. Returns the phase.
HOOK u32 __ws_before_named(Self self, u32 barrier, u32 expected, u32 waiting, u32 tag) {
  if (waiting <= 1 || waiting < block_threads())
    return arrive_at_named(self, barrier, expected, waiting, tag);
  arrive_at_barrier(self, tag, false);
  return 0;
}

HOOK void __ws_after_named(Self self, u32 barrier, u32 phase, u32 waiting, u32 tag) {
  if (waiting > 1 && waiting >= block_threads()) return pass_barrier(self, tag, false);
  pass_named(self, barrier, phase, tag);
}

HOOK void __ws_initialize_mbarrier(Self self, u32 address, u32 count, u32 tag) {
  initialize_mbarrier(self, address, count, tag);
}

HOOK void __ws_update_mbarrier(Self self, u32 address, u32 arrivals, int bytes, u32 form, u32 tag) {
  update_mbarrier(self, address, arrivals, bytes, form, tag);
}

HOOK void __ws_pass_mbarrier(Self self, u32 address, u32 parity, u32 form, u32 tag) {
  pass_mbarrier(self, address, parity, form, tag);
}

HOOK void __ws_arrive_at_cluster(Self self, u32 form, u32 tag) {
  arrive_at_cluster(self, form, tag);
}

HOOK void __ws_pass_cluster(Self self, u32 tag) { pass_cluster(self, tag); }

HOOK void __ws_proxy_fence(Self self, u32 spaces, u32 tag) {
  log_event(self, kProxyFence, tag, 0, spaces);
  fence_proxy(self, spaces);
}

HOOK void __ws_bulk_copy(Self self, u64 target, u64 source, u32 barrier, u32 blocks, u32 target_tag,
                         u32 source_tag, u32 signal_tag, u32 bytes, u32 is_proxied) {
  Copy copy{target, source, bytes, barrier, blocks, target_tag, source_tag, signal_tag};
  check_copy(self, copy, nullptr, is_proxied);
}

// Of `target` and `source`, the one in global memory is the generic address of the tensor map.
HOOK void __ws_tensor_copy(Self self, u64 target, u64 source, u32 barrier, u32 blocks,
                           u32 target_tag, u32 source_tag, u32 signal_tag, int x0, int x1, int x2,
                           int x3, int x4, u64 offsets) {
  Box box(
      {reinterpret_cast<const u32*>(signal_tag ? source : target), {x0, x1, x2, x3, x4}, offsets});
  Copy copy{target,     source,    box.rows * box.row_bytes, barrier, blocks, target_tag,
            source_tag, signal_tag};
  check_copy(self, copy, &box, true);
}

HOOK void __ws_products(Self self, u64 a0, u64 b0, u32 tag0, u64 a1, u64 b1, u32 tag1, u64 a2,
                        u64 b2, u32 tag2, u64 a3, u64 b3, u32 tag3, u32 a_rows, u32 b_rows,
                        u32 transposed) {
  check_product_run(self, {{{a0, b0}, {a1, b1}, {a2, b2}, {a3, b3}},
                           {tag0, tag1, tag2, tag3},
                           a_rows,
                           b_rows,
                           transposed});
}

HOOK void __ws_commit_products(Self self, u32 tag) {
  Thread& me = thread(self);
  log_event(self, kGroup, tag, 0, kCommit);
  ++counters_of(me.self).groups[0];
  advance(me, me.clock());
}

HOOK void __ws_wait_for_products(Self self, u32 unfinished, u32 tag) {
  wait_for_products(self, unfinished);
  log_event(self, kGroup, tag, 0, unfinished);
}
#endif

// These wrap the real calls. Memory may be reused, so any `free` happens before a later `malloc`.
HOOK void* __ws_malloc(size_t bytes) {
  void* memory = malloc(bytes);
  log_heap_call(__ws_self(), kDepart);
  return memory;
}

HOOK void __ws_free(void* memory) {
  log_heap_call(__ws_self(), kArrive);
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
