#include "devices/speed.h"

namespace onnx_mem {
double seconds_of(const Launch& launch, const Device& device) {
  return launch.flops / (device.rates->fp32_tflops * 1e12) + launch.bytes / (device.rates->gb_per_second * 1e9);
}
double seconds_of(std::span<const Launch> launches, const Device& device) {
  double total = 0;
  for (const Launch& launch : launches) total += seconds_of(launch, device);
  return total;
}
}  // namespace onnx_mem
