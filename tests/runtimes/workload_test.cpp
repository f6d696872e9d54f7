#include "runtimes/workload.h"

#include <random>

#include "tests/support/support.h"

namespace onnx_mem {
namespace {

// The most bytes at any step, summed block by block.
Bytes summed_peak(const Workload& workload, Use also) {
  Bytes most = 0;
  for (int step = 0; step < 10; ++step) {
    Bytes sum = 0;
    for (const Allocations::Block& block : workload.allocations().blocks) {
      const bool counts = block.use == Use::Certain || block.use == also;
      if (counts && block.begin <= step && step < block.end) sum += workload.sizes[block.group];
    }
    most = std::max(most, sum);
  }
  return most;
}

TEST(WorkloadProperty, HasThePeaksThatSumsOverEachStepHave) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): results must repeat
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int round = 0; round < 200; ++round) {
    Allocations all;
    Sizes sizes;
    for (int group = 0; group < 8; ++group) {
      const auto use = static_cast<Use>(group / 2);
      all.groups.push_back({use});
      sizes.push_back(below(1000));
      for (int count = below(4); count > 0; --count) {
        const bool resident = use == Use::Certain && below(3) == 0;
        const int begin = resident ? 0 : below(10);
        const int end = resident ? 10 : begin + 1 + below(10 - begin);
        all.blocks.push_back({.begin = begin, .end = end, .group = group, .resident = resident, .use = use});
      }
    }
    const Workload workload(std::make_shared<const Schedule>(all), sizes);
    ASSERT_EQ(workload.peaks.live, summed_peak(workload, Use::Certain)) << round;
    ASSERT_EQ(workload.peaks.with_possible, summed_peak(workload, Use::Possible)) << round;
    ASSERT_EQ(workload.peaks.with_scratch, summed_peak(workload, Use::Scratch)) << round;
    ASSERT_EQ(workload.peaks.with_workspaces, summed_peak(workload, Use::Workspace)) << round;
  }
}

TEST(Workload, RefusesATotalThatCouldOverflow) {
  const Buffer huge{.begin = 0, .end = 1, .bytes = Bytes{1} << 59};
  EXPECT_EQ(workload_of({huge, huge}).peaks.live, Bytes{1} << 60);
  EXPECT_TRUE(mentions(error_of([&] { workload_of({huge, huge, huge}); }), {"1 EiB"}));
}

}  // namespace
}  // namespace onnx_mem
