// ws::Log: a stack of bytes for each partition, which survives a crash.
//
// Any subset of a warp may make these calls. In a shared log any calls may run together; in a
// thread log, calls on one partition may not.
//
// While an error is pending, every partition reads as empty and every call that returns a bool for
// success returns false. That is from an error on this log, or one that stops the host thread or
// CUDA graph that launched the kernel, until Python has raised it.
#pragma once

#include "commit.cuh"

namespace ws {

class Log {
  using Size = unsigned long long;

 public:
  // Read by the type check of a launch's arguments.
  static constexpr int __ws_shape = 3;
  using __ws_element = void;

  __device__ Size partitions() const { return all_.count; }

  // Returns a view whose calls use that partition, and not the calling thread's own.
  __device__ Log partition(Size index) const {
    Log other = *this;
    other.chosen_ = index, other.has_chosen_ = true;
    return other;
  }

  // Appends a record. Returns false, and changes nothing, if it does not fit.
  template <class Record>
  [[nodiscard]] __device__ bool append(const Record& record) const {
    return push(sizeof(Record), [&](detail::PartitionData data, Size at) { data.put(at, record); });
  }
  [[nodiscard]] __device__ bool append(const void* source, Size bytes) const {
    return push(bytes,
                [=](detail::PartitionData data, Size at) { data.put(data, at, source, bytes); });
  }

  // These read or remove the last bytes. They return false, and change nothing, if there are fewer.
  template <class Record>
  [[nodiscard]] __device__ bool peek(Record& record) const {
    return take<Take::kPeek>(sizeof(Record),
                             [&](detail::PartitionData data, Size at) { data.get(at, record); });
  }
  [[nodiscard]] __device__ bool peek(void* target, Size bytes) const {
    return take<Take::kPeek>(
        bytes, [=](detail::PartitionData data, Size at) { data.get(data, at, target, bytes); });
  }
  template <class Record>
  [[nodiscard]] __device__ bool pop(Record& record) const {
    return take<Take::kPop>(sizeof(Record),
                            [&](detail::PartitionData data, Size at) { data.get(at, record); });
  }
  [[nodiscard]] __device__ bool pop(void* target, Size bytes) const {
    return take<Take::kPop>(
        bytes, [=](detail::PartitionData data, Size at) { data.get(data, at, target, bytes); });
  }
  [[nodiscard]] __device__ bool drop(Size bytes) const {
    return take<Take::kPop>(bytes, [](detail::PartitionData, Size) {});
  }

  // Empties the partition. Returns false only if an error is pending.
  __device__ bool clear() const {
    return take<Take::kAll>(0, [](detail::PartitionData, Size) {});
  }

  // Waits until the partition is on the disk. Returns false only if an error is pending.
  __device__ bool commit() const {
    Size index;
    return find(index) && !has_failed() && detail::commit_partition(*state_, index);
  }

  __device__ Size size() const {
    Size index;
    if (!find(index) || has_failed()) return 0;
    return all_.are_shared() ? all_.lock(index).read_size() : all_.sizes[index];
  }

  __device__ bool empty() const { return size() == 0; }

 private:
  enum class Take { kPeek, kPop, kAll };

  __device__ bool find(Size& index) const {
    index = has_chosen_ ? chosen_ : detail::thread_in_grid();
    if (index >= all_.count) {
      if (has_chosen_ || !all_.are_shared()) {
        state_->faults.report(detail::Cause::kNoSuchPartition, index);
        return false;
      }
      index %= all_.count;
    }
    return true;
  }

  __device__ bool has_failed() const {
    return faults_.is_set() || (is_captured_ && state_->refuses_replay());
  }

  __device__ bool may_write() const {
    if (read_only_) state_->faults.report(detail::Cause::kReadOnly);
    return !read_only_;
  }

  __device__ bool commit_if_durable(Size index) const {
    return !always_durable_ || detail::commit_partition(*state_, index);
  }

  template <class Write>
  __device__ bool push(Size bytes, Write write) const {
    Size index;
    if (!find(index) || !may_write()) return false;
    detail::PartitionData data = all_.layout[index];
    if (all_.are_shared()) {
      auto fill = [&](Size at) { write(data, at); };
      if (has_failed() || !all_.lock(index).append(bytes, fill)) return false;
    } else {
      Size size = all_.sizes[index];
      if (has_failed() | (bytes > all_.capacity - size)) return false;  // both loads at once
      write(data, size);
      all_.sizes[index] = size + bytes;
    }
    return commit_if_durable(index);
  }

  template <Take kTake, class Read>
  __device__ bool take(Size bytes, Read read) const {
    using namespace detail;
    Size index;
    if (!find(index) || has_failed()) return false;
    if (kTake != Take::kPeek && read_only_) {
      Size held = size(), removed = kTake == Take::kAll ? held : bytes;
      return removed <= held && (removed == 0 || may_write());
    }
    bool shared = all_.are_shared(), enough;
    for (Wait wait;; wait.sleep(backoff_ns(wait.sleeps()))) {
      if (shared && all_.lock(index).read_size() < bytes) return false;
      Size size = shared ? all_.lock(index).try_lock() : all_.sizes[index];
      if (size == PartitionLock::kLocked) continue;
      if ((enough = bytes <= size)) read(all_.layout[index], size - bytes);
      Size left = kTake == Take::kAll ? 0 : kTake == Take::kPop && enough ? size - bytes : size;
      if (left != size) {
        all_.kept[index] = min(all_.kept[index] & ~kShrunk, left) | kShrunk;
        if (!shared) all_.sizes[index] = left;
      }
      if (shared) all_.lock(index).unlock(left);
      break;
    }
    return enough && (kTake == Take::kPeek || commit_if_durable(index));
  }

  const detail::LogState* state_;
  detail::Partitions all_;
  detail::Faults faults_;  // a copy of the state's, with the launch's stop word
  Size chosen_;
  bool has_chosen_;
  bool always_durable_;
  bool read_only_;
  bool is_captured_;  // in a CUDA graph
};

}  // namespace ws
