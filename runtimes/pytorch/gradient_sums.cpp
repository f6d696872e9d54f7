// The rule is that of can_accumulate_inplace in PyTorch's input_buffer.cpp.
#include "runtimes/pytorch/gradient_sums.h"

#include <vector>

#include "passes/training/derivatives.h"

namespace onnx_mem {
namespace {

// Some derivatives return a view of their kernel's result, which the graph does not show. An unknown one may too.
bool may_return_view(const Graph& graph, const Node& backward, const Tensor& gradient) {
  if (backward.op != OpId::Gradient) return backward.op != OpId::GradientSum;
  const Node& forward = graph.nodes[backward.forward_step];
  const Derivative derivative = derivative_of(forward);
  if (derivative.gradient == Gradient::Product)
    return gradient.rank() > 2 || gradient.shape != graph[forward.inputs[0]].shape;
  if (one_of(forward.op, {OpId::AveragePool, OpId::MaxPool})) return gradient.rank() == 3;
  return !derivative.known || is_recurrent(forward.op) ||
         one_of(forward.op, {OpId::Recorded, OpId::Attention, OpId::InstanceNormalization});
}

void sum_in_place(Graph& graph) {
  std::vector<const Node*> sums;
  std::vector<const Node*> writer(graph.tensors.size());
  std::vector<const Node*> last_user(graph.tensors.size());  // of each storage
  for (const Node& node : graph.nodes) {
    if (node.phase == Phase::Forward) continue;
    if (node.op == OpId::GradientSum) sums.push_back(&node);
    node.for_each_output([&](TensorId id) { writer[index_of(id)] = &node; });
    node.for_each_read([&](TensorId id) { last_user[index_of(graph.storage_of(id))] = &node; });
  }
  std::erase_if(sums, [&](const Node* sum) {
    const TensorId earlier = sum->inputs[0];
    const Node* source = writer[index_of(earlier)];
    const bool is_sole_owner = last_user[index_of(earlier)] == sum && graph.storage_of(sum->inputs[1]) != earlier;
    return !is_sole_owner || source == nullptr || may_return_view(graph, *source, graph[earlier]);
  });
  for (const Node* sum : sums) graph[sum->outputs[0]].view_of = graph.storage_of(sum->inputs[0]);
}

}  // namespace

Pass sum_gradients_in_place() {
  return {"sums", "the backward pass", "a sum of gradients overwrites the earlier one where autograd's does",
          sum_in_place, Stage::Step};
}

}  // namespace onnx_mem
