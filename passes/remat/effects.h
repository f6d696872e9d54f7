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

  // Of the spans from `first` to each of `lasts`, which rise. One sweep serves them all.
  [[nodiscard]] std::vector<Effect> of(int first, std::span<const int> lasts) const;
  [[nodiscard]] Bytes plain_peak(int first, int end) const;  // of the forward steps [first, end) and their gradients
  [[nodiscard]] Bytes optimizer_peak() const;
  [[nodiscard]] int forward_count() const { return static_cast<int>(gradient_step_.size()); }
  [[nodiscard]] double flops(int first, int stop) const { return flops_before_[stop + 1] - flops_before_[first]; }
  // The fewest FLOPs with which any scheme could bring the peak down to `budget`.
  [[nodiscard]] double least_flops(Bytes budget) const;

 private:
  // These are steps of the forward pass.
  struct Use {
    int last_read = 0;
    int first_saver = -1;  // -1: none
    int last_saver = -1;
  };
  // What happens to a buffer at a step.
  struct Change {
    enum class Kind : std::uint8_t { Born, Read, FirstSaved, LastSaved, Unused };
    int step = 0;
    int buffer = 0;
    Kind kind = Kind::Born;
  };
  class Sweep;

  void list_changes();
  [[nodiscard]] Bytes highest(int begin, int end) const;  // of the timeline; 0 for no steps

  const Graph* graph_;
  Buffers buffers_;
  Timeline timeline_;
  std::vector<Bytes> highest_in_stretch_;
  std::vector<Bytes> born_bytes_;  // by step
  std::vector<Use> uses_;
  std::vector<Change> changes_;     // by step
  std::vector<int> gradient_step_;  // of each forward step that saves anything, else -1
  std::vector<int> backward_from_;  // the first step of the backward pass that belongs to this one or an earlier one
  std::vector<double> flops_before_;
  int optimizer_from_ = 0;
  std::vector<std::pair<double, Bytes>> droppable_;  // FLOPs a byte, and bytes, cheapest first
};

}  // namespace onnx_mem
