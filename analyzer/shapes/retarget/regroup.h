#pragma once

#include <optional>
#include <vector>

#include "analyzer/shapes/retarget/axes.h"

namespace onnx_mem {

// What is known of a Reshape besides its sizes.
struct ReshapeHints {
  std::vector<bool> open;  // by result axis: the target has -1 there, or computes the entry from a shape
  Ints next_order;         // of a Transpose that reads the result
};

struct Regrouped {
  Shape shape;
  std::vector<std::vector<Change>> factors;  // of each result axis
  std::optional<Change> indivisible;         // a factor that no longer splits into...
  std::int64_t divisor = 1;                  // ...groups of this size
};

// Deals the factors of a Reshape's input to the axes of its exported result, and so finds the result's new shape.
// Nothing, where the reshape cuts across factors.
std::optional<Regrouped> regroup(const std::vector<Change>& factors, const Shape& old_result,
                                 const ReshapeHints& hints);

}  // namespace onnx_mem
