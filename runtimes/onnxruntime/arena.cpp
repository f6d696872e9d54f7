// The constants and rules are those of bfc_arena.cc and mem_pattern_planner.h.
#include "runtimes/onnxruntime/arena.h"

#include <algorithm>

namespace onnx_mem::ort {
namespace {

constexpr Bytes kHighestAddress = kNoLimit / 2;
constexpr Bytes kAlignment = 256;
constexpr Bytes kPatternAlignment = 64;
constexpr Bytes kMostWasted = 128 * kMiB;
constexpr Bytes kLargestLookAhead = kGiB;

// Places each buffer in the smallest gap that holds it, or else after the last one alive.
class Pattern {
 public:
  Bytes place(Bytes size) {
    Gap* best = nullptr;
    for (Gap& gap : gaps_) {
      if (gap.size >= size && (best == nullptr || gap.size < best->size)) best = &gap;
    }
    const Bytes tail = size_ - end_;
    if (best == nullptr || (tail >= size && tail < best->size)) {
      size_ = std::max(size_, end_ + size);
      return std::exchange(end_, end_ + size);
    }
    const Bytes offset = best->offset;
    *best = {offset + size, best->size - size};
    if (best->size == 0) gaps_.erase(gaps_.begin() + (best - gaps_.data()));
    return offset;
  }

  void free(Bytes offset, Bytes size) {
    auto next = std::ranges::lower_bound(gaps_, offset, {}, &Gap::offset);
    if (next != gaps_.end() && next->offset == offset + size) {
      size += next->size;
      next = gaps_.erase(next);
    }
    if (next != gaps_.begin() && next[-1].offset + next[-1].size == offset) {
      offset = next[-1].offset;
      size += next[-1].size;
      next = gaps_.erase(next - 1);
    }
    if (offset + size == end_) {
      end_ = offset;
    } else {
      gaps_.insert(next, {offset, size});
    }
  }

  [[nodiscard]] Bytes size() const { return size_; }

 private:
  struct Gap {
    Bytes offset;
    Bytes size;
  };
  std::vector<Gap> gaps_;  // by offset
  Bytes end_ = 0;
  Bytes size_ = 0;
};

}  // namespace

std::optional<int> BfcArena::extend(Bytes size) {
  const Bytes room = (limit_ - reserved()) / kAlignment * kAlignment;
  if (size > room) return std::nullopt;
  Bytes region = size;
  if (!grows_exactly_) {
    const bool was_large_enough = size <= next_region_;
    while (next_region_ < size) next_region_ *= 2;
    region = std::min(next_region_, room);
    if (was_large_enough) next_region_ = std::min(2 * next_region_, kLargestLookAhead);
  }
  // The system maps each region below the last, and among equal blocks the lowest is taken.
  regions_.push_back({kHighestAddress - checked_add(reserved(), region), region});
  return pool_.add_segment(region, regions_.back().address);
}

std::optional<int> BfcArena::take(Bytes bytes) {
  if (bytes == 0) return kNothing;
  const Bytes size = round_up(bytes, kAlignment);
  std::optional<int> block = pool_.take_best_fit(size);
  if (!block) block = extend(size);
  if (!block) return std::nullopt;
  const Bytes whole = pool_.size_of(*block);
  if (whole >= 2 * size || whole - size >= kMostWasted) pool_.trim(*block, size);
  in_use_ += pool_.size_of(*block);
  most_in_use_ = std::max(most_in_use_, in_use_);
  const Bytes address = pool_.address_of(*block);
  Region& region = *std::ranges::lower_bound(regions_, address, std::greater(), &Region::address);
  region.touched = std::max(region.touched, address + size - region.address);
  return block;
}

void BfcArena::give_back(int block) {
  if (block == kNothing) return;
  in_use_ -= pool_.size_of(block);
  pool_.give_back(block);
}

Bytes BfcArena::least_limit() const {
  return regions_.empty() ? 0 : reserved() - regions_.back().size + regions_.back().touched;
}

RunCalls::RunCalls(std::span<const Allocations::Block> blocks) : buffer_count(blocks.size()) {
  const std::vector<Event> events = events_of(blocks);
  all.reserve(events.size());
  for (const Event event : events) {
    const Allocations::Block& block = blocks[event.buffer];
    all.push_back({block.group, event.buffer, event.allocates, block.purpose});
    if (block.purpose != Purpose::Result) unplanned.push_back(all.back());
  }
}

Bytes pattern_bytes(const RunCalls& calls, const Sizes& sizes) {
  Pattern pattern;
  std::vector<Bytes> offsets(calls.buffer_count);
  for (const RunCalls::Call& call : calls.all) {
    if (call.purpose != Purpose::Result || sizes[call.group] == 0) continue;
    const Bytes size = round_up(sizes[call.group], kPatternAlignment);
    if (call.allocates) {
      offsets[call.buffer] = pattern.place(size);
    } else {
      pattern.free(offsets[call.buffer], size);
    }
  }
  return pattern.size();
}

}  // namespace onnx_mem::ort
