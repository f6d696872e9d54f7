#include "passes/training/checkpoint.h"

#include <algorithm>

namespace onnx_mem {

int last_recomputed(const Graph& graph, int last_saver) {
  const Node& node = graph.nodes[last_saver];
  return std::ranges::find_first_of(node.saved, node.outputs) != node.saved.end() ? last_saver : last_saver - 1;
}

Checkpoint::Checkpoint(Graph& graph, const Wiring& wiring, int first, int last, int stop)
    : wiring_(&wiring), first_(first) {
  for (int step = first; step <= last; ++step) {
    for (const TensorId id : graph.nodes[step].inputs) {
      if (id != TensorId::None && wiring.producer(id) < first && !graph[id].stored()) inputs_.push_back(id);
    }
  }
  std::ranges::sort(inputs_);
  inputs_.erase(std::unique(inputs_.begin(), inputs_.end()), inputs_.end());

  TensorIds locals;  // variables that the code after the stop would have read
  for (int step = first; step <= stop; ++step) {
    Node node = graph.nodes[step];
    node.phase = Phase::Recompute;
    node.forward_step = step;
    erase_where(node.held, [&](TensorId id) { return recomputed(id) == id; });
    for (TensorIds* ids : {&node.inputs, &node.held})
      std::ranges::transform(*ids, ids->begin(), [&](TensorId id) { return recomputed(id); });
    copied_.emplace_back(node.outputs, static_cast<TensorId>(graph.tensors.size()));
    for (TensorId& id : node.outputs) {
      Tensor copy = graph[id];
      copy.name = copy.name.suffixed(" (recomputed)");
      copy.view_of = recomputed(copy.view_of);
      const auto readers = wiring.readers(id);
      const bool read_later = wiring.is_output(id) || (!readers.empty() && readers.back() > stop);
      id = graph.add(std::move(copy));
      if (read_later && step < stop) locals.push_back(id);
    }
    if (step == stop) node.held.insert(node.held.end(), locals.begin(), locals.end());
    graph.nodes.push_back(std::move(node));
  }
}

void Checkpoint::keep(const TensorIds& more) {
  inputs_.insert(inputs_.end(), more.begin(), more.end());
  keeps_to_end_ = true;
}

TensorId Checkpoint::recomputed(TensorId id) const {
  const int offset = id == TensorId::None ? -1 : wiring_->producer(id) - first_;
  if (offset < 0 || offset >= std::ssize(copied_)) return id;
  const auto& [results, first_copy] = copied_[offset];
  return static_cast<TensorId>(index_of(first_copy) + (std::ranges::find(results, id) - results.begin()));
}

}  // namespace onnx_mem
