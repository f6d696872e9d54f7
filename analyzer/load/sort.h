#pragma once

#include "analyzer/ir/graph.h"

namespace onnx_mem {

// Puts producers before their readers, keeping the file's order wherever it is valid. A cycle is an Error.
void sort_nodes(std::vector<Node>& nodes);

}  // namespace onnx_mem
