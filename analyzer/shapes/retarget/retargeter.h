#pragma once

#include "analyzer/shapes/inputs.h"
#include "analyzer/shapes/retarget/guesses.h"
#include "analyzer/shapes/retarget/patcher.h"
#include "analyzer/shapes/retarget/regroup.h"

namespace onnx_mem {

constexpr std::string_view kUnrolledLoop =
    "it belongs to a loop that was unrolled at export, so at this size the model has other nodes";

// Walks the graph beside its export. Before each node is sized, the rule for its operator patches its constants.
class Retargeter {
 public:
  Retargeter(const Graph& exported, Graph& graph, const SizeRequest& request, Guesses& guesses)
      : exported_(&exported),
        graph_(&graph),
        request_(&request),
        guesses_(&guesses),
        evaluator_(graph, request),
        axes_(exported, graph),
        patcher_(exported, graph, evaluator_, axes_) {}

  void run(const BoundInputs& inputs);

 private:
  // For a subgraph, whose nodes stand in for those of both graphs meanwhile.
  Retargeter(Graph& exported, const Retargeter& outer);
  void walk();

  [[nodiscard]] Node& node() const { return graph_->nodes[step_]; }
  [[nodiscard]] Op op() const { return evaluator_.op(node()); }
  [[nodiscard]] const Shape& old(std::size_t slot) const { return axes_.old_input(step_, slot); }
  [[nodiscard]] const Shape& old_result() const { return axes_.old_output(step_); }
  [[nodiscard]] bool resized(std::size_t slot) const { return op().has(slot) && old(slot) != op().shape(slot); }

  [[nodiscard]] bool comparable() const;
  [[nodiscard]] bool computes_as_exported() const;
  [[nodiscard]] Ints old_operand(std::size_t slot, std::string_view attribute) const;
  void replace(std::size_t slot, const std::string& attribute, const Ints& values);
  void follow(std::size_t slot, std::size_t axis, Change change);
  [[nodiscard]] Change change_of(std::size_t slot, std::size_t axis) const {
    return {old(slot)[axis], op().shape(slot)[axis]};
  }

  void require_stated_size_follows() const;
  void adapt();

  // reshapes.cpp
  [[nodiscard]] ReshapeHints reshape_hints() const;
  [[nodiscard]] AxisUse use_of_result(std::size_t axis) const;
  bool unflatten_batch();
  void adapt_reshape();
  void reshape_by_sizes();
  void adapt_expand();
  [[nodiscard]] bool fills_table() const;
  [[nodiscard]] bool is_read_at_shared_positions() const;
  void expand_units(const Ints& before, Ints& target) const;

  // windows.cpp
  void adapt_resize();
  [[nodiscard]] Ints recomputed_pads(const Node& window, Ints pads, std::size_t first_axis) const;
  void adapt_pad();
  bool pad_to_multiple(Change padded, std::int64_t window);
  [[nodiscard]] std::int64_t upsampling_before(int pad, std::size_t axis) const;
  void pad_to_match();
  void adapt_groups();
  void adapt_window();
  void adapt_stated_output();

  // operands.cpp
  void adapt_operands(std::size_t skipped_last, std::int64_t skipped_axis, bool ones_must_agree);
  void note_leading_one();
  void require_units_agree() const;
  void adapt_matmul();
  void adapt_einsum();
  void adapt_companions();

  // positions.cpp
  struct Padding;
  [[nodiscard]] const Padding* padding_cut_at(std::int64_t position, std::size_t axis) const;
  [[nodiscard]] std::int64_t moved(std::int64_t position, std::size_t axis) const;
  void adapt_slice();
  void adapt_split();
  bool adapt_index_grid(std::size_t first_axis, std::size_t axis_count, std::size_t trailing);
  [[nodiscard]] bool is_filled_like_input(std::size_t slot) const;
  bool adapt_gathered_windows(std::size_t axis);
  void adapt_gather();

  // unrolled.cpp
  void require_no_unrolled_loop() const;
  bool adapt_unfolding();
  void restack_windows();

  // bodies.cpp
  void adapt_trips();
  void adapt_body(Body& body);

  // The windows that a Concat stacks, of which there are now more or fewer.
  struct Unfolding {
    std::vector<std::vector<int>> chains;  // the steps that cut each exported window
    std::size_t count;
  };

  struct Padding {
    int step;
    std::size_t axis;
    Change unpadded;
    Change padded;
  };

  const Graph* exported_;
  Graph* graph_;
  const SizeRequest* request_;
  Guesses* guesses_;
  std::shared_ptr<Graph> exported_copy_;  // made for the first subgraph
  Evaluator evaluator_;
  AxisTracker axes_;
  Patcher patcher_;
  int step_ = 0;
  Change batch_;
  bool has_single_step_ = false;
  bool streams_ = false;                 // that axis is time, and not the side of an image of one pixel
  bool joins_batch_ = false;             // a Reshape has moved it into the batch, as streaming models do with frames
  std::map<int, Unfolding> unfoldings_;  // by the Concat's step
  bool broadcasts_over_batch_ = false;
  bool places_grown_side_ = false;
  std::vector<std::vector<Change>> reshaped_;
  std::vector<Padding> pads_;  // at the end of an axis, the latest last
};

}  // namespace onnx_mem
