#include <fstream>
#include <iomanip>
#include <random>
#include <set>
#include <sstream>

#include "analyzer/ir/text.h"
#include "devices/allocators.h"
#include "devices/catalogue.h"
#include "devices/free_list.h"
#include "devices/host.h"
#include "devices/requirement.h"
#include "devices/tiling.h"
#include "tests/support/support.h"

namespace onnx_mem {
namespace {

Buffer buffer(Bytes bytes, int begin = 0, int end = 1) { return {.begin = begin, .end = end, .bytes = bytes}; }

Replay in_pytorch(const Buffers& buffers, Bytes limit = 100 * kGiB) {
  return replay_pytorch(buffers, events_of(buffers), INT32_MAX, limit);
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

TEST(CachingAllocator, MergesFreedNeighbours) {
  EXPECT_EQ(in_pytorch({buffer(8 * kMiB), buffer(8 * kMiB), buffer(18 * kMiB, 1, 2)}).reserved, 20 * kMiB);
}

TEST(CachingAllocator, ReleasesEmptySegmentsOnlyAtTheLimit) {
  const Buffers growing{buffer(30 * kMiB), buffer(50 * kMiB, 1, 2)};
  EXPECT_EQ(in_pytorch(growing).reserved, 80 * kMiB);
  EXPECT_EQ(in_pytorch(growing, 60 * kMiB).reserved, 50 * kMiB);
  // Three pages of 20 MiB.
  EXPECT_EQ(replay_expandable(growing, events_of(growing), INT32_MAX).reserved, 60 * kMiB);
}

TEST(CachingAllocator, CannotReleaseASegmentWithALiveBlock) {
  // The second block sits in the middle of a 20 MiB segment, between holes of 8 and 4.
  const Replay replay = in_pytorch({buffer(8 * kMiB), buffer(8 * kMiB, 0, 2), buffer(12 * kMiB, 1, 2)}, 24 * kMiB);
  EXPECT_EQ(replay.pinned, (20 + 12) * kMiB);
}

TEST(FreeList, FindsWhatASortedSetFinds) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): results must repeat
  FreeList list;
  std::set<std::pair<Bytes, int>> oracle;  // size, and an address that also names the block
  // It grows to many runs and then empties.
  for (int step = 0; step < 4000; ++step) {
    const auto size = static_cast<Bytes>(random() % 40);
    const auto found = oracle.lower_bound({size, 0});
    ASSERT_EQ(list.at_least(size), found != oracle.end() ? std::optional(found->second) : std::nullopt);
    if (found != oracle.end() && (step > 1500 || random() % 4 == 0)) {
      list.erase({found->first, found->second, found->second});
      oracle.erase(found);
    } else if (step <= 1500) {
      const int address = step * 7919 % 4001;
      list.insert({size, address, address});
      oracle.insert({size, address});
    }
  }
  EXPECT_TRUE(oracle.empty());
}

TEST(OnnxRuntimeArena, GrowsByPowersOfTwoAndKeepsEveryRegion) {
  const auto replay = [](const Buffers& buffers) { return replay_onnxruntime(buffers, events_of(buffers)); };
  EXPECT_EQ(replay({buffer(1)}).in_use, 256);
  EXPECT_EQ(replay({buffer(1)}).reserved, kMiB);
  EXPECT_EQ(replay({buffer(3 * kMiB)}).in_use, 4 * kMiB);  // split only when half would be left
  EXPECT_EQ(replay({buffer(3 * kMiB), buffer(5 * kMiB, 1, 2)}).reserved, (4 + 8) * kMiB);
}

TEST(Verdict, IsTightWhileTheCapacityIsInsideTheRange) {
  const Requirement need{.low = 10, .central = 20, .high = 30};
  EXPECT_EQ(need.verdict(30), Verdict::Fits);
  EXPECT_EQ(need.verdict(29), Verdict::Tight);
  EXPECT_EQ(need.verdict(10), Verdict::Tight);
  EXPECT_EQ(need.verdict(9), Verdict::No);
}

TEST(Requirement, AddsTheContextAndTheWorkspaceToWhatTheRuntimeHolds) {
  const Device device{.capacity = 16 * kGiB, .blas_workspace = 8 * kMiB};
  // An arena holds 300 MiB exactly, and so does one PyTorch segment. ONNX Runtime's region is 512.
  for (const auto& [runtime, held] :
       {std::pair{Runtime::Graph, 300}, {Runtime::PyTorch, 300}, {Runtime::OnnxRuntime, 512}}) {
    const Requirement need = Demand({runtime, {buffer(300 * kMiB)}}).on(device, {.context = 100 * kMiB});
    EXPECT_EQ(need.central, (held + 100 + 8) * kMiB) << name_of(runtime);
    EXPECT_GE(need.low, 400 * kMiB) << name_of(runtime);
    EXPECT_TRUE(need.low <= need.central && need.central <= need.high) << name_of(runtime);
  }
}

TEST(Tiling, PadsTheCheaperWayRound) {
  EXPECT_EQ(tiled_size(DType::Float32, Shape{128, 3}, false), 128 * 4 * 4);
  EXPECT_EQ(tiled_size(DType::Float32, Shape{5, 9, 130}, false), 5 * 16 * 256 * 4);
  EXPECT_EQ(tiled_size(DType::Float32, Shape{3}, false), 128 * 4);
}

TEST(Tiling, PadsTheBatchAndChannelsOfAFeatureMap) {
  EXPECT_EQ(tiled_size(DType::BFloat16, Shape{8, 64, 7, 7}, true), 8 * 128 * 49 * 2);
  EXPECT_EQ(tiled_size(DType::BFloat16, Shape{9, 64, 7, 7}, true), 16 * 128 * 49 * 2);
  EXPECT_EQ(tiled_size(DType::BFloat16, Shape{128, 24, 7, 7}, true), 128 * 24 * 49 * 2);
}

TEST(Tiling, DoesNotPadAKernelOverItsWindow) {
  const std::string model = "g (float[8,128,4,4] x) => (y) <float[128,128,3,3] w = {}> { y = Conv(x, w) }";
  for (const std::string precision : {"fp32", "amp"}) {
    const Result result = analyzed(model, "--mode train --device tpu-v3 --precision " + precision);
    // The float32 kernel, and at most a half-precision copy of it.
    EXPECT_LE(result.at_peak(Role::Weight), 128 * 128 * 9 * (4 + 2)) << precision;
  }
}

Strings csv_fields(const std::string& line) {
  Strings fields;
  for (std::istringstream stream(line); stream.peek() != EOF;) {
    std::string quoted;
    std::string plain;
    if (stream.peek() == '"') stream >> std::quoted(quoted);
    std::getline(stream, plain, ',');
    fields.push_back(quoted + plain);
  }
  return fields;
}

Ints numbers(const std::string& list) {
  Ints result;
  for (const std::string& item : split(list, ',')) result.push_back(std::stoll(item));
  return result;
}

TEST(Tiling, ReproducesSizesThatXlaPrinted) {
  std::ifstream file(ONNX_MEM_SOURCE_DIR "/../shared/data/tpu_padding.csv");
  std::string line;
  if (!std::getline(file, line)) GTEST_SKIP() << "the table of published sizes is not beside this checkout";
  int rows = 0;
  for (; std::getline(file, line); ++rows) {
    const Strings row = csv_fields(line);  // shape, type, dimensions, minor to major, tiling, -, -, padded bytes
    const Shape shape = numbers(row[2]);
    const Ints order = numbers(row[3]);
    const Bytes width = row[1] == "bf16" ? 2 : 4;  // the one mask is stored as E(32)
    const Tiling tiling{static_cast<std::size_t>(order[0]), static_cast<std::size_t>(order[1]),
                        tile_height(shape[order[1]], width)};
    EXPECT_EQ(padded_size(shape, width, tiling), std::stoll(row[7])) << row[0];
  }
  EXPECT_EQ(rows, 18);
}

TEST(Catalogue, FindsDevicesHoweverTheyAreSpelled) {
  const Catalogue catalogue;
  for (const char* id : {"rtx4090", "RTX 4090", "rtx-4090", "Rtx_4090"}) {
    ASSERT_NE(catalogue.find(id), nullptr) << id;
    EXPECT_EQ(catalogue.find(id)->id, "rtx4090");
  }
  EXPECT_EQ(catalogue.find("rtx4091"), nullptr);
}

TEST(Catalogue, HasNoDeviceThatAnotherSpellingHides) {
  const Catalogue catalogue;
  for (const Device& device : catalogue.devices()) EXPECT_EQ(catalogue.find(device.id), &device) << device.id;
}

TEST(Catalogue, DoesNotPoolTheMemoryOfReplicas) {
  const auto devices = resolve_devices(settings_of("--device t4,kaggle-t4x2"));
  EXPECT_LT(devices[0].capacity, 15 * kGiB);  // sold as 16 GB
  EXPECT_EQ(devices[1].capacity, devices[0].capacity);
  EXPECT_EQ(devices[1].replicas, 2);
}

// A float32 image of 3x512x512.
constexpr std::int64_t kPixels = std::int64_t{3} * 512 * 512;
constexpr Bytes kImage = 3 * kMiB;

TEST(Host, CountsTheShuffleBufferAndPrefetchedBatches) {
  const HostReport report = host_memory({.shuffle_buffer = 2048, .workers = 4, .prefetch = 2}, kImage, kPixels, 16);
  ASSERT_EQ(report.parts.size(), 2U);
  EXPECT_EQ(report.parts[0].bytes, 6 * kGiB);
  EXPECT_EQ(report.parts[1].bytes, kImage * 16 * ((4 * 2) + 1));  // two for each worker, and the one in use
}

TEST(Host, JudgesEachWayOfCaching) {
  const HostReport report = host_memory(
      {.prefetch = 0, .dataset_bytes = kGiB, .dataset_samples = 16384, .ram = 14 * kGiB}, kImage, kPixels, 1);
  std::vector<std::pair<Bytes, std::optional<Verdict>>> choices;
  choices.reserve(report.choices.size());
  for (const HostChoice& choice : report.choices) choices.emplace_back(choice.bytes - kImage, choice.verdict);
  // 16384 images are 12 GiB as bytes, and four times that as floats.
  EXPECT_EQ(choices,
            (decltype(choices){
                {0, Verdict::Fits}, {kGiB, Verdict::Fits}, {12 * kGiB, Verdict::Tight}, {48 * kGiB, Verdict::No}}));
}

TEST(Host, NeedsADataSetToCache) {
  EXPECT_TRUE(mentions(error_of([] { host_memory({.cache = Cache::Decoded}, kImage, kPixels, 1); }), {"--dataset"}));
}

}  // namespace
}  // namespace onnx_mem
