#pragma once

#include <unordered_map>

#include "passes/training/training.h"

namespace onnx_mem {

// torch.utils.checkpoint stops recomputing once the last saved tensor is back. A node that saves only its inputs has
// them before it runs, so it does not run again.
int last_recomputed(const Graph& graph, int last_saver);

// One checkpointed segment during the backward pass.
class Checkpoint {
 public:
  // Appends the recomputation of the steps from `first`, as far as `last_saver` needs it.
  Checkpoint(Graph& graph, const std::vector<int>& last_forward_read, int first, int last, int last_saver);

  [[nodiscard]] int first() const { return first_; }
  [[nodiscard]] TensorId recomputed(TensorId id) const;
  // The checkpoint keeps these until the last of its saved tensors has been used.
  [[nodiscard]] const TensorIds& inputs() const { return inputs_; }

 private:
  int first_;
  std::unordered_map<TensorId, TensorId> copies_;
  TensorIds inputs_;
};

}  // namespace onnx_mem
