#pragma once

#include "analyzer/ir/graph.h"

namespace onnx_mem {

// Leaves a sized graph without subgraphs. The live branch of an If takes its place; any other body becomes one more
// output of its node, as large as the body's peak. Nodes get even positions, which leaves room for restored layers.
void flatten(Graph& graph);

}  // namespace onnx_mem
