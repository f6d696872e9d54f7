#pragma once

#include "analyzer/ir/graph.h"
#include "analyzer/shapes/inputs.h"
#include "analyzer/shapes/request.h"

namespace onnx_mem {

// Sizes `graph`, whose inputs are set, as if it had been exported at their size. `exported` is the same model sized at
// the size that it was exported at; wherever a constant held a dimension there, it is rewritten to hold the new one.
void retarget(const Graph& exported, Graph& graph, const BoundInputs& inputs, const SizeRequest& request);

// False when an output of a file with a free batch kept its leading 1 and grew on the next axis instead.
bool batch_reaches_outputs(const Graph& single, const Graph& batched);

}  // namespace onnx_mem
