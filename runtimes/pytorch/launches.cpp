#include "runtimes/pytorch/launches.h"

#include <algorithm>

#include "analyzer/memory/cost.h"
#include "passes/training/strides.h"

namespace onnx_mem {
namespace {

using Work = Launch::Kind;

// The backward kernel computes the scores again, and then four products, where the forward one has two.
constexpr double kAttentionGradient = 2.5;

Work work_of(const Graph& graph, const Node& forward) {
  if (is_convolution(forward.op)) {
    const std::int64_t groups = forward.attributes.integer("group", 1);
    if (groups == 1) return Work::Convolution;
    const Tensor& input = graph[forward.inputs[0]];
    // With its channels last, a depthwise convolution goes to cuDNN like any grouped one.
    const bool has_own_kernel = input.rank() > 1 && input.shape[1] == groups && image_like(input, input.shape).empty();
    return has_own_kernel ? Work::Depthwise : Work::Grouped;
  }
  if (is_matrix_product(forward.op) || is_recurrent(forward.op) || forward.op == OpId::Einsum) return Work::Product;
  if (is_in(forward.op, family::kAttention)) return Work::Attention;
  return is_normalization(forward.op) ? Work::Norm : Work::Other;
}

// An expanded view is no larger in memory than what it repeats.
double bytes_of(const Graph& graph, TensorId id) {
  const Bytes own = graph[id].bytes();
  return static_cast<double>(graph[id].view_of == TensorId::None ? own
                                                                 : std::min(own, graph[graph.storage_of(id)].bytes()));
}

// The update reads the gradients, and reads and writes the weights, their state and its temporaries.
Launch update_of(const Graph& graph, const Node& node) {
  Launch launch{.kind = Work::Update};
  for (const TensorId id : node.inputs) launch.bytes += 3 * bytes_of(graph, id);
  for (const TensorId id : node.held) launch.bytes += 2 * bytes_of(graph, id);
  // Without fusion, Adam passes over its state and the square root of it several more times.
  for (const TensorId id : node.outputs)
    launch.bytes += (node.held.size() > node.inputs.size() ? 13 : 3) * bytes_of(graph, id);
  return launch;
}

}  // namespace

std::optional<Launch> eager_launch(const Graph& graph, const Node& node) {
  if (node.op == OpId::Step) return update_of(graph, node);
  const bool is_gradient = node.op == OpId::Gradient;
  const Node& forward = is_gradient ? graph.nodes[node.forward_step] : node;
  const bool writes_in_place =
      !is_gradient && (node.in_place || is_elementwise(node.op) || node.op == OpId::GradientSum);
  double written = 0;
  node.for_each_output([&](TensorId id) {
    // Sizes are computed on the host.
    if (!graph[id].values && (graph[id].view_of == TensorId::None || writes_in_place)) written += bytes_of(graph, id);
  });
  if (written == 0 && node.op != OpId::AccumulateGrad) return std::nullopt;
  double read = 0;
  for (const TensorId id : node.inputs) read += id != TensorId::None ? bytes_of(graph, id) : 0;
  if (one_of(node.op, {OpId::Gather, OpId::GatherElements, OpId::GatherND, OpId::Slice}))
    read = std::min(read, written);

  Launch launch{.kind = work_of(graph, forward), .is_gradient = is_gradient, .bytes = read + written};
  if (launch.kind == Work::Norm || launch.kind == Work::Other) return launch;
  launch.is_half = forward.output(0) != TensorId::None && is_half(graph[forward.outputs[0]].dtype);
  launch.flops = flops_of(graph, forward);
  if (is_gradient) {
    const auto learns = [&](std::size_t slot) {
      return forward.input(slot) != TensorId::None && graph[forward.inputs[slot]].requires_grad ? 1 : 0;
    };
    launch.flops *= launch.kind == Work::Attention ? kAttentionGradient : std::max(learns(0) + learns(1), 1);
  }
  return launch;
}

}  // namespace onnx_mem
