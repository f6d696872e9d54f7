#pragma once

#include <functional>

#include "analyzer/ir/graph.h"
#include "analyzer/shapes/inputs.h"
#include "analyzer/shapes/request.h"

namespace onnx_mem {

// Sizes a graph whose inputs are set, as if it had been exported at their size. `exported` is the same model sized at
// the size that it was exported at; wherever a constant held a dimension there, it is rewritten to hold the new one.
// `unsized` makes that graph, and is called again where the file can be read in several ways.
Graph retarget(const Graph& exported, const std::function<Graph()>& unsized, const BoundInputs& inputs,
               const SizeRequest& request);

// False when an output of a file with a free batch kept its leading 1 and grew on the next axis instead.
bool batch_reaches_outputs(const Graph& single, const Graph& batched);

}  // namespace onnx_mem
