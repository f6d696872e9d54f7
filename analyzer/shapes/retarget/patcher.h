#pragma once

#include <map>
#include <set>

#include "analyzer/shapes/evaluator.h"
#include "analyzer/shapes/retarget/axes.h"

namespace onnx_mem {

// As frequencies times folded positions are, in a rotary embedding.
bool is_outer_product_of_constants(const Graph& graph, const Node& node);

// Rewrites the constants that nodes read. A constant is copied, never changed, as other nodes may share it.
class Patcher {
 public:
  Patcher(const Graph& exported, Graph& graph, const Evaluator& evaluator, const AxisTracker& axes)
      : graph_(&graph), evaluator_(&evaluator), axes_(&axes), wiring_(exported) {}

  [[nodiscard]] const Wiring& wiring() const { return wiring_; }
  // Replaces an operand that is an input in later opsets and an attribute in earlier ones.
  void set_operand(int step, std::size_t slot, const std::string& attribute, const Ints& values);
  void set_attribute(int step, const std::string& attribute, const Ints& values);
  // Makes one axis of a node's input `size` long, by patching the constants that it comes from.
  bool stretch(int step, std::size_t slot, std::size_t axis, std::int64_t size);
  // For an operand computed as floor(height x scale), floor(width x scale) from the export's sides: puts in the new
  // ones.
  bool rebase_plane(int step, std::size_t slot, Change height, Change width);
  // The first node that a patch has made stale since the last call, or `step` if none before it is.
  int take_rewind(int step);
  // Lists the changes among the graph's assumptions.
  void report();

 private:
  bool stretch_stored(int step, std::size_t slot, std::size_t axis, std::int64_t size);
  bool stretch_result(int step, TensorId result, std::size_t axis, std::int64_t size);
  bool stretch_aligned(int step, std::size_t operands, const Shape& shape, std::size_t axis, std::int64_t size);
  bool stretch_reshape(int step, Shape shape, std::size_t axis, std::int64_t size);
  bool stretch_concat(int step, std::size_t axis, std::int64_t size);
  bool stretch_slice(int step, std::size_t axis, std::int64_t size);
  bool stretch_generated(int step, Shape shape, std::size_t axis, std::int64_t size);
  bool stretch_scatter(int step, const Shape& shape, std::size_t axis, std::int64_t size);
  bool stretch_einsum(int step, const Shape& shape, std::size_t axis, std::int64_t size);
  void touch(int step);

  Graph* graph_;
  const Evaluator* evaluator_;
  const AxisTracker* axes_;
  Wiring wiring_;
  int rewind_ = INT32_MAX;
  int depth_ = 0;
  std::set<std::tuple<TensorId, std::size_t, std::int64_t>> stretched_;  // since the last rewind
  std::map<std::pair<TensorId, Shape>, TensorId> copies_;
  std::map<TensorId, TensorId> originals_;
  std::set<int> patched_;
};

}  // namespace onnx_mem
