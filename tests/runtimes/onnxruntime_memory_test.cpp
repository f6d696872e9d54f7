#include "runtimes/onnxruntime/arena.h"
#include "runtimes/onnxruntime/heap.h"
#include "tests/support/support.h"

namespace onnx_mem {
namespace {

using ort::BfcArena;

Buffer buffer(Bytes mebibytes, int begin, int end, Purpose purpose = Purpose::Result) {
  return {.begin = begin, .end = end, .bytes = mebibytes * kMiB, .purpose = purpose};
}

TEST(OnnxRuntimeArena, GrowsByPowersOfTwoAndKeepsEveryRegion) {
  BfcArena arena;
  arena.give_back(arena.take(1).value_or(-1));
  EXPECT_EQ(arena.most_in_use(), 256);
  EXPECT_EQ(arena.reserved(), kMiB);
  arena.give_back(arena.take(3 * kMiB).value_or(-1));
  EXPECT_EQ(arena.most_in_use(), 4 * kMiB);  // split only when half would be left
  arena.take(5 * kMiB);
  EXPECT_EQ(arena.reserved(), (1 + 4 + 8) * kMiB);
  EXPECT_EQ(arena.least_limit(), (1 + 4 + 5) * kMiB);
}

TEST(OnnxRuntimeArena, TakesASmallerLastRegionUnderALimit) {
  BfcArena arena(false, 10 * kMiB);
  EXPECT_TRUE(arena.take(3 * kMiB));
  EXPECT_TRUE(arena.take(5 * kMiB));
  EXPECT_EQ(arena.reserved(), (4 + 6) * kMiB);
  EXPECT_FALSE(arena.take(1));
}

TEST(OnnxRuntimeArena, CanGrowByWhatIsAskedFor) {
  BfcArena arena(true);
  arena.take(3 * kMiB);
  arena.take(5 * kMiB);
  EXPECT_EQ(arena.reserved(), 8 * kMiB);
}

// Runs with the memory pattern.
struct Planned {
  explicit Planned(const Buffers& buffers) : workload(workload_of(buffers)) {}

  Workload workload;
  ort::RunCalls calls{workload.allocations().blocks};
  Bytes pattern = ort::pattern_bytes(calls, workload.sizes);
  ort::Runs runs{calls, workload.sizes, pattern};
};

TEST(OnnxRuntimePattern, LeavesOutScratchAndOutputs) {
  // The third does not fit the gap that the first leaves, and so goes after the second.
  const Buffers buffers{buffer(1, 0, 2), buffer(2, 1, 3), buffer(2, 2, 4), buffer(9, 2, 3, Purpose::Scratch),
                        buffer(9, 3, 4, Purpose::Returned)};
  EXPECT_EQ(Planned(buffers).pattern, 5 * kMiB);
}

TEST(OnnxRuntimePattern, NeedsANewRegionAndDoesWithoutIfThereIsNoRoom) {
  const Buffers buffers{buffer(4, 0, 2), buffer(4, 1, 2)};
  for (const auto& [limit, reserved] : {std::pair{100, 4 + 4 + 8}, {12, 4 + 4}}) {
    Planned planned(buffers);
    BfcArena arena(false, limit * kMiB);
    EXPECT_TRUE(planned.runs.first(arena) && planned.runs.next(arena));
    EXPECT_EQ(arena.reserved(), reserved * kMiB);
  }
}

TEST(OnnxRuntimePattern, CanTakeTheRoomThatAnOutputNeeds) {
  // The first run uses one region of 8 for both in turn. In the next, the pattern holds that region throughout.
  const Buffers buffers{buffer(5, 0, 1), buffer(8, 1, 2, Purpose::Returned)};
  Planned planned(buffers);
  BfcArena arena(false, 12 * kMiB);
  EXPECT_TRUE(planned.runs.first(arena));
  EXPECT_FALSE(planned.runs.next(arena));
}

TEST(Heap, ReturnsAMappedBlockButKeepsTheNextOfItsSize) {
  ort::Heap heap;
  heap.give_back(heap.take(kMiB, false));
  EXPECT_EQ(heap.resident(), 0);
  const ort::Heap::Block first = heap.take(kMiB, false);
  heap.take(kMiB, false);
  heap.give_back(first);
  EXPECT_EQ(heap.resident() / kKiB, 2048);
  heap.take(kMiB / 2, false);  // in the hole
  EXPECT_EQ(heap.resident() / kKiB, 2048);
}

TEST(Heap, CountsOnlyThePagesThatAreWritten) {
  ort::Heap heap;
  heap.take(64 * kMiB, true, 3 * kMiB);
  EXPECT_EQ(heap.peak(), 3 * kMiB);
}

// 64 MiB of weights. A block so large is always mapped, so every copy is returned.
constexpr const char* kProduct = "g (float[1,4096] x) => (y) <float[4096,4096] w = {}> { y = MatMul(x, w) }";
constexpr const char* kConvolution = "g (float[1,4096,1,1] x) => (y) <float[4096,4096,1,1] w = {}> { y = Conv(x, w) }";

// In copies of the weights. The library itself takes less than one.
std::pair<Bytes, Bytes> copies(const char* model, const std::string& flags = "") {
  const Process process = analyzed(model, "--device cpu:8GiB " + flags).details.process.value_or(Process());
  return {process.loading / (64 * kMiB), process.running / (64 * kMiB)};
}

TEST(OnnxRuntimeProcess, LoadsTheWeightsOfAProductTwice) {
  EXPECT_EQ(copies(kProduct), std::pair(Bytes{2}, Bytes{1}));
  EXPECT_EQ(copies(kProduct, "--session external-data"), std::pair(Bytes{2}, Bytes{1}));
  EXPECT_EQ(copies(kProduct, "--session external-data,no-prepacking"), std::pair(Bytes{1}, Bytes{1}));
}

TEST(OnnxRuntimeProcess, LoadsTheWeightsOfAConvolutionFiveTimes) {
  EXPECT_EQ(copies(kConvolution), std::pair(Bytes{5}, Bytes{1}));
  EXPECT_EQ(copies(kConvolution, "--session external-data"), std::pair(Bytes{4}, Bytes{1}));
}

TEST(OnnxRuntimeProcess, GainsNothingFromHalvesButDoesFromInt8) {
  EXPECT_EQ(copies(kProduct, "--precision fp16").second, 1);
  EXPECT_EQ(copies(kProduct, "--precision int8").first, 0);
}

TEST(OnnxRuntimeCuda, HasNoSafeBatchThatItCannotIndex) {
  // 2^20 elements for each sample, and a card with room for far more than 2^11 of them.
  const std::string model = "g (float[n,1048576] x) => (y) { y = Neg(x) }";
  const auto safe_batch = [&](const std::string& device) {
    Session session = session_of(model, "--batch 1");
    return analyze(session, scenario_of("--runtime onnxruntime --device " + device), Detail::Batches)
        .devices.front()
        .safe_batch;
  };
  EXPECT_GT(safe_batch("h100"), 1900);
  EXPECT_LT(safe_batch("h100"), 2048);
  EXPECT_GT(safe_batch("cpu:80GiB"), 2048);
}

}  // namespace
}  // namespace onnx_mem
