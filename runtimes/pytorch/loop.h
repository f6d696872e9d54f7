#pragma once

#include "passes/pass.h"
#include "passes/recipe.h"

// What the loop around a step adds to it. Both passes need the final order of the nodes.
namespace onnx_mem {

// The last step's gradients and outputs, which many loops keep through the next forward pass.
Pass carry_over(const StepOptions& options);
// What nn.DataParallel puts on its first card.
Pass gather_on_first_card(const Recipe& recipe);

}  // namespace onnx_mem
