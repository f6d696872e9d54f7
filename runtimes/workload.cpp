#include "runtimes/workload.h"

#include <algorithm>

namespace onnx_mem {
namespace {

// A sum of the certain buffers, and one with those of each other use. They are in the order of Use.
using Sums = std::array<Bytes, 4>;

}  // namespace

Schedule::Schedule(Allocations allocations)
    : allocations_(std::move(allocations)),
      events_(events_of(allocations_.blocks)),
      changes_(events_.size()),
      counts_(allocations_.groups.size()) {
  std::ranges::transform(events_, changes_.begin(), [&](Event event) {
    return static_cast<std::uint32_t>((2 * allocations_.blocks[event.buffer].group) + (event.allocates ? 0 : 1));
  });
  for (const Allocations::Block& block : allocations_.blocks) {
    ++counts_[block.group].all;
    counts_[block.group].resident += block.resident ? 1 : 0;
  }
}

bool Schedule::has(Use use) const { return std::ranges::count(allocations_.groups, use, &Allocations::Group::use) > 0; }

Peaks Schedule::peaks(const Sizes& sizes) const {
  Peaks peaks;
  std::vector<Sums> amounts(2 * sizes.size());  // by change
  Bytes room = limits::kTotalBytes;
  for (std::size_t group = 0; group < sizes.size(); ++group) {
    Bytes all = 0;
    // Once this has passed, no sum over the buffers can overflow.
    if (__builtin_mul_overflow(sizes[group], counts_[group].all, &all) || all > room) throw_over_total();
    room -= all;
    const Use use = allocations_.groups[group].use;
    peaks.resident += sizes[group] * counts_[group].resident;
    if (use == Use::Workspace) peaks.largest_workspace = std::max(peaks.largest_workspace, sizes[group]);
    for (std::size_t sum = 0; sum < Sums().size(); ++sum) {
      if (use != Use::Certain && sum != static_cast<std::size_t>(use)) continue;
      amounts[2 * group][sum] = sizes[group];
      amounts[(2 * group) + 1][sum] = -sizes[group];
    }
  }
  Sums now{};
  Sums most{};
  for (const std::uint32_t change : changes_) {
    // Written out, so that all eight stay in registers.
    const Sums& amount = amounts[change];
    now = {now[0] + amount[0], now[1] + amount[1], now[2] + amount[2], now[3] + amount[3]};
    most = {std::max(most[0], now[0]), std::max(most[1], now[1]), std::max(most[2], now[2]), std::max(most[3], now[3])};
  }
  const auto with = [&](Use use) { return peaks.resident + most[static_cast<std::size_t>(use)]; };
  peaks.live = with(Use::Certain);
  peaks.with_possible = with(Use::Possible);
  peaks.with_scratch = with(Use::Scratch);
  peaks.with_workspaces = with(Use::Workspace);
  return peaks;
}

Workload::Workload(std::shared_ptr<const Schedule> shared, Sizes own)
    : schedule(std::move(shared)), sizes(std::move(own)), peaks(schedule->peaks(sizes)) {}

Buffers Workload::buffers(Use use) const {
  Buffers buffers;
  if (use == Use::Certain) buffers.reserve(allocations().blocks.size());
  for (const Allocations::Block& block : allocations().blocks) {
    if (block.use == use)
      buffers.push_back(
          {block.owner, block.begin, block.end, sizes[block.group], block.role, block.resident, block.purpose});
  }
  return buffers;
}

}  // namespace onnx_mem
