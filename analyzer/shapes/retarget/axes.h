#pragma once

#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "analyzer/ir/graph.h"

namespace onnx_mem {

// A size in the export, and what it is now.
struct Change {
  std::int64_t from = 1;
  std::int64_t to = 1;
  bool batch = false;
  bool counts_windows = false;
  // Of a side of a map: the other side in the export, and whether that one comes first.
  std::int64_t other_side = 0;
  bool is_width = false;
  bool is_merged = false;  // it shares its axis with the factor before it

  [[nodiscard]] bool varies() const { return from != to; }
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> sizes() const { return {from, to}; }
};

// An axis whose size differs from the export's.
struct TrackedAxis {
  std::vector<Change> factors;  // what was merged into it, major first: batch x height x width
  std::vector<Change> cuts;     // where the parts that were concatenated into it meet

  [[nodiscard]] bool is_batch() const { return factors.size() == 1 && factors.front().batch; }
};
using SharedAxis = std::shared_ptr<const TrackedAxis>;

// The model at both sizes, side by side, and what is known of every axis that differs.
class AxisTracker {
 public:
  AxisTracker(const Graph& exported, const Graph& graph) : exported_(&exported), graph_(&graph) {}

  // For a subgraph, which sees what is known outside it.
  AxisTracker(const Graph& exported, const AxisTracker& outer)
      : exported_(&exported), graph_(outer.graph_), known_(outer.known_) {}

  [[nodiscard]] const Shape& old_input(int step, std::size_t slot) const {
    return (*exported_)[exported_->nodes[step].inputs[slot]].shape;
  }
  [[nodiscard]] const Shape& old_output(int step) const {
    return (*exported_)[exported_->nodes[step].outputs[0]].shape;
  }
  [[nodiscard]] const TrackedAxis* axis(TensorId id, std::size_t index) const;  // null: unchanged
  // The factors of an input's axis; an unchanged axis is one factor.
  [[nodiscard]] std::vector<Change> factors(int step, std::size_t slot, std::size_t index) const;
  // What the latest axis of this exported size became. Batch axes are left out: too many things are 1.
  [[nodiscard]] std::optional<std::int64_t> became(std::int64_t from) const;
  // The same for a pair of neighbouring axes, such as the height and width of a feature map.
  [[nodiscard]] std::optional<Shape> became(std::int64_t height, std::int64_t width) const;

  [[nodiscard]] Change batch() const { return known_->batch ? known_->batch->factors.front() : Change(); }

  void start(TensorId input, std::optional<std::size_t> batch_axis);
  // For a tensor that is the same as another, or a slice of it: a subgraph's input.
  void pass_on(const TensorIds& sources, TensorId id);
  // Follows the axes through a node that has just been sized. A reshape passes the factors of its result.
  void follow(int step, const std::vector<std::vector<Change>>& reshaped);

 private:
  struct Memory {
    std::unordered_map<TensorId, std::vector<SharedAxis>> axes;
    std::map<std::pair<std::int64_t, std::int64_t>, SharedAxis> by_sizes;
    std::map<std::int64_t, std::int64_t> by_old_size;
    std::map<std::pair<std::int64_t, std::int64_t>, Shape> planes;
    SharedAxis batch;
    bool has_rearranged = false;
  };

  [[nodiscard]] SharedAxis inherited(const TensorIds& sources, std::size_t from_end, Change change) const;
  [[nodiscard]] std::vector<SharedAxis> in_order(TensorId source, TensorId result) const;
  [[nodiscard]] SharedAxis rearranged(const Node& node, const Shape& result, std::size_t index) const;
  [[nodiscard]] SharedAxis derived(int step, TensorId result, std::size_t index) const;
  [[nodiscard]] SharedAxis concatenated(int step, std::size_t index, const SharedAxis& whole) const;
  void record(TensorId id, std::vector<SharedAxis> axes);

  const Graph* exported_;
  const Graph* graph_;
  std::shared_ptr<Memory> known_ = std::make_shared<Memory>();
};

}  // namespace onnx_mem
