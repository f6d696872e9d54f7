#pragma once

#include <onnx/onnx_pb.h>

#include "analyzer/ir/graph.h"

namespace onnx_mem {

// If onnx_mem.export wrote the model, gives its graph what the hints say: weights in place of inputs, the calls of
// modules, the loss, and each operator's NodeHints. docs/reference/hints.md describes the format.
void apply_hints(const onnx::ModelProto& model, Graph& graph, FileFacts& file);

}  // namespace onnx_mem
