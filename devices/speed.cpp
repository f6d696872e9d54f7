#include "devices/speed.h"

#include <algorithm>
#include <cmath>

namespace onnx_mem {
namespace {

using Work = Launch::Kind;

constexpr double kTera = 1e12;
constexpr double kGiga = 1e9;
constexpr double kAmpere = 8.0;

// How many times longer a kernel takes than the card's rates allow. Kernels that are not named here reach those rates.
// These six are fitted to timm's tables for an RTX 3090 and an RTX 4090.
constexpr double kGroupedFlops = 2.3;
constexpr double kDepthwiseFlops = 22;
constexpr double kProductBytes = 1.7;
constexpr double kConvolutionBytes = 2.15;
constexpr double kGradientBytes = 4.2;  // on top of the two before
constexpr double kNormGradientBytes = 2.4;
// These three are judged.
constexpr double kPlainFlops = 1.25;  // without tensor cores
constexpr double kAttentionGradientFlops = 1.5;
constexpr double kSecondsBetweenKernels = 4e-6;
// What the host needs for each operator. Fitted to torchvision's networks at a batch of 12.
constexpr double kSecondsToLaunch = 80e-6;

double seconds_of_flops(const Launch& launch, const Device& device, const Rates& rates) {
  const double plain = rates.fp32_tflops * kTera;
  const double half = rates.half_tflops * kTera;
  if (launch.kind == Work::Depthwise) return kDepthwiseFlops * launch.flops / plain;
  // By default cuDNN computes float32 in TF32, at half the rate of float16. cuBLAS does not.
  const bool is_tf32 = !launch.is_half && (launch.kind == Work::Convolution || launch.kind == Work::Grouped) &&
                       device.capability >= kAmpere;
  const bool has_tensor_cores = is_tf32 || (launch.is_half && half > plain);
  double seconds = launch.flops / plain;
  if (has_tensor_cores) seconds = launch.flops / (is_tf32 ? std::max(half / 2, plain) : half);
  if (launch.kind == Work::Grouped) return kGroupedFlops * seconds;
  if (launch.kind == Work::Attention && launch.is_gradient) seconds *= kAttentionGradientFlops;
  return has_tensor_cores ? seconds : kPlainFlops * seconds;
}

double seconds_of_bytes(const Launch& launch, const Rates& rates) {
  const double seconds = launch.bytes / (rates.gb_per_second * kGiga);
  const double gradient = launch.is_gradient ? kGradientBytes : 1;
  if (launch.kind == Work::Product) return kProductBytes * gradient * seconds;
  if (launch.kind == Work::Convolution || launch.kind == Work::Grouped) return kConvolutionBytes * gradient * seconds;
  return launch.kind == Work::Norm && launch.is_gradient ? kNormGradientBytes * seconds : seconds;
}

}  // namespace

double seconds_of(const Launch& launch, const Device& device) {
  if (!device.rates) return 0;
  // Arithmetic and traffic overlap, but not wholly where they take about as long.
  const double arithmetic = seconds_of_flops(launch, device, *device.rates);
  const double traffic = seconds_of_bytes(launch, *device.rates);
  return device.rates->factor * (std::sqrt((arithmetic * arithmetic) + (traffic * traffic)) + kSecondsBetweenKernels);
}

double seconds_of(std::span<const Launch> launches, const Device& device) {
  double on_card = 0;
  for (const Launch& launch : launches) on_card += seconds_of(launch, device);
  return std::max(on_card, kSecondsToLaunch * static_cast<double>(launches.size()));
}

}  // namespace onnx_mem
