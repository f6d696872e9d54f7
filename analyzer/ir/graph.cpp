#include "analyzer/ir/graph.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <ranges>

namespace onnx_mem {

TensorId Graph::add(Tensor tensor) {
  tensors.push_back(std::move(tensor));
  return static_cast<TensorId>(tensors.size() - 1);
}

TensorId Graph::storage_of(TensorId id) const {
  while ((*this)[id].view_of != TensorId::None) id = (*this)[id].view_of;
  return id;
}

bool Graph::is_inside(ModuleId inner, ModuleId outer) const {
  while (inner != outer && inner != ModuleId::Root) inner = module(inner).parent;
  return inner == outer;
}

void Graph::assume(std::string assumption) {
  if (std::ranges::find(assumptions, assumption) == assumptions.end()) assumptions.push_back(std::move(assumption));
}

void Graph::assume_of_node(std::string assumption) {
  constexpr std::size_t kListed = 50;
  const bool listed = assumptions.size() < kListed || std::ranges::find(assumptions, assumption) != assumptions.end();
  assume(listed ? std::move(assumption) : "there are more assumptions about single nodes than are listed");
}

std::string_view name_of(Phase phase) {
  return std::array{"forward", "loss", "recompute", "backward", "optimizer"}[static_cast<std::size_t>(phase)];
}

std::string describe(const Node& node) { return fmt::format("node `{}` ({})", node.name, node.op); }

Wiring::Wiring(const Graph& graph)
    : producers_(graph.tensors.size(), -1), first_reader_(graph.tensors.size() + 1), outputs_(graph.tensors.size()) {
  for (const Node& node : graph.nodes) node.for_each_read([&](TensorId id) { ++first_reader_[index_of(id)]; });
  std::partial_sum(first_reader_.begin(), first_reader_.end(), first_reader_.begin());
  readers_.resize(first_reader_.back());
  for (int step = static_cast<int>(graph.nodes.size()) - 1; step >= 0; --step) {
    graph.nodes[step].for_each_read([&](TensorId id) { readers_[--first_reader_[index_of(id)]] = step; });
    graph.nodes[step].for_each_output([&](TensorId id) { producers_[index_of(id)] = step; });
  }
  for (const TensorId id : graph.outputs) outputs_[index_of(id)] = true;
}

int Wiring::producer(TensorId id) const { return index_of(id) < producers_.size() ? producers_[index_of(id)] : -1; }

std::span<const int> Wiring::readers(TensorId id) const {
  const std::size_t index = index_of(id);
  if (index >= producers_.size()) return {};
  return std::span(readers_).subspan(first_reader_[index], first_reader_[index + 1] - first_reader_[index]);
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

void remove_dead_nodes(Graph& graph) {
  std::vector<bool> needed(graph.tensors.size());
  for (const TensorId id : graph.outputs) needed[index_of(id)] = true;
  for (Node& node : std::views::reverse(graph.nodes)) {
    bool used = false;
    node.for_each_output([&](TensorId id) { used = used || needed[index_of(id)]; });
    if (!used) node.op.clear();
    if (!node.op.empty()) node.for_each_read([&](TensorId id) { needed[index_of(id)] = true; });
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.op.empty(); });
}

}  // namespace onnx_mem
