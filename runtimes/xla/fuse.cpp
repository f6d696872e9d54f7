// Decides which results are stored. Every other is computed again by each kernel that needs it.
#include <algorithm>
#include <optional>

#include "runtimes/xla/fusion_rules.h"
#include "runtimes/xla/kernels.h"
#include "runtimes/xla/passes.h"

namespace onnx_mem {
namespace {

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
  if (result.size() < 2) return result;
  std::ranges::sort(result);
  result.erase(std::ranges::unique(result).begin(), result.end());
  return result;
}

// What leaves the step, crosses a checkpoint's barrier, or is a buffer that a kernel writes into.
std::vector<bool> find_pinned(const Graph& graph) {
  std::vector<bool> pinned(graph.tensors.size());
  std::vector<bool> recomputed(graph.tensors.size());
  const auto pin = [&](TensorId id) { pinned[index_of(graph.storage_of(id))] = true; };
  std::ranges::for_each(graph.outputs, pin);
  for (const Node& node : graph.nodes) {
    if (node.attributes.integer(kStored) != 0) node.for_each_output(pin);
    if (node.phase != Phase::Recompute) continue;
    node.for_each_read([&](TensorId id) {
      if (!recomputed[index_of(id)]) pin(id);
    });
    node.for_each_output([&](TensorId id) { recomputed[index_of(id)] = true; });
  }
  return pinned;
}

class Fuser {
 public:
  Fuser(Graph& graph, XlaTarget target)
      : graph_(&graph),
        wiring_(graph),
        pinned_(find_pinned(graph)),
        rules_(target.tpu ? tpu_fusion_rules(graph) : gpu_fusion_rules(graph, pinned_, target.cache)),
        sources_of_(graph.tensors.size()) {}

  // Leaves each node holding the stored tensors that it is computed from, and writing only what is stored.
  void run() {
    for (Node& node : graph_->nodes) {
      TensorIds sources;
      node.for_each_read([&](TensorId id) { sources.push_back(graph_->storage_of(id)); });
      sources = expanded(sources, sources_of_);
      TensorIds written;
      node.for_each_output([&](TensorId id) {
        if ((*graph_)[id].view_of != TensorId::None) return;
        if (!vanishes(node, id, sources)) {
          written.push_back(id);
        } else if (node.phase != Phase::Optimizer) {
          sources_of_[index_of(id)] = sources;
        }
      });
      node.held = std::move(sources);
      node.inputs.clear();
      node.outputs = std::move(written);
    }
  }

 private:
  [[nodiscard]] bool vanishes(const Node& node, TensorId id, const TensorIds& sources) {
    if (pinned_[index_of(id)]) return false;
    // The update of a donated weight is one loop, in place.
    if (node.phase == Phase::Optimizer) return true;
    if (!can_fuse(*graph_, node, id)) return false;
    const auto readers = wiring_.readers(id);
    if (readers.empty()) return true;
    // The optimizer takes a gradient in any type, but does not keep alive what it was made from.
    const bool is_final = graph_->nodes[readers.back()].phase == Phase::Optimizer;
    if (is_final) return node.underlying == OpId::Cast;
    return rules_->fuses(node, id, sources);
  }

  Graph* graph_;
  Wiring wiring_;
  std::vector<bool> pinned_;
  std::unique_ptr<FusionRules> rules_;
  Sources sources_of_;  // of the tensors that are never stored
};

}  // namespace

Pass fuse_as_xla(XlaTarget target) {
  return {"fuse", "the final order", "nodes that hold only stored sources, and write only what is stored",
          [target](Graph& graph) { Fuser(graph, target).run(); }, Stage::Compiled};
}

}  // namespace onnx_mem
