#pragma once

#include "passes/training/training.h"

namespace onnx_mem {

// Appends the optimizer's step, which reads every gradient and owns all that outlives a step.
void add_optimizer(Graph& graph, const TensorIds& parameters, const TensorIds& gradients, const StepOptions& options);

}  // namespace onnx_mem
