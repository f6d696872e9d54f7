#pragma once

#include "analyzer/ir/graph.h"

namespace onnx_mem {

// A sized graph as ONNX Runtime runs it at its default level of optimization: fused, and with its planner's reuse.
Graph optimize_as_onnxruntime(Graph graph);

// An eager graph or a whole training step as XLA compiles it. Elementwise work is fused into the nodes that read it, so
// little but the results of convolutions and products is ever stored.
Graph fuse_as_xla(Graph graph);

}  // namespace onnx_mem
