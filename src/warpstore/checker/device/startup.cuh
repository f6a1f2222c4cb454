// Sets up the state of a block and of its threads, before the kernel's first instruction.
#pragma once

#include "phases.cuh"
#include "quick.cuh"

namespace ws {
namespace detail {
namespace checking {

#define WS_SPECIAL(name)                          \
  [] {                                            \
    u32 value;                                    \
    asm("mov.u32 %0, %%" name ";" : "=r"(value)); \
    return value;                                 \
  }()

// Returns the block's number. A cluster's blocks are numbered together, by their ranks.
__device__ __forceinline__ u64 block_number(const Config& params) {
  if constexpr (kClusters) {
    u64 cluster =
        (u64(WS_SPECIAL("clusterid.z")) * WS_SPECIAL("nclusterid.y") + WS_SPECIAL("clusterid.y")) *
            WS_SPECIAL("nclusterid.x") +
        WS_SPECIAL("clusterid.x");
    return cluster << __popcll(params.block_bits & ~params.cluster_bits) |
           WS_SPECIAL("cluster_ctarank");
  }
  return (u64(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
}

#undef WS_SPECIAL

// Takes the cluster's slot of the arena, and clears what must start as zero. All threads call it.
__device__ __noinline__ inline void enter_arena() {
  Block& own = block();
  bool leads = !thread_in_block();
  if (leads && !own.rank) own.slot = take_slot(arena());
  if constexpr (kClusters) {
    sync_cluster(true);
    if (leads && own.rank) {
      asm volatile(
          "{ .reg .b32 first; mapa.shared::cluster.u32 first, %1, 0;"
          "ld.shared::cluster.u32 %0, [first]; }"
          : "=r"(own.slot)
          : "r"(shared_address(&own.slot))
          : "memory");
      fence();
    }
  }
  if (leads) {
    own.zeroed = arena().zeroed + u64(own.slot) * arena().blocks * arena().zeroed_bytes;
    own.scratch = arena().scratch + u64(own.slot) * arena().blocks * arena().scratch_bytes;
  }
  asm volatile("barrier.sync 0;" ::: "memory");
  if (kCoarseInArena) clear_together(coarse_cells(config()), coarse_quads(config()));
  if (kAsync) {
    clear_together(in_scratch<char>(own.rank, arena().counters_at), 2 * block_threads());
  }
  if (kPhases) {
    if (!own.rank) clear_together(&cluster_header(), 2);
    clear_lines();
    // The vector clocks, the mbarriers, the Visits and the other barriers' joins lie together.
    char* end = reinterpret_cast<char*>(join_of(own.rank, kFirstWarpJoin + arena().warps, 0));
    char* start = in_scratch<char>(own.rank, arena().clocks_at);
    clear_together(start, (end - start) / sizeof(uint4));
  }
  if constexpr (kClusters) sync_cluster(true);
}

// Returns true in the grid's first thread. `first` is the lowest address of the kernel's shared
// variables. It is inlined into the kernel.
__device__ __forceinline__ bool begin_thread(Self self, u32 first, bool is_symmetric) {
  Config params = param_config();
  u32 end = shared_address(__ws_shared_memory) + params.own_dynamic_bytes;
  u32 shift = params.granule_shift[kShared], rank = thread_in_block();
  first = kCellsInArena ? end & -(1u << kBlockPlaceShift) : min(first, end) >> shift << shift;
  u32 count = min(params.shared_cells, (end - first + (1u << shift) - 1) >> shift);
  // The extras follow the heads, and are loaded in pairs. The host left room for an even count.
  SharedCells cells{((end + 15) & ~15u) + count % 2 * u32(sizeof(Entry)), count, first, end};
#pragma unroll 1
  for (u32 cell = rank; !kCellsInArena && cell < count; cell += block_threads()) {
    (&in_shared<Entry>(cells.heads))[cell] = 0;
  }
  if (kCoarseCells && !kCoarseInArena) clear_together(coarse_cells(params), coarse_quads(params));
  Entry identity = block_number(params) << params.block_shift | u64(rank) << params.thread_shift;
  if (rank == 0) {
    block() = {
        param_config(), 0, false, is_symmetric && load_relaxed(&params.header->has_clean_block), 0,
        cells};
    if (kClusters)
      block().rank = (identity & params.block_bits & ~params.cluster_bits) >> params.block_shift;
    if (kHasArena) {
      u32 cluster = (identity & params.cluster_bits) >> params.block_shift;
      block().generation = scramble(scramble(params.nonce) + cluster);
    }
    // A block that starts late learns here that the log is already full.
    if (params.tracked_events)
      block().first_flags = log_flags(load_relaxed(&params.header->records));
  }
  __syncthreads();
  if (kHasArena) {
    enter_arena();
    asm volatile("barrier.sync 0;" ::: "memory");
  }
  Entry tick = 1ull << params.time_shift;
  set_copy_of_thread(thread(self) = {identity | tick, u32(tick >> 32), block().first_flags});
  uint4* cold = reinterpret_cast<uint4*>(&cold_state_of(rank));
  cold[0] = {};
  if (params.tracked_events) cold[1] = cold[2] = {};
  return !identity;
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
