// A layer's two gradients are two calls. XLA's scheduler runs the weight's first, since that frees the layer's input.
#include "runtimes/xla/kernels.h"
#include "runtimes/xla/passes.h"

namespace onnx_mem {
namespace {

bool has_both_gradients(const Graph& graph, const Node& node) {
  return node.op == OpId::Gradient && is_library_call(node) && node.outputs.size() > 1 && node.inputs.size() == 3 &&
         graph[graph.nodes[node.forward_step].inputs[0]].requires_grad;
}

void split_gradients(Graph& graph) {
  std::vector<std::size_t> split;
  for (std::size_t step = 0; step < graph.nodes.size(); ++step) {
    const Node& node = graph.nodes[step];
    // A part of a concatenation's gradient is a tensor of its own.
    if (node.op == OpId::Gradient && node.underlying == OpId::Concat) {
      for (const TensorId id : node.outputs) graph[id].view_of = TensorId::None;
    }
    if (has_both_gradients(graph, node)) split.push_back(step);
  }
  // A whole step is large, so its nodes are moved apart in place, from the end.
  std::size_t from = graph.nodes.size();
  graph.nodes.resize(from + split.size());
  while (!split.empty()) {
    --from;
    Node& node = graph.nodes[from + split.size()] = std::move(graph.nodes[from]);
    if (from != split.back()) continue;
    split.pop_back();
    Node& of_weight = graph.nodes[from + split.size()] = node;
    of_weight.outputs.erase(of_weight.outputs.begin());
    of_weight.inputs.pop_back();
    node.outputs.resize(1);
    node.inputs.erase(node.inputs.begin() + 1);
  }
}

}  // namespace

Pass schedule_gradients() {
  return {"schedule", "the whole step", "a weight's gradient before that of its layer's input", split_gradients,
          Stage::Compiled};
}

}  // namespace onnx_mem
