#pragma once

#include "passes/training/training.h"

namespace onnx_mem {

// torch.utils.checkpoint stops recomputing once the last saved tensor is back. A node that saves only its inputs has
// them before it runs, so it does not run again.
int last_recomputed(const Graph& graph, int last_saver);

// One checkpointed segment during the backward pass.
class Checkpoint {
 public:
  // Appends the recomputation of the steps from `first` to `stop`.
  Checkpoint(Graph& graph, const Wiring& wiring, int first, int last, int stop);

  [[nodiscard]] int first() const { return first_; }
  [[nodiscard]] TensorId recomputed(TensorId id) const;
  // What lives at least until a node's gradient. The inputs do until the last of the saved tensors has been used.
  [[nodiscard]] TensorIds kept_by(const Node& node) const {
    return node.saved.empty() && !keeps_to_end_ ? TensorIds() : inputs_;
  }
  void keep(const TensorIds& more);  // these and the inputs, until the last gradient

 private:
  const Wiring* wiring_;  // of the forward pass
  int first_;
  // For each step that ran again: its results, and the first of their copies, which follow each other.
  std::vector<std::pair<TensorIds, TensorId>> copied_;
  TensorIds inputs_;
  bool keeps_to_end_ = false;
};

}  // namespace onnx_mem
