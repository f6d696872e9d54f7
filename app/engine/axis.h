#pragma once

#include <functional>
#include <optional>

#include "analyzer/ir/shape.h"

namespace onnx_mem {

// A size that can be searched: the batch, or an image's longer side.
struct Axis {
  std::int64_t step = 1;       // only its multiples are tried
  std::int64_t ceiling = 0;    // the largest
  int tries_when_refused = 1;  // how many sizes in a row may be refused before the first counts as too large
  // Where sizes are not all checked, and `step` is 1: the nearest checked one that is at least, and one below, a size.
  std::int64_t (*checked_from)(std::int64_t) = nullptr;
  std::int64_t (*checked_below)(std::int64_t) = nullptr;
};

// Where the need is nearly a straight line in a power of the size, a search follows that instead of bisecting.
struct Slope {
  Bytes at_zero = 0;
  double first_guess = 0;
  double power = 1;
};

// What a size needs, or nothing where the model refuses it.
using NeedAt = std::function<std::optional<Bytes>(std::int64_t size)>;

// A size whose need is within the capacity while the next one's is not; or 0.
std::int64_t largest_within(const Axis& axis, Bytes capacity, const NeedAt& need_at, std::optional<Slope> slope = {});

}  // namespace onnx_mem
