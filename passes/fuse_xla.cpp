#include <algorithm>
#include <unordered_map>

#include "analyzer/ir/operators.h"
#include "analyzer/ir/text.h"
#include "passes/fuse.h"

namespace onnx_mem {
namespace {

// A fusion does not take in more operands than this.
constexpr std::size_t kMostOperands = 24;
constexpr std::size_t kMostSummands = 64;

using Sources = std::unordered_map<TensorId, TensorIds>;

// The tensors, with each that `table` has replaced by what it is made from.
TensorIds expanded(const TensorIds& ids, const Sources& table) {
  TensorIds result;
  for (const TensorId id : ids) {
    const auto found = table.find(id);
    if (found == table.end()) result.push_back(id);
    if (found != table.end()) result.insert(result.end(), found->second.begin(), found->second.end());
  }
  std::ranges::sort(result);
  result.erase(std::ranges::unique(result).begin(), result.end());
  return result;
}

// How many tensors of about its own size a node's result may be recomputed from, instead of being stored.
// With one, a chain of activations fuses and a residual sum is stored. A gradient also needs the forward tensor.
std::int64_t fused_sources(const Node& node) {
  const bool backward = node.op.ends_with("Backward");
  const std::string_view op = std::string_view(node.op).substr(0, node.op.size() - (backward ? 8 : 0));
  if (node.op == "AddBackward" && node.outputs.size() == 1 && node.inputs.size() == 2) return 0;
  if (is_elementwise(op) || one_of(op, {"Copy", "Pad"})) return backward ? 2 : 1;
  if (backward) return is_reduction(op) ? 1 : 0;
  return is_normalization(op) || op == "Softmax" || op == "LogSoftmax" ? 1 : 0;
}

}  // namespace

Graph fuse_as_xla(Graph graph) {
  for (Node& node : graph.nodes) {
    if (node.phase == Phase::Forward || node.phase == Phase::Loss || node.phase == Phase::Recompute)
      node.held.clear();  // no Python variables
  }
  const Wiring wiring(graph);
  std::vector<bool> stored(graph.tensors.size());
  for (const TensorId id : graph.outputs) stored[index_of(graph.storage_of(id))] = true;
  for (const Node& node : graph.nodes) {
    if (node.phase == Phase::Optimizer)
      node.for_each_read([&](TensorId id) { stored[index_of(graph.storage_of(id))] = true; });
  }
  Sources sources_of;  // of the tensors that are never stored
  Ints counts;         // weights are always there, so they count for nothing
  for (const Tensor& tensor : graph.tensors) counts.push_back(tensor.stored() ? 0 : tensor.count());
  // A checkpoint keeps its input precisely so that the summands can go.
  const bool checkpointed = std::ranges::count(graph.nodes, Phase::Recompute, &Node::phase) > 0;
  Sources summands_of;  // of the residual sums that the backward pass adds up again
  for (Node& node : graph.nodes) {
    TensorIds sources;
    node.for_each_read([&](TensorId id) { sources.push_back(graph.storage_of(id)); });
    sources = expanded(sources, sources_of);
    node.held = node.phase == Phase::Backward ? expanded(sources, summands_of) : sources;
    const std::int64_t allowed = fused_sources(node);
    node.inputs.clear();
    const TensorId first = node.outputs.empty() ? TensorId::None : node.outputs.front();
    std::erase_if(node.outputs, [&](TensorId id) {
      if (id == TensorId::None || graph[id].view_of != TensorId::None) return true;
      if (stored[index_of(id)] || (allowed == 0 && node.op != "MaxPool" && node.phase != Phase::Optimizer))
        return false;
      // Temporaries vanish, and a pool's gradient finds its maxima again instead of keeping indices.
      const bool indices = node.op == "MaxPool" && id != first;
      const auto large = std::ranges::count_if(
          sources, [&](TensorId source) { return 4 * counts[index_of(source)] > counts[index_of(id)]; });
      const bool is_result = id == first || node.phase == Phase::Backward;
      const bool temporary = wiring.readers(id).empty() && node.phase != Phase::Forward &&
                             node.phase != Phase::Recompute && (allowed > 0 || node.phase == Phase::Optimizer);
      const bool shrinks = std::ranges::any_of(
          sources, [&](TensorId source) { return counts[index_of(source)] > 4 * counts[index_of(id)]; });
      const bool fused = indices || temporary ||
                         (is_result && allowed > 0 && large <= allowed && !shrinks && sources.size() <= kMostOperands);
      if (fused) sources_of[id] = sources;
      if (!fused && node.op == "Add" && !checkpointed) {
        if (TensorIds summands = expanded(sources, summands_of); summands.size() <= kMostSummands)
          summands_of[id] = std::move(summands);
      }
      return fused;
    });
  }
  return graph;
}

}  // namespace onnx_mem
