#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "analyzer/shapes/retarget/uses.h"

namespace onnx_mem {

constexpr std::size_t kWindowedRank = 6;  // batch, channels, and a count and a window for each side

// What is known of a Reshape besides its sizes.
struct ReshapeHints {
  std::vector<bool> computed;       // by result axis: the target computes the entry from a shape, and it has changed
  std::optional<std::size_t> open;  // the axis that the target leaves to -1
  Ints next_order;                  // of a Transpose that reads the result
  std::function<AxisUse(std::size_t axis)> use_of = [](std::size_t) { return AxisUse(); };
  // Which of several placements to take, where the first is only the most common.
  std::function<std::size_t(std::size_t count)> choose = [](std::size_t) { return 0; };
  std::optional<std::size_t> sequence_axis;  // where heads are split off, or about to be merged
  bool reads_map = false;                    // its input has four axes
  bool reads_windows = false;                // its input has six
  bool merges_blocks = false;                // it makes a map of six axes
  bool has_single_step = false;              // an input was exported with a side of 1, as a model that streams is
};

struct Regrouped {
  Shape shape;
  std::vector<std::vector<Change>> factors;  // of each result axis
  std::optional<Change> indivisible;         // a factor that no longer splits into...
  std::int64_t divisor = 1;                  // ...groups of this size
};

// Assigns each factor of a Reshape's input to an axis of its exported result, and so finds the result's new shape.
// Nothing, where the reshape cuts across factors.
std::optional<Regrouped> regroup(const std::vector<Change>& factors, const Shape& old_result,
                                 const ReshapeHints& hints);

}  // namespace onnx_mem
