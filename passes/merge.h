#pragma once

#include <vector>

#include "analyzer/ir/graph.h"

namespace onnx_mem {

// Several models as one, run in turn. They share inputs of the same shape, and their modules are `members.0` and so on.
Graph merge(std::vector<Graph> members);

}  // namespace onnx_mem
