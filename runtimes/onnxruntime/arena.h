#pragma once

#include <limits>
#include <optional>
#include <span>

#include "analyzer/memory/block_pool.h"
#include "runtimes/workload.h"

namespace onnx_mem::ort {

constexpr Bytes kNoLimit = std::numeric_limits<Bytes>::max();

// ONNX Runtime's BFCArena, which never gives a region back.
class BfcArena {
 public:
  struct Region {
    Bytes address = 0;
    Bytes size = 0;
    Bytes touched = 0;  // from its start

    // A handle of 8 bytes for every 256, which the host holds.
    [[nodiscard]] Bytes table() const { return size / 32; }
  };
  static constexpr int kNothing = -1;  // the block of an empty tensor

  explicit BfcArena(bool grows_exactly = false, Bytes limit = kNoLimit)
      : grows_exactly_(grows_exactly), limit_(limit) {}

  std::optional<int> take(Bytes bytes);  // nothing, where the limit forbids it
  void give_back(int block);
  void set_limit(Bytes limit) { limit_ = limit; }

  [[nodiscard]] const std::vector<Region>& regions() const { return regions_; }
  [[nodiscard]] Bytes reserved() const { return pool_.reserved(); }
  [[nodiscard]] Bytes most_in_use() const { return most_in_use_; }
  // The lowest limit for the same blocks. Under a limit the last region is only as large as there is room for.
  [[nodiscard]] Bytes least_limit() const;

 private:
  std::optional<int> extend(Bytes size);

  bool grows_exactly_;
  Bytes limit_;
  BlockPool pool_;
  std::vector<Region> regions_;
  Bytes next_region_ = kMiB;
  Bytes in_use_ = 0;
  Bytes most_in_use_ = 0;
};

// What one run of a session takes and gives back, in that order.
struct RunCalls {
  struct Call {
    int group = 0;
    int buffer = 0;
    bool allocates = false;
    Purpose purpose = Purpose::Result;
  };

  explicit RunCalls(std::span<const Allocations::Block> blocks);

  std::vector<Call> all;
  std::vector<Call> unplanned;  // those that the memory pattern leaves out
  std::size_t buffer_count;
};

// The size of the one block that holds all but scratch and outputs.
Bytes pattern_bytes(const RunCalls& calls, const Sizes& sizes);

// A session's runs at one size. The first takes each buffer by itself. Later ones ask for the block of the memory
// pattern, if there is one, and do without it if that fails.
class Runs {
 public:
  Runs(const RunCalls& calls, const Sizes& sizes, std::optional<Bytes> pattern)
      : calls_(&calls), sizes_(sizes), pattern_(pattern), blocks_(calls.buffer_count) {}

  // `Allocator` has take(bytes), which may fail, and give_back(block). These are false where a run fails.
  template <typename Allocator>
  bool first(Allocator& allocator, bool keeps_outputs = false) {
    kept_.clear();
    return replay(allocator, calls_->all, keeps_outputs);
  }
  // With `keeps_outputs`, the caller holds one run's outputs until the next has ended.
  template <typename Allocator>
  bool next(Allocator& allocator, bool keeps_outputs = false) {
    const std::optional<int> block = pattern_ ? allocator.take(*pattern_) : std::nullopt;
    const bool ran = replay(allocator, block ? calls_->unplanned : calls_->all, keeps_outputs);
    if (block) allocator.give_back(*block);
    return ran;
  }

 private:
  template <typename Allocator>
  bool replay(Allocator& allocator, const std::vector<RunCalls::Call>& calls, bool keeps_outputs) {
    std::vector<int> kept;
    for (const RunCalls::Call& call : calls) {
      if (call.allocates) {
        const std::optional<int> block = allocator.take(sizes_[call.group]);
        if (!block) return false;
        blocks_[call.buffer] = *block;
      } else if (keeps_outputs && call.purpose == Purpose::Returned) {
        kept.push_back(blocks_[call.buffer]);
      } else {
        allocator.give_back(blocks_[call.buffer]);
      }
    }
    for (const int block : kept_) allocator.give_back(block);
    kept_ = std::move(kept);
    return true;
  }

  const RunCalls* calls_;
  std::span<const Bytes> sizes_;
  std::optional<Bytes> pattern_;
  std::vector<int> blocks_;  // by buffer
  std::vector<int> kept_;
};

}  // namespace onnx_mem::ort
