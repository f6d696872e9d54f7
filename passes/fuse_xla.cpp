#include <algorithm>
#include <optional>

#include "analyzer/ir/operators.h"
#include "analyzer/ir/text.h"
#include "passes/fuse.h"

namespace onnx_mem {
namespace {

// A fusion does not take in more operands than this.
constexpr std::size_t kMostOperands = 24;
constexpr std::size_t kMostSummands = 64;

using Sources = std::vector<std::optional<TensorIds>>;  // by tensor

// The tensors, with each that `table` has replaced by what it is made from.
TensorIds expanded(const TensorIds& ids, const Sources& table) {
  TensorIds result;
  for (const TensorId id : ids) {
    if (const auto& parts = table[index_of(id)]) {
      result.insert(result.end(), parts->begin(), parts->end());
    } else {
      result.push_back(id);
    }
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

class Fuser {
 public:
  explicit Fuser(Graph& graph)
      : graph_(&graph),
        wiring_(graph),
        checkpointed_(std::ranges::count(graph.nodes, Phase::Recompute, &Node::phase) > 0),
        leaves_step_(graph.tensors.size()),
        sources_of_(graph.tensors.size()),
        summands_of_(graph.tensors.size()) {
    const auto keep = [&](TensorId id) { leaves_step_[index_of(graph.storage_of(id))] = true; };
    std::ranges::for_each(graph.outputs, keep);
    for (const Node& node : graph.nodes) {
      if (node.phase == Phase::Optimizer) node.for_each_read(keep);
    }
  }

  // Leaves each node holding the stored tensors that it is computed from, and writing only what is stored.
  void run() {
    for (Node& node : graph_->nodes) {
      TensorIds sources;
      node.for_each_read([&](TensorId id) { sources.push_back(graph_->storage_of(id)); });
      sources = expanded(sources, sources_of_);
      const std::int64_t allowed = fused_sources(node);
      TensorIds written;
      node.for_each_output([&](TensorId id) {
        if ((*graph_)[id].view_of != TensorId::None) return;
        if (leaves_step_[index_of(id)]) {
          written.push_back(id);
        } else if (!vanishes(node, id, sources, allowed)) {
          written.push_back(id);
          note_sum(node, id, sources);
        } else if (node.phase != Phase::Optimizer) {
          sources_of_[index_of(id)] = sources;
        }
      });
      node.held = node.phase == Phase::Backward ? expanded(sources, summands_of_) : std::move(sources);
      node.inputs.clear();
      node.outputs = std::move(written);
    }
  }

 private:
  // Weights are always there, so they count for nothing.
  [[nodiscard]] std::int64_t count_of(TensorId id) const { return (*graph_)[id].stored() ? 0 : (*graph_)[id].count(); }

  [[nodiscard]] bool vanishes(const Node& node, TensorId id, const TensorIds& sources, std::int64_t allowed) const {
    const bool further = id != node.outputs.front();
    // A pool's gradient finds its maxima again instead of keeping indices.
    if (node.op == "MaxPool" && further) return true;
    const bool temporary =
        wiring_.readers(id).empty() && node.phase != Phase::Forward && node.phase != Phase::Recompute;
    if (allowed == 0) return temporary && node.phase == Phase::Optimizer;
    if (temporary) return true;
    return (!further || node.phase == Phase::Backward) && is_cheaper_to_recompute(id, sources, allowed);
  }

  [[nodiscard]] bool is_cheaper_to_recompute(TensorId id, const TensorIds& sources, std::int64_t allowed) const {
    if (sources.size() > kMostOperands) return false;
    const std::int64_t own = count_of(id);
    std::int64_t large = 0;
    for (const TensorId source : sources) {
      const std::int64_t count = count_of(source);
      if (count > 4 * own) return false;
      large += 4 * count > own ? 1 : 0;
    }
    return large <= allowed;
  }

  // The backward pass adds a residual sum up again, unless a checkpoint keeps it precisely so that its summands can go.
  void note_sum(const Node& node, TensorId id, const TensorIds& sources) {
    if (node.op != "Add" || checkpointed_) return;
    if (TensorIds summands = expanded(sources, summands_of_); summands.size() <= kMostSummands)
      summands_of_[index_of(id)] = std::move(summands);
  }

  Graph* graph_;
  Wiring wiring_;
  bool checkpointed_;
  std::vector<bool> leaves_step_;  // outputs, and what the optimizer reads
  Sources sources_of_;             // of the tensors that are never stored
  Sources summands_of_;
};

}  // namespace

Graph fuse_as_xla(Graph graph) {
  for (Node& node : graph.nodes) {
    if (node.phase < Phase::Backward) node.held.clear();  // no Python variables
  }
  Fuser(graph).run();
  return graph;
}

}  // namespace onnx_mem
