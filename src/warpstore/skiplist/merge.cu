// Merging a run with the nodes and a batch. No other kernel has the list meanwhile.
#include <warpstore/skiplist/map.cuh>

#include "../primitives/scan.cuh"

// An origin is a node's number, or this and a place in the batch.
constexpr u32 kFromBatch = 1u << 31;

struct Bounds {  // as the user's bits
  u64 low, high;
  u32 has_low, has_high;
  u64 most_settled;
};

// The keys that are not in the run yet. Equal ones stand in the order in which they came.
struct Comers {
  const u64* keys;
  const u32* origins;
  const Node* nodes;
  const void* batch_values;
  u32 count;
  u32 replaces;

  __device__ bool wins(u32 at) const {
    if (replaces) return at + 1 == count || keys[at + 1] != keys[at];
    return !at || keys[at - 1] != keys[at];
  }

  __device__ u32 first_from(u64 key) const {
    u32 first = 0;
    for (u32 left = count; left;) {
      u32 half = left / 2;
      bool above = keys[first + half] < key;
      first += above ? half + 1 : 0;
      left = above ? left - half - 1 : half;
    }
    return first;
  }
};

struct Target {
  void* keys;
  void* values;
  u64 decodes;

  __device__ void put(const Run& run, u32 at, u64 key, u64 value) const {
    set_word(keys, run.key_type.bytes, at, decodes ? run.key_type.decode(key) : key);
    set_word(values, run.value_bytes, at, value);
  }
};

// found[0] counts them. found[1] and found[2] get the part of the run that is within the bounds.
static __global__ void take_nodes(NodePool pool, u32 taken, Run run, Bounds bounds, u64* keys,
                                  u32* origins, u64* found) {
  u64 low = bounds.has_low ? run.key_type.encode(bounds.low) : 0;
  u64 high = run.key_type.encode(bounds.high), node = thread_in_grid(), key = 0;
  bool equal, wanted = node != kHead && node <= taken && !(pool.nodes[node].links[0] & kMark);
  __shared__ u64 first_beyond;  // of the run's keys that are left out for their number
  __shared__ bool ends_early;
  if (!threadIdx.x) {
    u32 first = run.first_from(low, equal);
    u32 last = bounds.has_high ? run.first_from(max(low, high), equal) : run.count;
    ends_early = last - first > bounds.most_settled;
    if (ends_early) last = first + bounds.most_settled, first_beyond = run.key(last);
    if (node == kHead) found[1] = first, found[2] = last;
  }
  __syncthreads();
  if (ends_early) high = first_beyond, bounds.has_high = true;
  if (wanted) key = pool.nodes[node].key;
  wanted &= key >= low && (!bounds.has_high || key < high);
  __shared__ u32 start;
  u32 total, below = block_sum_below(wanted, total);
  if (!threadIdx.x) start = take_tickets(found, total);
  __syncthreads();
  if (wanted) keys[start + below] = key, origins[start + below] = node;
}

static __global__ void take_batch(const void* batch, u32 count, KeyType type, u32 start, u64* keys,
                                  u32* origins) {
  u64 at = thread_in_grid();
  if (at >= count) return;
  keys[start + at] = type.encode(word_at(batch, type.bytes, at));
  origins[start + at] = kFromBatch | at;
}

// `added` starts as all true, since most keys are new as a rule and their places are scattered.
static __global__ void find_fresh(Comers comers, Run run, u32* fresh, bool* added) {
  u64 at = thread_in_grid();
  bool is_fresh = false;
  if (at < comers.count) {
    bool equal;
    u32 place = run.first_from(comers.keys[at], equal);
    is_fresh = comers.wins(at) && !(equal && !(run.tiers[place / 32] >> place % 32 & 1));
    if (added && !is_fresh) added[comers.origins[at] & ~kFromBatch] = false;
  }
  u32 bits = __ballot_sync(kWholeWarp, is_fresh);
  if (!lane_id() && at <= comers.count) fresh[at / 32] = bits;
}

static __global__ void fill_true(bool* flags, u32 count) {
  if (thread_in_grid() < count) flags[thread_in_grid()] = true;
}

static __global__ void place_run(Comers comers, Run run, Ranks fresh, Ranks struck, Target target) {
  u64 at = struck.first + thread_in_grid();
  if (at >= struck.last || struck.has(at)) return;
  u64 key = run.key(at);
  u32 place = at - struck.first - struck.below(at) + fresh.below(comers.first_from(key));
  target.put(run, place, key, word_at(run.values, run.value_bytes, at));
}

// After place_run, since a key that replaces takes the place that the run's has.
static __global__ void place_comers(Comers comers, Run run, Ranks fresh, Ranks struck,
                                    Target target) {
  u64 at = thread_in_grid();
  if (at >= comers.count || !(comers.replaces ? comers.wins(at) : fresh.has(at))) return;
  bool equal;
  u64 key = comers.keys[at], value = 0;
  u32 in_run = run.first_from(key, equal), origin = comers.origins[at];
  if (origin & kFromBatch)
    value = word_at(comers.batch_values, run.value_bytes, origin & ~kFromBatch);
  else if (run.value_bytes)
    value = comers.nodes[origin].value;
  target.put(run, in_run - struck.first - struck.below(in_run) + fresh.below(at), key, value);
}

// A thread for each entry above the keys, and then for each word that may fill up the keys.
static __global__ void build_layers(Run run) {
  u64 word = thread_in_grid(), entry = word, last_under = run.count;
  if (word >= run.first_key) {
    word += run.count;
    if (word >= run.first_key + run.layer_size(0)) return;
  } else {
    u32 above_keys = run.depth;
    while (entry >= run.layer_size(above_keys)) entry -= run.layer_size(above_keys--);
    last_under = ((entry + 1) << run.fanout_bits() * above_keys) - 1;
  }
  u64 key = last_under < run.count ? run.key(last_under) : ~u64(0);
  set_word(run.layers, run.key_type.bytes, word, key);
}
