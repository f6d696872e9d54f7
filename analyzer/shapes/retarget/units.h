#pragma once

#include "analyzer/shapes/retarget/regroup.h"

namespace onnx_mem {

// Neighbouring factors of 1. Their sizes cannot show which result axis takes each.
struct UnitRun {
  std::span<const Change> units;
  std::int64_t position = 1;  // the product of all that comes before
  Change before;              // the factors on either side, or 1
  Change after;
};

// The result axis of each unit: of all ways that keep their order, the one that agrees best with the evidence.
std::vector<std::size_t> place_units(const UnitRun& run, const Shape& result, const ReshapeHints& hints);

}  // namespace onnx_mem
