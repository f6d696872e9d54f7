#pragma once

#include "analyzer/shapes/op.h"

namespace onnx_mem {

// Sizes the node's outputs with ONNX's own inference function. False when ONNX has none for the operator.
bool infer_with_onnx(const Op& op);

}  // namespace onnx_mem
