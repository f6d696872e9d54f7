#pragma once

#include <vector>

#include "passes/pass.h"
#include "passes/recipe.h"

// What no runtime owns of a training step.
namespace onnx_mem {

// For each tensor, whether a parameter can be differentiated through it.
std::vector<bool> carries_gradient(const Graph& graph);
// Why the model has no training step, or nothing if it has one.
std::string why_untrainable(const Graph& recovered, const Training& training);

struct ParameterCounts {
  std::int64_t all = 0;
  std::int64_t trained = 0;
};
ParameterCounts count_parameters(const Graph& recovered, const Training& training);

Pass choose_trained(Training training);
Pass add_adapters(const Training& training, bool autocasts);
// Unless the recipe names a loss, one that the file holds is kept, and this has nothing to add.
Pass drop_replaced_loss(const Training& training);
Pass add_loss(Training training);
Pass add_backward(Plan plan, StepOptions options);

// What a plain export hides. Unless the recipe settles it, only the range covers it.
Pass cover_dropout(const Recipe& recipe);
Pass cover_label_assignment(const Training& training);

// `keeps_master`: the step runs in 16 bits, and the weights are kept in float32.
Pass shard_state(Parallel parallel, bool keeps_master);
Pass offload_optimizer();

// A copy with room for what add_backward adds.
Graph copy_for_step(const Graph& forward, const Plan& plan);
// What add_backward does. The forward nodes and tensors keep their places.
Graph with_backward(const Graph& forward, const Plan& plan, const StepOptions& options);

}  // namespace onnx_mem
