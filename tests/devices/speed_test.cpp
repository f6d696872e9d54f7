#include "devices/speed.h"

#include <gtest/gtest.h>

#include <vector>

namespace onnx_mem {
namespace {

constexpr double kBetweenKernels = 4e-6;

Device card(double factor = 1) {
  Device device;
  device.rates = Rates{.fp32_tflops = 10, .half_tflops = 100, .gb_per_second = 500, .factor = factor};
  return device;
}

TEST(Speed, AnElementwiseKernelTakesTheTimeOfItsBytes) {
  EXPECT_DOUBLE_EQ(seconds_of(Launch{.bytes = 1e9}, card()), 0.002 + kBetweenKernels);
  EXPECT_DOUBLE_EQ(seconds_of(Launch{.bytes = 1e9}, card(2)), 2 * (0.002 + kBetweenKernels));
}

TEST(Speed, AProductInHalfPrecisionRunsOnTensorCores) {
  EXPECT_DOUBLE_EQ(seconds_of(Launch{.kind = Launch::Kind::Product, .is_half = true, .flops = 1e12}, card()),
                   0.01 + kBetweenKernels);
  EXPECT_DOUBLE_EQ(seconds_of(Launch{.kind = Launch::Kind::Product, .flops = 1e12}, card()), 0.125 + kBetweenKernels);
}

TEST(Speed, TinyKernelsWaitForTheHost) {
  const std::vector<Launch> launches(1000, Launch{.bytes = 4});
  EXPECT_DOUBLE_EQ(seconds_of(launches, card()), 0.08);
}

}  // namespace
}  // namespace onnx_mem
