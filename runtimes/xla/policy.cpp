// Keras's mixed policies: variables stay in float32, and every layer casts them and computes in 16 bits.
#include <vector>

#include "analyzer/ir/rewriter.h"
#include "passes/precision.h"
#include "passes/recover/habits.h"
#include "runtimes/xla/kernels.h"
#include "runtimes/xla/passes.h"

namespace onnx_mem {
namespace {

// jax.nn.dot_product_attention, which Keras calls, takes the scores from their product to the softmax in float32.
void widen_scores(Graph& graph) {
  const Wiring wiring(graph);
  for (const Node& softmax : graph.nodes) {
    if (softmax.op != OpId::Softmax) continue;
    TensorIds chain{softmax.inputs[0]};
    const auto maker = [&] {
      return wiring.producer(chain.back()) >= 0 ? &graph.nodes[wiring.producer(chain.back())] : nullptr;
    };
    while (maker() != nullptr && (is_elementwise(maker()->op) || is_reshaping(maker()->op)))
      chain.push_back(maker()->inputs[0]);
    if (maker() == nullptr || maker()->op != OpId::MatMul || graph[maker()->inputs[1]].role == Role::Weight) continue;
    for (const TensorId id : chain) graph[id].dtype = DType::Float32;
  }
}

void mix(Graph& graph, DType half) {
  for (Tensor& tensor : graph.tensors) {
    const bool keeps_storage = tensor.frozen && is_half(tensor.dtype);
    if (!is_float(tensor.dtype) || keeps_storage) continue;
    tensor.dtype = tensor.origin == Origin::Computed ? half : DType::Float32;
  }
  if (habits_of(graph).from_keras) widen_scores(graph);
  // Other casts lie inside the loops that read them.
  std::vector<TensorId> copies(graph.tensors.size(), TensorId::None);
  Rewriter rewriter(graph);
  rewriter.rebuild([&](Node& node, int) {
    for (TensorId& id : node.inputs) {
      if (!is_library_call(node) || id == TensorId::None || graph[id].dtype != DType::Float32) continue;
      if (copies[index_of(id)] == TensorId::None) {
        Tensor copy = derived_from(graph[id], " (half)");
        copy.dtype = half;
        copies[index_of(id)] = rewriter.emit(node, OpId::Cast, {id}, std::move(copy));
      }
      id = copies[index_of(id)];
    }
    // A reshape cannot change a type, and an input that is only reshaped has not met a layer yet.
    if (is_reshaping(node.op) && node.output(0) != TensorId::None)
      graph[node.outputs[0]].dtype = graph[node.inputs[0]].dtype;
    rewriter.emit(std::move(node));
  });
}

}  // namespace

Pass apply_policy(Precision precision, XlaTarget target) {
  if (precision != Precision::Amp) return convert_precision(precision);
  return {"policy", "the parameters that train",
          "results in 16 bits, and a Cast of each weight of a convolution or product",
          [target](Graph& graph) { mix(graph, target.half); }};
}

}  // namespace onnx_mem
