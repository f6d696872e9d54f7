#pragma once

#include <span>

#include "devices/catalogue.h"

// How long kernels take on a card: a roofline, with constants that tests/validation/step_times.py describes.
namespace onnx_mem {

// What one operator asks of a card.
struct Launch {
  enum class Kind : std::uint8_t { Product, Convolution, Grouped, Depthwise, Attention, Norm, Update, Other };
  Kind kind = Kind::Other;
  bool is_half = false;
  bool is_gradient = false;
  double flops = 0;
  double bytes = 0;  // read and written
};

// These two are for a device that has rates.
double seconds_of(const Launch& launch, const Device& device);
// A card waits where the host cannot launch kernels as quickly as they run.
double seconds_of(std::span<const Launch> launches, const Device& device);

}  // namespace onnx_mem
