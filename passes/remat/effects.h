#pragma once

#include <vector>

#include "analyzer/memory/liveness.h"
#include "passes/remat/candidates.h"

namespace onnx_mem {

// What checkpointing one span does to the step, when nothing before it is checkpointed.
struct Effect {
  Bytes peak = 0;     // the most that is alive while the span runs, recomputes or is differentiated
  Bytes saving = 0;   // what is no longer alive between its forward and its backward pass
  Bytes orphans = 0;  // its inputs that only earlier nodes save: it keeps them alive if those are checkpointed
  int stop = -1;      // the last step that runs again; -1 if none does
};

// Reads effects off the timeline of the step without any checkpoint, so that no graph is built to weigh a span.
class Effects {
 public:
  explicit Effects(const Graph& step);

  [[nodiscard]] Effect of(int first, int last) const;
  [[nodiscard]] Bytes plain_peak(int first, int end) const;  // of the forward steps [first, end) and their gradients
  [[nodiscard]] Bytes optimizer_peak() const;
  [[nodiscard]] int forward_count() const { return static_cast<int>(gradient_step_.size()); }
  [[nodiscard]] double flops(int first, int stop) const { return flops_before_[stop + 1] - flops_before_[first]; }
  // The fewest FLOPs with which any scheme could bring the peak down to `budget`.
  [[nodiscard]] double least_flops(Bytes budget) const;

 private:
  struct Use {
    int last_read = 0;        // in the forward pass
    std::vector<int> savers;  // in order
  };
  [[nodiscard]] Bytes recompute_peak(int first, int stop, int last) const;

  const Graph* graph_;
  Buffers buffers_;
  Timeline timeline_;
  std::vector<Use> uses_;
  std::vector<std::vector<int>> born_;   // the buffers that each step allocates
  std::vector<std::vector<int>> reads_;  // the buffers that each forward step reads
  std::vector<int> gradient_step_;       // of each forward step that saves anything, else -1
  std::vector<int> backward_from_;  // the first step of the backward pass that belongs to this one or an earlier one
  std::vector<double> flops_before_;
  int optimizer_from_ = 0;
  std::vector<std::pair<double, Bytes>> droppable_;  // FLOPs a byte, and bytes, cheapest first
};

}  // namespace onnx_mem
