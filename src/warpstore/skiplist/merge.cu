// Merges a run with the nodes and a batch. No other kernel has the list meanwhile. The host side
// is merge.py.
#include <warpstore/skiplist/map.cuh>

#include "../primitives/scan.cuh"

// A key's origin is a node's number, or this bit and a position in the batch.
constexpr u32 kFromBatch = 1u << 31;

struct Bounds {  // not encoded
  u64 low, high;
  u32 has_low, has_high;
  u64 most_from_run;
};

// The keys of the nodes and the batch, sorted. Equal ones are in the order in which they came.
struct Incoming {
  const u64* keys;
  const u32* origins;
  const Node* nodes;
  const void* batch_values;
  u32 count;
  u32 replaces;

  // Whether this is the one that counts among its equals: the last to assign, the first to insert.
  __device__ bool wins(u32 at) const {
    if (replaces) return at + 1 == count || keys[at + 1] != keys[at];
    return !at || keys[at - 1] != keys[at];
  }

  __device__ u32 lower_bound(u64 key) const {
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

// Collects the unmarked nodes within the bounds, in no order. found[0] counts them, and found[1]
// and found[2] get the part of the run that is within the bounds.
static __global__ void collect_nodes(NodePool pool, u32 taken, Run run, Bounds bounds, u64* keys,
                                     u32* origins, u64* found) {
  u64 low = bounds.has_low ? run.key_type.encode(bounds.low) : 0;
  u64 high = run.key_type.encode(bounds.high), node = thread_in_grid(), key = 0;
  bool equal, wanted = node != kHead && node <= taken && !(pool.nodes[node].links[0] & kMark);
  __shared__ u64 first_left_out;  // of the run's keys, if there are more than most_from_run
  __shared__ bool ends_early;
  if (!threadIdx.x) {
    u32 first = run.lower_bound(low, equal);
    u32 last = bounds.has_high ? run.lower_bound(max(low, high), equal) : run.count;
    ends_early = last - first > bounds.most_from_run;
    if (ends_early) last = first + bounds.most_from_run, first_left_out = run.key(last);
    if (node == kHead) found[1] = first, found[2] = last;
  }
  __syncthreads();
  if (ends_early) high = first_left_out, bounds.has_high = true;
  if (wanted) key = pool.nodes[node].key;
  wanted &= key >= low && (!bounds.has_high || key < high);
  __shared__ u32 start;
  u32 total, below = block_exclusive_sum(wanted, total);
  if (!threadIdx.x) start = take_tickets(found, total);
  __syncthreads();
  if (wanted) keys[start + below] = key, origins[start + below] = node;
}

static __global__ void collect_batch(const void* batch, u32 count, KeyType type, u32 start,
                                     u64* keys, u32* origins) {
  u64 at = thread_in_grid();
  if (at >= count) return;
  keys[start + at] = type.encode(word_at(batch, type.bytes, at));
  origins[start + at] = kFromBatch | at;
}

// Sets a bit for each winning key that the run lacks. `added` starts as all true, since most keys
// are usually new, and writes to it are scattered.
static __global__ void mark_new(Incoming incoming, Run run, u32* new_keys, bool* added) {
  u64 at = thread_in_grid();
  bool is_new = false;
  if (at < incoming.count) {
    bool equal;
    u32 position = run.lower_bound(incoming.keys[at], equal);
    is_new = incoming.wins(at) && !(equal && !(run.tombstones[position / 32] >> position % 32 & 1));
    if (added && !is_new) added[incoming.origins[at] & ~kFromBatch] = false;
  }
  u32 bits = __ballot_sync(kWholeWarp, is_new);
  if (!lane_id() && at <= incoming.count) new_keys[at / 32] = bits;
}

static __global__ void fill_true(bool* flags, u32 count) {
  if (thread_in_grid() < count) flags[thread_in_grid()] = true;
}

static __global__ void write_run(Incoming incoming, Run run, Ranks new_keys, Ranks tombstones,
                                 Target target) {
  u64 at = tombstones.first + thread_in_grid();
  if (at >= tombstones.last || tombstones.has(at)) return;
  u64 key = run.key(at);
  u32 position =
      at - tombstones.first - tombstones.below(at) + new_keys.below(incoming.lower_bound(key));
  target.put(run, position, key, word_at(run.values, run.value_bytes, at));
}

// Runs after write_run, since an assigned key overwrites the run's entry.
static __global__ void write_incoming(Incoming incoming, Run run, Ranks new_keys, Ranks tombstones,
                                      Target target) {
  u64 at = thread_in_grid();
  if (at >= incoming.count || !(incoming.replaces ? incoming.wins(at) : new_keys.has(at))) return;
  bool equal;
  u64 key = incoming.keys[at], value = 0;
  u32 in_run = run.lower_bound(key, equal), origin = incoming.origins[at];
  if (origin & kFromBatch)
    value = word_at(incoming.batch_values, run.value_bytes, origin & ~kFromBatch);
  else if (run.value_bytes)
    value = incoming.nodes[origin].value;
  target.put(run, in_run - tombstones.first - tombstones.below(in_run) + new_keys.below(at), key,
             value);
}

// A thread for each entry above the keys, and then for each word that may pad the keys.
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
