#pragma once

#include "analyzer/shapes/op.h"

// Results whose shapes the user or the file states, where no rule gives them.
namespace onnx_mem {

// False when `given` names none of the node's outputs.
bool apply_given_shapes(const Op& op, const std::vector<NamedShape>& given);

// For an unknown operator. The file's shapes hold only at the file's own size.
void apply_stored_shapes(const Op& op);

}  // namespace onnx_mem
