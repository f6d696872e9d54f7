// The rules, and every constant but the last, are those of c10/cuda/CUDACachingAllocator.cpp in PyTorch 2.10.
#include <algorithm>
#include <array>
#include <unordered_map>

#include "analyzer/memory/block_pool.h"
#include "runtimes/pytorch/allocator.h"

namespace onnx_mem {
namespace {

constexpr Bytes kAlignment = 512;
constexpr Bytes kLargestSmall = kMiB;
constexpr Bytes kSmallSegment = 2 * kMiB;
constexpr Bytes kLargeSegment = 20 * kMiB;
constexpr Bytes kOwnSegmentFrom = 10 * kMiB;
// Judged: most allocations are statistics and biases, which together are a few segments, and pack without gaps.
constexpr Bytes kLargestTiny = 64 * kKiB;

// An allocation or a free, and the sum of the tiny ones of a fixed size that follow it.
struct Call {
  int group = 0;
  int buffer = 0;
  bool allocates = false;
  int tiny_rise = 0;  // the most that they add at any time. These two count in units of the alignment
  int tiny_change = 0;
};

// What a step asks of the allocator. Blocks of a fixed size up to `LargestSummed` get no call of their own.
template <Bytes LargestSummed>
struct Calls {
  explicit Calls(const Schedule& schedule) {
    const Allocations& all = schedule.allocations();
    const auto add = [&](std::vector<Call>& list, Event event) {
      const int group = all.blocks[event.buffer].group;
      const Bytes size = round_up(all.groups[group].fixed.value_or(LargestSummed + 1), kAlignment);
      if (size > LargestSummed) {
        list.push_back({group, event.buffer, event.allocates});
      } else if (size > 0) {
        // The group after the last has no bytes.
        Call& last = list.empty() ? list.emplace_back(Call{static_cast<int>(all.groups.size())}) : list.back();
        last.tiny_change += static_cast<int>((event.allocates ? size : -size) / kAlignment);
        last.tiny_rise = std::max(last.tiny_rise, last.tiny_change);
      }
    };
    step.reserve(schedule.events().size());
    bool updates = false;
    for (const Event event : schedule.events()) {
      const Allocations::Block& block = all.blocks[event.buffer];
      if (!is_allocated(block.use)) continue;
      updates = updates || (event.allocates ? block.begin >= all.optimizer_step : block.end > all.optimizer_step);
      add(updates ? update : step, event);
    }
    for (int index = 0; index < std::ssize(all.blocks); ++index) {
      if (!all.blocks[index].resident) continue;
      if (all.blocks[index].role != Role::Optimizer) {
        add(weights, {index, true});
      } else if (updates) {
        add(optimizer_state, {index, true});
      }
    }
  }

  std::vector<Call> weights;
  std::vector<Call> step;
  std::vector<Call> optimizer_state;
  std::vector<Call> update;  // the rest of the step, from the optimizer's first call
};

class CachingAllocator {
 public:
  explicit CachingAllocator(Bytes limit) : limit_(limit) {}

  void serve(const Call& call, Bytes size, int& block) {
    if (size <= kLargestTiny) {
      tiny_ += call.allocates ? size : -size;
    } else if (call.allocates) {
      block = place(size);
    } else {
      BlockPool& pool = pools_[size <= kLargestSmall ? 0 : 1];
      in_use_ -= pool.size_of(block);
      pool.give_back(block);
    }
    if (call.allocates || call.tiny_rise > 0) note_peaks(tiny_ + (call.tiny_rise * kAlignment));
    tiny_ += call.tiny_change * kAlignment;
  }

  [[nodiscard]] const Replay& peaks() const { return peaks_; }

 private:
  void note_peaks(Bytes most_tiny) {
    const Bytes tiny_segments = round_up(most_tiny, kSmallSegment);
    peaks_.in_use = std::max(peaks_.in_use, in_use_ + most_tiny);
    peaks_.pinned = std::max(peaks_.pinned, pools_[0].pinned() + pools_[1].pinned() + tiny_segments);
    peaks_.reserved = std::max(peaks_.reserved, pools_[0].reserved() + pools_[1].reserved() + tiny_segments);
  }

  int place(Bytes size) {
    const bool small = size <= kLargestSmall;
    BlockPool& pool = pools_[small ? 0 : 1];
    std::optional<int> block = pool.take_best_fit(size);
    if (!block) {
      const Bytes large = size < kOwnSegmentFrom ? kLargeSegment : round_up(size, kSmallSegment);
      const Bytes segment = small ? kSmallSegment : large;
      if (pools_[0].reserved() + pools_[1].reserved() + tiny_ + segment > limit_) {
        for (BlockPool& each : pools_) each.release_empty_segments();
        peaks_.met_limit = true;
      }
      block = pool.add_segment(segment);
    }
    const int found = block.value_or(0);
    const Bytes taken = small || pool.size_of(found) - size > kLargestSmall ? size : pool.size_of(found);
    pool.trim(found, taken);
    in_use_ += taken;
    return found;
  }

  Bytes tiny_ = 0;
  Bytes limit_;
  std::array<BlockPool, 2> pools_;
  Bytes in_use_ = 0;
  Replay peaks_;
};

// One endless segment for each pool. Memory is needed for the pages that a live block touches.
class ExpandableAllocator {
 public:
  ExpandableAllocator() {
    for (BlockPool& pool : pools_) pool.give_back(pool.add_segment(INT64_MAX / 2));
  }

  void serve(const Call& call, Bytes size, int& block) {
    if (size == 0) return;
    if (call.allocates) {
      block = allocate(size);
    } else {
      free(block, size);
    }
  }

  [[nodiscard]] const Replay& peaks() const { return peaks_; }

 private:
  int allocate(Bytes size) {
    const std::size_t pool = size <= kLargestSmall ? 0 : 1;
    const int block = pools_[pool].take_best_fit(size).value_or(0);
    pools_[pool].trim(block, size);
    count_pages(pool, block, 1);
    in_use_ += size;
    peaks_ = {std::max(peaks_.in_use, in_use_), std::max(peaks_.pinned, mapped_), std::max(peaks_.reserved, mapped_)};
    return block;
  }

  void free(int block, Bytes size) {
    const std::size_t pool = size <= kLargestSmall ? 0 : 1;
    count_pages(pool, block, -1);
    in_use_ -= size;
    pools_[pool].give_back(block);
  }

  // Only a block's first and last page can be shared.
  void count_pages(std::size_t pool, int block, int change) {
    const Bytes page = pool == 0 ? kSmallSegment : kLargeSegment;
    const Bytes first = pools_[pool].address_of(block) / page;
    const Bytes last = (pools_[pool].address_of(block) + pools_[pool].size_of(block) - 1) / page;
    mapped_ += change * page * std::max<Bytes>(last - first - 1, 0);
    for (const Bytes edge : {first, last}) {
      int& users = users_[pool][edge];
      if (users == 0 || users + change == 0) mapped_ += change * page;
      users += change;
    }
  }

  std::array<BlockPool, 2> pools_;
  std::array<std::unordered_map<Bytes, int>, 2> users_;
  Bytes in_use_ = 0;
  Bytes mapped_ = 0;
  Replay peaks_;
};

template <Bytes LargestSummed, typename Allocator>
Replay replay(Allocator allocator, const Workload& workload) {
  const auto& calls = workload.schedule->as<Calls<LargestSummed>>();
  Sizes sizes(workload.sizes.size() + 1);
  std::ranges::transform(workload.sizes, sizes.begin(), [](Bytes bytes) { return round_up(bytes, kAlignment); });
  std::vector<int> blocks(workload.allocations().blocks.size() + 1);
  const std::array lists{&calls.weights, &calls.step, &calls.optimizer_state,
                         &calls.update,  &calls.step, &calls.update};
  for (const auto* list : std::span(lists).first(workload.allocations().is_whole_program ? 4 : lists.size())) {
    for (const Call& call : *list) allocator.serve(call, sizes[call.group], blocks[call.buffer]);
  }
  return allocator.peaks();
}

}  // namespace

Replay replay_pytorch(const Workload& workload, Bytes limit) {
  return replay<kLargestTiny>(CachingAllocator(limit), workload);
}

Replay replay_expandable(const Workload& workload) { return replay<0>(ExpandableAllocator(), workload); }

}  // namespace onnx_mem
