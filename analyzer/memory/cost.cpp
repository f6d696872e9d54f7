#include "analyzer/memory/cost.h"

#include <algorithm>

#include "analyzer/ir/einsum.h"
#include "analyzer/ir/operators.h"

namespace onnx_mem {
namespace {

bool only_moves(const Node& node) { return is_in(node.op, family::kMoving); }

double einsum_products(const Graph& graph, const Node& node) {
  const Strings terms = Equation(node).operands;
  std::map<char, std::int64_t> sizes;
  for (std::size_t slot = 0; slot < terms.size() && node.input(slot) != TensorId::None; ++slot) {
    const Shape& shape = graph[node.inputs[slot]].shape;
    const std::string_view term = terms[slot];
    for (std::size_t back = 1; back <= std::min(term.size(), shape.size()); ++back)
      sizes[term[term.size() - back]] = shape[shape.size() - back];
  }
  double products = 1;
  for (const auto& [letter, size] : sizes) products *= static_cast<double>(size);
  return products;
}

}  // namespace

double flops_of(const Graph& graph, const Node& node) {
  if (only_moves(node)) return 0;
  const auto first = std::ranges::find_if(node.outputs, [](TensorId id) { return id != TensorId::None; });
  if (first == node.outputs.end()) return 0;
  const auto results = static_cast<double>(graph[*first].count());
  const auto operand = [&](std::size_t slot) -> const Shape& {
    static const Shape kNone{1};
    return node.input(slot) != TensorId::None && graph[node.inputs[slot]].rank() > 0 ? graph[node.inputs[slot]].shape
                                                                                     : kNone;
  };
  const auto count = [](std::span<const std::int64_t> shape) { return static_cast<double>(element_count(shape)); };
  if (is_convolution(node.op)) {
    const double per_element = count(std::span(operand(node.op == OpId::QLinearConv ? 3 : 1)).subspan(1));
    return 2 * per_element * (node.op == OpId::ConvTranspose ? count(operand(0)) : results);
  }
  if (is_matrix_product(node.op))
    return 2 * results *
           static_cast<double>(node.attributes.integer("transA") != 0 ? operand(0).front() : operand(0).back());
  if (node.op == OpId::Einsum) return 2 * einsum_products(graph, node);
  if (is_recurrent(node.op) && node.hints) {
    double weights = 0;
    for (std::size_t slot = 3; slot < node.inputs.size(); ++slot) weights += count(operand(slot));  // after the states
    return 2 * weights * count(std::span(operand(0)).first(2));
  }
  if (is_recurrent(node.op))
    return 2 * (count(operand(1)) + count(operand(2))) * count(std::span(operand(0)).first(operand(0).size() - 1));
  if (is_in(node.op, family::kAttention)) {
    const Shape& value = operand(2);
    const std::int64_t keys =
        value.size() > 2 ? value[value.size() - 2] : operand(0)[std::min<std::size_t>(1, operand(0).size() - 1)];
    return 2 * static_cast<double>(keys) * (count(operand(0)) + results);
  }
  return is_reduction(node.op) ? count(operand(0)) : results;
}

double flops_of(const Graph& graph) {
  double total = 0;
  for (const Node& node : graph.nodes) total += node.phase == Phase::Forward ? flops_of(graph, node) : 0;
  return total;
}

Bytes bytes_moved(const Graph& graph, const Node& node) {
  Bytes written = 0;
  node.for_each_output(
      [&](TensorId id) { written += graph[id].view_of != TensorId::None && only_moves(node) ? 0 : graph[id].bytes(); });
  Bytes read = 0;
  for (const TensorId id : node.inputs) read += id != TensorId::None && written > 0 ? graph[id].bytes() : 0;
  return read + written;
}

}  // namespace onnx_mem
