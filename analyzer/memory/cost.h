#pragma once

#include "analyzer/ir/graph.h"

namespace onnx_mem {

// Two for each multiply-add of a convolution, product or attention; one for each result of any other computation.
double flops_of(const Graph& graph, const Node& node);
double flops_of(const Graph& graph);  // of the forward pass
// What a node reads and writes. Cheap operators take their time from this, not from FLOPs.
Bytes bytes_moved(const Graph& graph, const Node& node);

}  // namespace onnx_mem
