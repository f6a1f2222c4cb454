// Each thread makes the calls of its row of a script, and writes what came of them beside
// them.
#include <warpstore.cuh>

using namespace ws::detail;

enum Call : u32 { kNothing, kInsert, kAssign, kErase, kFind, kContains, kLowerBound };

struct Step {
  Call call;
  u32 ok;
  u64 key, value;
  u32 start, end;
};

template <class Key, class Value>
__device__ bool make(ws::SkipList<Key, Value> index, Call call, Key& key, u64& word) {
  Value value = from_word<Value>(word);
  bool ok = true;
  if (call == kInsert) ok = index.insert(key, value);
  if (call == kAssign) index.assign(key, value);
  if (call == kFind) ok = index.find(key, value);
  if (call == kLowerBound) ok = index.lower_bound(key, key, value);
  word = to_word(value);
  return ok;
}

template <class Key>
__device__ bool make(ws::SkipList<Key> index, Call call, Key& key, u64&) {
  if (call == kInsert || call == kAssign) return index.insert(key) || call == kAssign;
  return call == kLowerBound ? index.lower_bound(key, key) : index.contains(key);
}

template <class Key, class Value>
__device__ void play_row(ws::SkipList<Key, Value> index, Step* row, u32 length, u32* clock) {
  for (Step* step = row; step < row + length; ++step) {
    if (step->call == kNothing) continue;
    Key key = from_word<Key>(step->key);
    if (clock) step->start = atomicAdd(clock, 1);
    if (step->call == kErase)
      step->ok = index.erase(key);
    else if (step->call == kContains)
      step->ok = index.contains(key);
    else
      step->ok = make(index, step->call, key, step->value);
    if (clock) __threadfence(), step->end = atomicAdd(clock, 1);
    step->key = to_word(key);
  }
}

template <class Key, class Value>
__global__ void play(ws::SkipList<Key, Value> index, Step* script, u32 rows, u32 length,
                     u32* clock) {
  if (thread_in_grid() < rows) play_row(index, script + thread_in_grid() * length, length, clock);
}
