#include "analyzer/ir/graph.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>

namespace onnx_mem {

bool Graph::is_inside(ModuleId inner, ModuleId outer) const {
  while (inner != outer && inner != ModuleId::Root) inner = module(inner).parent;
  return inner == outer;
}

std::string_view name_of(Phase phase) {
  return std::array{"forward", "loss", "recompute", "backward", "optimizer"}[static_cast<std::size_t>(phase)];
}

std::string operator_name(const Node& node) {
  const OpId named = one_of(node.op, {OpId::Gradient, OpId::Stated}) ? node.underlying : node.op;
  std::string name = name_of(named).empty() ? node.foreign_op.text() : std::string(name_of(named));
  if (node.op == OpId::Gradient) return name + "Backward";
  // A name with a domain is already known not to be ONNX's.
  return node.op == OpId::Stated && name.find('.') == std::string::npos ? name + " (stated)" : name;
}

std::string describe(const Node& node) { return fmt::format("node `{}` ({})", node.name, operator_name(node)); }

Wiring::Wiring(const Graph& graph)
    : producers_(graph.tensors.size(), -1), first_reader_(graph.tensors.size() + 1), outputs_(graph.tensors.size()) {
  // Nodes are large, so they are walked once.
  std::vector<std::pair<TensorId, int>> reads;
  reads.reserve(3 * graph.nodes.size());
  for (int step = static_cast<int>(graph.nodes.size()) - 1; step >= 0; --step) {
    graph.nodes[step].for_each_read([&](TensorId id) {
      ++first_reader_[index_of(id)];
      reads.emplace_back(id, step);
    });
    graph.nodes[step].for_each_output([&](TensorId id) { producers_[index_of(id)] = step; });
  }
  std::partial_sum(first_reader_.begin(), first_reader_.end(), first_reader_.begin());
  readers_.resize(reads.size());
  for (const auto& [id, step] : reads) readers_[--first_reader_[index_of(id)]] = step;
  for (const TensorId id : graph.outputs) outputs_[index_of(id)] = true;
}

int Wiring::sole_reader(TensorId id) const {
  const auto steps = readers(id);
  return !steps.empty() && steps.front() == steps.back() && !is_output(id) ? steps.front() : -1;
}

Graph copy_with_room(const Graph& graph) {
  Graph copy;
  copy.tensors.reserve(graph.tensors.size() + (graph.tensors.size() / 4));
  copy = graph;
  return copy;
}

}  // namespace onnx_mem
