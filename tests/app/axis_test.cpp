#include "app/engine/axis.h"

#include <random>

#include "app/engine/estimator.h"
#include "tests/support/support.h"

namespace onnx_mem {
namespace {

TEST(AxisProperty, FindsWhatAScanFindsWithOrWithoutASlope) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): results must repeat
  for (int round = 0; round < 200; ++round) {
    const Axis axis{.step = 1 + static_cast<std::int64_t>(random() % 8),
                    .ceiling = static_cast<std::int64_t>(random() % 500)};
    const auto curve = static_cast<Bytes>(random() % 3);
    const auto capacity = static_cast<Bytes>(random() % 20'000);
    const auto need = [&](std::int64_t size) { return 100 + (7 * size) + (curve * size * size); };
    std::int64_t scanned = 0;
    for (std::int64_t size = axis.step; size <= axis.ceiling && need(size) <= capacity; size += axis.step)
      scanned = size;
    ASSERT_EQ(largest_within(axis, capacity, need), scanned) << round;
    ASSERT_EQ(largest_within(axis, capacity, need, Slope{100, static_cast<double>(random() % 900)}), scanned) << round;
    ASSERT_EQ(largest_within(axis, capacity, need, Slope{100, 50, 2}), scanned) << round;
  }
}

TEST(AxisProperty, TriesOnlyCheckedSizesAndFindsTheLargestOfThem) {
  const Axis axis{.ceiling = 4096, .checked_from = checked_batch_from, .checked_below = checked_batch_below};
  const auto need = [](std::int64_t size) {
    EXPECT_EQ(checked_batch_from(size), size);
    return size;
  };
  std::int64_t scanned = 0;
  for (Bytes capacity = 0; capacity < 5000; ++capacity) {
    if (capacity <= axis.ceiling && checked_batch_from(capacity) == capacity) scanned = capacity;
    ASSERT_EQ(largest_within(axis, capacity, need, Slope{0, static_cast<double>(capacity * 7 % 900)}), scanned);
  }
}

TEST(Axis, StepsOverSizesThatAreRefused) {
  const auto need = [](std::int64_t size) { return size % 224 == 0 ? std::optional(size) : std::nullopt; };
  EXPECT_EQ(largest_within({.step = 32, .ceiling = 4096, .tries_when_refused = 8}, 1000, need), 896);
}

}  // namespace
}  // namespace onnx_mem
