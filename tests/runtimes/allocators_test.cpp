#include "runtimes/pytorch/allocator.h"
#include "tests/support/support.h"

namespace onnx_mem {
namespace {

Buffer buffer(Bytes bytes, int begin = 0, int end = 1) { return {.begin = begin, .end = end, .bytes = bytes}; }

Replay in_pytorch(const Buffers& buffers, Bytes limit = 100 * kGiB) {
  return replay_pytorch(workload_of(buffers), limit);
}

TEST(CachingAllocator, RoundsBlocksAndSegments) {
  EXPECT_EQ(in_pytorch({buffer(1)}).in_use, 512);
  EXPECT_EQ(in_pytorch({buffer(kMiB)}).reserved, 2 * kMiB);
  EXPECT_EQ(in_pytorch({buffer(kMiB + 1)}).reserved, 20 * kMiB);
  EXPECT_EQ(in_pytorch({buffer(11 * kMiB)}).reserved, 12 * kMiB);
  EXPECT_EQ(in_pytorch({buffer(11 * kMiB)}).in_use, 12 * kMiB);  // a rest of 1 MiB is not split off
}

TEST(CachingAllocator, KeepsSmallAndLargeBlocksApart) {
  EXPECT_EQ(in_pytorch({buffer(5 * kMiB), buffer(512)}).reserved, (20 + 2) * kMiB);
}

TEST(CachingAllocator, CountsTinyBlocksAtTheirHighestBetweenTwoLargeOnes) {
  // 1 and 2 KiB overlap beside the first large block, and are gone before the second comes.
  const Buffers buffers{buffer(4 * kMiB, 0, 3), buffer(kKiB, 1, 3), buffer(2 * kKiB, 2, 3), buffer(4 * kMiB, 3, 4)};
  EXPECT_EQ(in_pytorch(buffers).in_use, (4 * kMiB) + (3 * kKiB));
}

TEST(CachingAllocator, MergesFreedNeighbours) {
  EXPECT_EQ(in_pytorch({buffer(8 * kMiB), buffer(8 * kMiB), buffer(18 * kMiB, 1, 2)}).reserved, 20 * kMiB);
}

TEST(CachingAllocator, ReleasesEmptySegmentsOnlyAtTheLimit) {
  const Buffers growing{buffer(30 * kMiB), buffer(50 * kMiB, 1, 2)};
  EXPECT_EQ(in_pytorch(growing).reserved, 80 * kMiB);
  EXPECT_EQ(in_pytorch(growing, 60 * kMiB).reserved, 50 * kMiB);
  // Three pages of 20 MiB.
  EXPECT_EQ(replay_expandable(workload_of(growing)).reserved, 60 * kMiB);
}

TEST(CachingAllocator, CannotReleaseASegmentWithALiveBlock) {
  // The second block sits in the middle of a 20 MiB segment, between holes of 8 and 4.
  const Replay replay = in_pytorch({buffer(8 * kMiB), buffer(8 * kMiB, 0, 2), buffer(12 * kMiB, 1, 2)}, 24 * kMiB);
  EXPECT_EQ(replay.pinned, (20 + 12) * kMiB);
}

// Each of x, y and the two gradients is 16 MiB for a sample, and all four are alive in the backward pass.
Result normalized_by(const std::string& op, const std::string& flags) {
  Session session = session_of(
      "g (float[N,4096,1024] x) => (y) <float[1024] b = {}> { s = Add(x, b) y = " + op + "(s) }", "--batch 1");
  return analyze(session, scenario_of("--mode train --loss none --optimizer sgd --context 0 " + flags),
                 Detail::Batches);
}

TEST(CachingAllocator, ServesTheScratchOfSoftmaxsBackwardKernel) {
  const Result with = normalized_by("Softmax", "--device t4");
  const Result without = normalized_by("LogSoftmax", "--device t4");
  EXPECT_EQ(with.peak() / kMiB, 4 * 16);
  EXPECT_EQ(with.peak(), without.peak());
  EXPECT_EQ(with.devices[0].need.central - without.devices[0].need.central, 16 * kMiB);
}

TEST(CachingAllocator, GrowsAKernelsScratchWithTheBatch) {
  // 851 MiB hold 10 samples of 80 MiB or 13 of 64, beside 16 MiB for cuBLAS and a small segment.
  EXPECT_EQ(normalized_by("LogSoftmax", "--device 851MiB").devices[0].max_batch, 13);
  EXPECT_EQ(normalized_by("Softmax", "--device 851MiB").devices[0].max_batch, 10);
  EXPECT_EQ(normalized_by("Softmax", "--device 851MiB --expandable-segments").devices[0].max_batch, 10);
}

TEST(Requirement, AddsTheContextAndTheWorkspaceToWhatTheRuntimeHolds) {
  const Device device{.capacity = 16 * kGiB, .blas_workspace = 8 * kMiB};
  // An arena holds 300 MiB exactly, and so does one PyTorch segment.
  for (const auto& [runtime, held] : {std::pair{"graph", 300}, {"pytorch", 300}}) {
    const Requirement need = settings_of(std::string("--runtime ") + runtime)
                                 .runtime->demand(workload_of({buffer(300 * kMiB)}))
                                 ->on(device, {.context = 100 * kMiB});
    EXPECT_EQ(need.central, (held + 100 + 8) * kMiB) << runtime;
    EXPECT_GE(need.low, 400 * kMiB) << runtime;
    EXPECT_TRUE(need.low <= need.central && need.central <= need.high) << runtime;
  }
}

}  // namespace
}  // namespace onnx_mem
