#pragma once

#include "analyzer/shapes/op.h"

namespace onnx_mem {

// Computes the values of a sized node's outputs, where they are small and follow from shapes and known values.
void fold_values(const Op& op);

}  // namespace onnx_mem
