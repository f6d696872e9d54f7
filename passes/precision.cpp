#include "passes/precision.h"

#include <algorithm>

#include "analyzer/ir/operators.h"
#include "analyzer/ir/text.h"

namespace onnx_mem {
namespace {

constexpr std::int64_t kInt4Group = 32;

bool has_narrow_kernel(const Node& node) { return is_convolution(node.op) || is_matrix_product(node.op); }

// These only select or move values, so they pass a quantized tensor on as it is.
bool passes_through(const Node& node) {
  return is_reshaping(node.op) ||
         one_of(node.op, {"Relu", "Clip", "MaxPool", "Transpose", "Concat", "Slice", "Split", "Pad"});
}

void quantize_weights(Graph& graph, DType narrow) {
  for (Node& node : graph.nodes) {
    const TensorId id = node.input(node.op == "Gather" ? 0 : 1);
    if ((!has_narrow_kernel(node) && node.op != "Gather") || id == TensorId::None) continue;
    Tensor& weight = graph[id];
    if (weight.role != Role::Weight || !is_float(weight.dtype) || weight.rank() < 2) continue;
    weight.dtype = narrow;
    const std::int64_t channels = node.op == "MatMul" ? weight.shape.back() : weight.shape.front();
    const std::int64_t scales = narrow == DType::Int4 ? ceil_div(weight.count(), kInt4Group) : channels;
    node.held.push_back(
        graph.add(byte_block(weight.name.suffixed(" (scales)"), size_of(DType::Float16, Shape{scales}), Role::Weight)));
  }
}

// An activation is narrow only where a narrow kernel made it and all that read it take it so.
void quantize_activations(Graph& graph, DType narrow) {
  const Wiring wiring(graph);
  for (const Node& node : graph.nodes) {
    const bool from_narrow = node.input(0) != TensorId::None && graph[node.inputs[0]].dtype == narrow;
    node.for_each_output([&](TensorId id) {
      if (!is_float(graph[id].dtype) || graph[id].role == Role::Weight) return;
      const bool read_narrow = !wiring.is_output(id) && std::ranges::all_of(wiring.readers(id), [&](int step) {
        return has_narrow_kernel(graph.nodes[step]) || passes_through(graph.nodes[step]);
      });
      const bool feeds_kernels = !wiring.is_output(id) && std::ranges::all_of(wiring.readers(id), [&](int step) {
        return has_narrow_kernel(graph.nodes[step]);
      });
      const bool kept =
          is_reshaping(node.op)
              ? from_narrow
              : feeds_kernels || (read_narrow && (has_narrow_kernel(node) || (passes_through(node) && from_narrow)));
      if (kept) graph[id].dtype = narrow;
    });
  }
}

}  // namespace

Graph convert_precision(Graph graph, Precision precision) {
  if (precision == Precision::Native || precision == Precision::Amp) return graph;
  DType wide = DType::Float16;
  if (precision == Precision::Fp32) wide = DType::Float32;
  if (precision == Precision::Bf16) wide = DType::BFloat16;
  bool widened = false;
  for (Tensor& tensor : graph.tensors) {
    if (!is_float(tensor.dtype)) continue;
    widened = widened || bits_of(wide) > bits_of(tensor.dtype);
    tensor.dtype = wide;
  }
  // A loop's body is known only by its bytes: it is never assumed to shrink, and always to grow.
  for (const Node& node : graph.nodes) {
    if (widened && is_control_flow(node.op)) graph[node.outputs.back()].shape[0] *= 2;
  }
  if (precision == Precision::Int4) {
    quantize_weights(graph, DType::Int4);
    graph.assume("int4: weights of convolutions, products and embeddings, with a scale for every 32; the rest in fp16");
  } else if (precision == Precision::Int8 || precision == Precision::Fp8) {
    const DType narrow = precision == Precision::Int8 ? DType::Int8 : DType::Float8E4M3FN;
    quantize_weights(graph, narrow);
    quantize_activations(graph, narrow);
    graph.assume("8 bits for the weights and operands of convolutions and products; the rest in fp16");
  }
  return graph;
}

}  // namespace onnx_mem
