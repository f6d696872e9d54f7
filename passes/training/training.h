#pragma once

#include <vector>

#include "analyzer/ir/graph.h"

// The passes from a recovered graph to one training step, in their order.
namespace onnx_mem {

enum class Loss : std::uint8_t { CrossEntropy, Mse, None };
enum class Optimizer : std::uint8_t { AdamW, Adam, Momentum, Sgd, RmsProp, Adafactor, Adam8Bit };

// The nodes at positions [first, last], as one non-reentrant torch.utils.checkpoint call.
struct Segment {
  int first = 0;
  int last = 0;
  Strings modules;  // empty in a graph without module names
  std::string first_tensor;
  std::string last_tensor;
};
using Plan = std::vector<Segment>;

struct StepOptions {
  Optimizer optimizer = Optimizer::AdamW;
  bool accumulates = false;  // gradients outlive the step
  bool ema = false;
  bool data_parallel = false;
};

// For each tensor, whether a parameter can be differentiated through it.
std::vector<bool> carries_gradient(const Graph& graph);

// Why the model has no training step, or nothing if it has one.
std::string why_untrainable(const Graph& recovered);

// `trainable` outranks `frozen`. Given alone, it freezes everything else.
Graph freeze(Graph graph, const Strings& frozen, const Strings& trainable);

// A loss on the first output. Further outputs get a gradient of their own size.
Graph add_loss(Graph graph, Loss loss);

// The forward pass as PyTorch runs it: views, the copies that strides force, in-place activations, arguments held
// during a module's call, and, with `gradients`, what each node saves.
Graph run_eagerly(Graph graph, bool gradients);

// Appends the backward pass and the optimizer's step. The forward nodes and tensors keep their places.
Graph add_backward(Graph graph, const Plan& plan, const StepOptions& options);

}  // namespace onnx_mem
