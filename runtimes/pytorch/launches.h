#pragma once

#include "analyzer/ir/graph.h"
#include "devices/speed.h"

namespace onnx_mem {

// The work of a node of PyTorch's eager step. Nothing for one that runs no kernel.
std::optional<Launch> eager_launch(const Graph& graph, const Node& node);

}  // namespace onnx_mem
