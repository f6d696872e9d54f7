#include "analyzer/shapes/retarget/retarget.h"

#include <algorithm>

#include "analyzer/ir/operators.h"
#include "analyzer/ir/text.h"
#include "analyzer/shapes/retarget/patcher.h"
#include "analyzer/shapes/retarget/regroup.h"
#include "analyzer/shapes/rules/rules.h"

namespace onnx_mem {
namespace {

// The total padding with which a window gives size / stride results, rounded up, as TensorFlow's "SAME" does.
std::int64_t same_padding(std::int64_t size, std::int64_t kernel, std::int64_t stride) {
  return std::max<std::int64_t>(((ceil_div(size, stride) - 1) * stride) + kernel - size, 0);
}

class Retargeter {
 public:
  Retargeter(const Graph& exported, Graph& graph, const SizeRequest& request)
      : exported_(&exported),
        graph_(&graph),
        evaluator_(graph, request),
        axes_(exported, graph),
        patcher_(exported, graph, evaluator_, axes_) {}

  void run(const BoundInputs& inputs) {
    for (std::size_t input = 0; input < graph_->inputs.size(); ++input) {
      const auto batch = std::ranges::find(inputs.batch_axes, input, &InputAxis::input);
      axes_.start(graph_->inputs[input], batch != inputs.batch_axes.end() ? std::optional(batch->axis) : std::nullopt);
      if (batch != inputs.batch_axes.end())
        batch_ = {(*exported_)[graph_->inputs[input]].shape[batch->axis], inputs.extent(*batch), true};
    }
    std::int64_t work = (64 * std::ssize(graph_->nodes)) + 1024;
    while (step_ < std::ssize(graph_->nodes)) {
      reshaped_.clear();
      try {
        op().require(--work > 0, "its constants have no consistent meaning at this size");
        if (comparable()) adapt();
      } catch (const UnknownValue&) {  // NOLINT(bugprone-empty-catch): evaluating the node reports it in full
      } catch (const SizeError& error) {
        throw SizeError(fmt::format("{}: {}", describe(node()), error.what()));
      }
      // A patch further up changes what this node reads, so everything from there is sized again.
      if (const int stale = patcher_.take_rewind(step_); stale < step_) {
        step_ = stale;
        continue;
      }
      evaluator_.evaluate(node());
      if (comparable()) axes_.follow(step_, reshaped_);
      ++step_;
    }
    patcher_.report();
    if (broadcasts_over_batch_)
      graph_->assume(
          "a constant with a leading 1 is taken to broadcast over the batch; the file cannot show if it was repeated");
  }

 private:
  [[nodiscard]] Node& node() const { return graph_->nodes[step_]; }
  [[nodiscard]] Op op() const { return evaluator_.op(node()); }
  [[nodiscard]] const Shape& old(std::size_t slot) const { return axes_.old_input(step_, slot); }
  [[nodiscard]] const Shape& old_result() const { return axes_.old_output(step_); }
  [[nodiscard]] bool resized(std::size_t slot) const { return op().has(slot) && old(slot) != op().shape(slot); }

  [[nodiscard]] bool comparable() const {
    for (std::size_t slot = 0; slot < node().inputs.size(); ++slot) {
      if (op().has(slot) && old(slot).size() != op().shape(slot).size()) return false;
    }
    return op().has(0) && op().wants(0);
  }

  // An operand as the export had it.
  [[nodiscard]] Ints old_operand(std::size_t slot, std::string_view attribute) const {
    const Node& original = exported_->nodes[step_];
    if (original.input(slot) == TensorId::None) return original.attributes.integers(attribute);
    const Tensor& operand = (*exported_)[original.inputs[slot]];
    if (!operand.values) throw UnknownValue("", original.inputs[slot]);
    Ints values;
    for (const long double value : *operand.values) values.push_back(checked_integer(value));
    return values;
  }

  void replace(std::size_t slot, const std::string& attribute, const Ints& values) {
    if (values != op().operand(slot, attribute)) patcher_.set_operand(step_, slot, attribute, values);
  }

  // Makes an input's axis follow a change, if it had that size in the export and has been left behind.
  void follow(std::size_t slot, std::size_t axis, Change change) {
    if (!op().has(slot) || axis >= old(slot).size() || old(slot)[axis] != change.from ||
        op().shape(slot)[axis] != change.from)
      return;
    if (change.varies()) patcher_.stretch(step_, slot, axis, change.to);
  }

  [[nodiscard]] Change change_of(std::size_t slot, std::size_t axis) const {
    return {old(slot)[axis], op().shape(slot)[axis]};
  }

  void adapt() {
    const std::string& name = node().op;
    if (!op().exact() && name != "Reshape") return;
    if (name == "Reshape" || name == "Flatten") adapt_reshape();
    if (is_broadcasting(name) && (node().opset >= 7 || node().attributes.integer("broadcast") == 0)) {
      adapt_operands(0, -1, false);
      note_leading_one();
    }
    if (name == "MatMul") adapt_matmul();
    if (name == "Concat")
      adapt_operands(0, static_cast<std::int64_t>(op().axis(node().attributes.integer("axis", 1), op().in(0).rank())),
                     true);
    if (name == "Expand" || name == "Tile") adapt_expand();
    if (name == "Resize" && op().has(3) && op().in(3).count() == op().in(0).rank()) adapt_resize();
    if (name == "Slice") adapt_slice();
    if (name == "Split") adapt_split();
    if (name == "Pad") adapt_pad();
    if (one_of(name, {"Conv", "MaxPool", "AveragePool"}) && resized(0)) adapt_window();
    if (name == "ConvTranspose" && resized(0)) adapt_stated_output();
    if (name == "Gather") adapt_gather();
    if (name == "GatherND" && node().attributes.integer("batch_dims") == 0)
      adapt_index_grid(0, static_cast<std::size_t>(op().dim(1, -1)), 1);
    // A padding mask, which positions are counted along, is made for each sample.
    if (name == "CumSum" && op().in(0).stored() && op().in(0).rank() == 3) follow(0, 0, batch_);
    adapt_companions();
  }

  [[nodiscard]] ReshapeHints reshape_hints() const {
    ReshapeHints hints{std::vector<bool>(old_result().size())};
    if (node().op == "Reshape") {
      const Ints before = old_operand(1, "shape");
      const Ints now = op().operand(1, "shape");
      for (std::size_t axis = 0; axis < std::min(before.size(), now.size()); ++axis)
        hints.open[axis] = now[axis] == -1 || now[axis] != before[axis];
    }
    const int reader = patcher_.wiring().sole_reader(node().outputs[0]);
    if (reader >= 0 && graph_->nodes[reader].op == "Transpose")
      hints.next_order = graph_->nodes[reader].attributes.integers("perm");
    return hints;
  }

  void adapt_reshape() {
    if (!resized(0)) return;
    std::vector<Change> factors;
    for (std::size_t axis = 0; axis < old(0).size(); ++axis)
      std::ranges::copy(axes_.factors(step_, 0, axis), std::back_inserter(factors));
    const auto regrouped = regroup(factors, old_result(), reshape_hints());
    if (node().op == "Flatten") {
      const std::int64_t axis = node().attributes.integer("axis", 1);
      const auto rows =
          std::span(op().shape(0))
              .first(axis < 0 ? op().axis(axis, op().in(0).rank()) : std::min<std::size_t>(axis, old(0).size()));
      if (regrouped && !regrouped->indivisible && regrouped->shape[0] == element_count(rows))
        reshaped_ = regrouped->factors;
      return;
    }
    std::optional<Shape> natural;
    try {
      natural = reshaped(op());
    } catch (const SizeError&) {  // NOLINT(bugprone-empty-catch): the target no longer fits, which is why it is adapted
    }
    if (!regrouped) {
      if (!natural) reshape_by_sizes();
      return;
    }
    if (regrouped->indivisible) {
      if (!pad_to_multiple(*regrouped->indivisible, regrouped->divisor)) {
        op().require(natural.has_value(), "an axis of {} does not divide into groups of {}, as the constant {} needs",
                     regrouped->indivisible->to, regrouped->divisor, old_operand(1, "shape"));
      }
      return;
    }
    // What the model computes from shapes is its own statement of intent, and outranks the tracking.
    const Ints before = old_operand(1, "shape");
    const Ints now = op().operand(1, "shape");
    if (now.size() != before.size()) return;
    for (std::size_t axis = 0; natural && axis < now.size(); ++axis) {
      if (now[axis] != before[axis] && now[axis] != regrouped->shape[axis]) return;
    }
    if (natural != regrouped->shape) replace(1, "shape", regrouped->shape);
    reshaped_ = regrouped->factors;
  }

  // For a reshape that cuts across its axes: each size becomes what that size became elsewhere, if the count agrees.
  void reshape_by_sizes() {
    Shape shape = old_result();
    for (std::int64_t& extent : shape) extent = axes_.became(extent).value_or(extent);
    if (!shape.empty() && old_result()[0] == batch_.from) shape[0] = batch_.to;
    if (element_count(shape) == op().in(0).count()) replace(1, "shape", shape);
  }

  // Operands that agreed on an axis in the export must agree again. The ones that did not move hold a constant.
  void adapt_operands(std::size_t skipped_last, std::int64_t skipped_axis, bool ones_must_agree) {
    const Shape& result = old_result();
    for (std::size_t back = skipped_last + 1; back <= result.size(); ++back) {
      Change change{result[result.size() - back], result[result.size() - back]};
      if (std::cmp_equal(result.size() - back, skipped_axis) || (change.from == 1 && !ones_must_agree)) continue;
      for (std::size_t slot = 0; slot < node().inputs.size(); ++slot) {
        if (!op().has(slot) || old(slot).size() < back) continue;
        if (const Change own = change_of(slot, old(slot).size() - back); own.from == change.from && own.varies())
          change = own;
      }
      for (std::size_t slot = 0; change.varies() && slot < node().inputs.size(); ++slot) {
        if (op().has(slot) && old(slot).size() >= back) follow(slot, old(slot).size() - back, change);
      }
    }
  }

  void note_leading_one() {
    node().for_each_read([&](TensorId id) {
      const Tensor& operand = (*graph_)[id];
      // A named parameter is never repeated. A constant that the exporter computed may have been.
      const bool folded =
          operand.origin == Origin::ConstantNode || (operand.stored() && operand.name.starts_with("val_"));
      if (folded && batch_.from == 1 && batch_.varies() && operand.rank() > 2 && operand.shape[0] == 1 &&
          operand.count() > std::ranges::max(operand.shape))
        broadcasts_over_batch_ = true;
    });
  }

  void adapt_matmul() {
    if (old(0).size() < 2 || old(1).size() < 2) return;
    adapt_operands(2, -1, false);
  }

  void adapt_expand() {
    const bool tile = node().op == "Tile";
    const Ints before = old_operand(1, "");
    Ints target = op().integers(1);
    if (target.size() != before.size() || target.size() != old_result().size()) return;
    const std::size_t extra = target.size() - old(0).size();
    for (std::size_t axis = 0; !tile && axis < target.size(); ++axis) {
      const Change own = axis >= extra ? change_of(0, axis - extra) : Change();
      if (own.from == target[axis] && own.from > 1) target[axis] = own.to;
      if (own.from == before[axis] && own.from > 1 && !own.varies()) follow(0, axis - extra, {own.from, target[axis]});
    }
    // Nobody expands a tensor to its own size unless that size is the batch: a class token, or learned queries.
    const bool leads_with_one = target.size() > 1 && (extra > 0 || op().dim(0, 0) == 1);
    const bool only_batch = std::ranges::equal(std::span(old_result()).subspan(std::min<std::size_t>(1, target.size())),
                                               std::span(old(0)).subspan(extra == 0 && !old(0).empty() ? 1 : 0));
    // TorchScript exports repeat() as an Expand to ones and a Tile, of which the Tile is the repetition.
    const int reader = patcher_.wiring().sole_reader(node().outputs[0]);
    const bool before_tile = reader >= 0 && graph_->nodes[reader].op == "Tile";
    if (leads_with_one && only_batch && !before_tile && target[0] == batch_.from && old_result()[0] == batch_.from &&
        op().in(0).role == Role::Weight)
      target[0] = batch_.to;
    replace(1, "", target);
  }

  void adapt_resize() {
    const Ints before = old_operand(3, "");
    Ints sizes = op().integers(3);
    if (before.size() != sizes.size()) return;
    if (sizes.size() == 4 && resized(0) && patcher_.rebase_plane(step_, 3, change_of(0, 2), change_of(0, 3))) return;
    std::vector<std::size_t> scaled_axes;
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
      if (before[axis] != old(0)[axis]) scaled_axes.push_back(axis);
      if (before[axis] == old(0)[axis] && sizes[axis] == before[axis]) sizes[axis] = op().shape(0)[axis];
    }
    // Most resizes match another feature map. Failing that, a whole ratio is kept; any other size is meant as written.
    std::optional<Shape> plane;
    if (scaled_axes.size() == 2) plane = axes_.became(before[scaled_axes[0]], before[scaled_axes[1]]);
    for (std::size_t i = 0; i < scaled_axes.size(); ++i) {
      const std::size_t axis = scaled_axes[i];
      const Change own = change_of(0, axis);
      if (sizes[axis] != before[axis] || own.from == 0 || before[axis] == 0) continue;
      if (plane) {
        sizes[axis] = (*plane)[i];
      } else if (before[axis] % own.from == 0) {
        sizes[axis] = checked_mul(own.to, before[axis] / own.from);
      } else if (own.from % before[axis] == 0) {
        sizes[axis] = own.to / (own.from / before[axis]);
      } else if (own.varies()) {
        graph_->assume(fmt::format("{} keeps its fixed output size", describe(node())));
      }
    }
    replace(3, "", sizes);
  }

  // Where a constant position on the first input's axis lies now.
  [[nodiscard]] std::int64_t moved(std::int64_t position, std::size_t axis) const {
    const Change whole = change_of(0, axis);
    if (!whole.varies() || position <= 0 || position > whole.from) return position;
    if (const auto pad = pads_.find(whole.sizes()); pad != pads_.end() && pad->second.unpadded.from == position)
      return pad->second.unpadded.to;
    if (position == whole.from) return whole.to;
    if (const Axis* known = axes_.axis(node().inputs[0], axis)) {
      const auto cut = std::ranges::find(known->cuts, position, &Change::from);
      if (cut != known->cuts.end()) return cut->to;
    }
    // An axis as long as two others together, as a mask is over the past and the new tokens.
    if (const auto head = axes_.became(position);
        head && *head + axes_.became(whole.from - position).value_or(whole.from - position) == whole.to)
      return *head;
    if (2 * position == whole.from) return whole.to / 2;
    return 2 * position > whole.from ? position + whole.to - whole.from : position;
  }

  void adapt_slice() {
    if (!resized(0)) return;
    const Ints axes = slice_axes(op());
    for (const auto& [slot, attribute] : {std::pair{1U, "starts"}, {2U, "ends"}}) {
      const Ints before = old_operand(slot, attribute);
      Ints positions = op().operand(slot, attribute);
      // A position that the model computes from a shape is left to it.
      if (before != positions || positions.size() != axes.size()) continue;
      for (std::size_t i = 0; i < axes.size(); ++i)
        positions[i] = moved(positions[i], op().axis(axes[i], op().in(0).rank()));
      replace(slot, attribute, positions);
    }
  }

  void adapt_split() {
    const std::size_t axis = op().axis(node().attributes.integer("axis"), op().in(0).rank());
    Ints sizes = op().operand(1, "split");
    if (!change_of(0, axis).varies() || sizes.empty() || sizes != old_operand(1, "split")) return;
    const Axis* known = axes_.axis(node().inputs[0], axis);
    op().require(known == nullptr || !known->is_batch(), "it takes the batch apart into {}",
                 counted(std::ssize(sizes), "sample"));
    std::int64_t position = 0;
    for (std::int64_t& size : sizes) {
      const std::int64_t start = std::exchange(position, position + size);
      size = moved(position, axis) - moved(start, axis);
    }
    replace(1, "split", sizes);
  }

  // Padding that was computed for the exported size, so that a strided window covers it exactly.
  [[nodiscard]] Ints recomputed_pads(const Node& window, Ints pads, std::size_t first_axis) const {
    const Ints strides = window.attributes.integers("strides");
    const Ints kernel = window.attributes.integers("kernel_shape");
    const Ints dilations = window.attributes.integers("dilations");
    const std::size_t half = pads.size() / 2;
    if (strides.size() != kernel.size() || first_axis + kernel.size() != half || old(0).size() != kernel.size() + 2 ||
        std::ranges::any_of(dilations, [](std::int64_t step) { return step != 1; }))
      return pads;
    for (std::size_t i = 0; i < kernel.size(); ++i) {
      std::int64_t& before = pads[first_axis + i];
      std::int64_t& after = pads[first_axis + i + half];
      if (strides[i] < 2 || after != before + 1 || before + after != same_padding(old(0)[i + 2], kernel[i], strides[i]))
        continue;
      const std::int64_t total = same_padding(op().shape(0)[i + 2], kernel[i], strides[i]);
      before = total / 2;
      after = total - before;
    }
    return pads;
  }

  void adapt_pad() {
    if (!resized(0) || op().has(3)) return;
    const int reader = patcher_.wiring().sole_reader(node().outputs[0]);
    if (reader >= 0 && pad_amounts(op()) == old_operand(1, "pads"))
      replace(1, "pads", recomputed_pads(graph_->nodes[reader], pad_amounts(op()), 2));
    const Ints pads = pad_amounts(op());
    for (std::size_t axis = 0; axis < old(0).size(); ++axis) {
      const Change own = change_of(0, axis);
      if (own.varies() && pads[axis] == 0)
        pads_[{old_result()[axis], checked_add(own.to, pads[axis + old(0).size()])}] = {step_, own};
    }
  }

  // A model that pads its maps up to whole windows would have padded this one too.
  bool pad_to_multiple(Change padded, std::int64_t window) {
    const auto found = pads_.find(padded.sizes());
    if (found == pads_.end()) return false;
    const auto [step, unpadded] = found->second;
    const Op pad = evaluator_.op(graph_->nodes[step]);
    Ints pads = pad_amounts(pad);
    const std::size_t rank = pad.shape(0).size();
    for (std::size_t axis = 1; axis < rank; ++axis) {
      if (axes_.old_input(step, 0)[axis] == unpadded.from && pad.shape(0)[axis] == unpadded.to)
        pads[axis + rank] = round_up(unpadded.to, window) - unpadded.to;
    }
    pads_.erase(found);
    patcher_.set_operand(step, 1, "pads", pads);
    return true;
  }

  void adapt_window() {
    const Attributes attributes = exported_->nodes[step_].attributes;
    const Ints pads = attributes.integers("pads");
    if (const Ints now = recomputed_pads(node(), pads, 0); now != pads) patcher_.set_attribute(step_, "pads", now);
    // An adaptive pool is exported as the window that gave its result at the export's size.
    Ints kernel = attributes.integers("kernel_shape");
    const bool padded = std::ranges::any_of(pads, [](std::int64_t pad) { return pad != 0; });
    if (node().op == "Conv" || padded || kernel.size() + 2 != old(0).size()) return;
    const bool global = std::ranges::equal(kernel, std::span(old(0)).subspan(2));
    if (!global && !contains(node().source_op, "adaptive") && !(node().op == "AveragePool" && old_result() == old(0)))
      return;
    Ints strides = kernel;
    for (std::size_t i = 0; i < kernel.size(); ++i) {
      const std::int64_t size = op().shape(0)[i + 2];
      op().require(size >= old_result()[i + 2], "cannot pool {} up to {}", op().shape(0), old_result());
      strides[i] = size / old_result()[i + 2];
      kernel[i] = size - ((old_result()[i + 2] - 1) * strides[i]);
    }
    if (kernel == attributes.integers("kernel_shape")) return;
    patcher_.set_attribute(step_, "kernel_shape", kernel);
    patcher_.set_attribute(step_, "strides", strides);
  }

  void adapt_stated_output() {
    Ints stated = exported_->nodes[step_].attributes.integers("output_shape");
    const Ints strides = node().attributes.integers("strides", Ints(old(0).size() - 2, 1));
    if (stated.size() < strides.size()) return;
    for (std::size_t back = 1; back <= strides.size(); ++back) {
      const Change own = change_of(0, old(0).size() - back);
      stated[stated.size() - back] += checked_mul(own.to - own.from, strides[strides.size() - back]);
    }
    patcher_.set_attribute(step_, "output_shape", stated);
  }

  // Indices that enumerate some axes of the data have those axes themselves, in the same order.
  bool adapt_index_grid(std::size_t first_axis, std::size_t axis_count, std::size_t trailing) {
    if (old(1).size() < 2 + trailing) return false;
    std::vector<Change> factors;
    for (std::size_t axis = first_axis; axis < std::min(first_axis + axis_count, old(0).size()); ++axis)
      std::ranges::copy(axes_.factors(step_, 0, axis), std::back_inserter(factors));
    std::size_t next = 0;
    for (const Change& factor : factors) {
      if (!factor.varies()) continue;
      const std::size_t end = factor.batch ? 1 : old(1).size() - trailing;
      std::size_t axis = end;
      while (axis > next && old(1)[axis - 1] != factor.from) --axis;
      if (axis == next) return false;
      follow(1, axis - 1, factor);
      next = factor.batch ? 1 : next;
    }
    return true;
  }

  void adapt_gather() {
    const std::size_t axis = op().axis(node().attributes.integer("axis"), op().in(0).rank());
    const Axis* known = axes_.axis(node().inputs[0], axis);
    if (known == nullptr || (known->factors.front().batch && adapt_index_grid(axis, 1, 0)) ||
        op().in(1).role != Role::Weight)
      return;
    const Change whole = change_of(0, axis);
    // Constant indices that covered the whole axis permute it.
    if (op().in(1).rank() == 1 && old(1)[0] == whole.from && whole.from > 1) {
      follow(1, 0, whole);
      return;
    }
    op().require(!known->is_batch(), "it takes one sample out of the batch");
    op().require(op().in(1).count() == 1 || resized(1),
                 "its constant indices {} were made for an axis of {}, which is now {}", op().shape(1), whole.from,
                 whole.to);
  }

  // Operands whose size is tied to another's without broadcasting.
  void adapt_companions() {
    const std::string& name = node().op;
    if (is_recurrent(name) && node().attributes.integer("layout") == 0) {
      for (const std::size_t state : {5, 6}) follow(state, 1, change_of(0, 1));
    }
    if (one_of(name, {"ScatterND", "ScatterElements"})) {
      for (std::size_t axis = 0; axis + (name == "ScatterND" ? 1 : 0) < old(1).size() && axis < old(2).size(); ++axis) {
        follow(1, axis, change_of(2, axis));
        if (old(2)[axis] > 1 || axis == 0) follow(0, axis, change_of(2, axis));
      }
    }
    if (name == "Attention" && op().has(3) && old(3).size() > 1 && old(0).size() == 4 && old(1).size() == 4) {
      for (const auto& [back, change] :
           {std::pair{1U, change_of(1, 2)}, {2U, change_of(0, 2)}, {4U, change_of(0, 0)}}) {
        if (change.from > 1 && old(3).size() >= back) follow(3, old(3).size() - back, change);
      }
    }
  }

  struct Padding {
    int step;
    Change unpadded;
  };

  const Graph* exported_;
  Graph* graph_;
  Evaluator evaluator_;
  AxisTracker axes_;
  Patcher patcher_;
  int step_ = 0;
  Change batch_;
  bool broadcasts_over_batch_ = false;
  std::vector<std::vector<Change>> reshaped_;
  std::map<std::pair<std::int64_t, std::int64_t>, Padding> pads_;  // by the padded axis's two sizes
};

}  // namespace

void retarget(const Graph& exported, Graph& graph, const BoundInputs& inputs, const SizeRequest& request) {
  Retargeter(exported, graph, request).run(inputs);
}

bool batch_reaches_outputs(const Graph& single, const Graph& batched) {
  return std::ranges::none_of(single.outputs, [&](TensorId id) {
    const Shape& before = single[id].shape;
    const Shape& now = batched[id].shape;
    // 1x400 that became 1x1600 has the batch folded into its pixels.
    return single[id].exact && before.size() > 1 && now.size() == before.size() && before[0] == 1 && now[0] == 1 &&
           before[1] > 1 && now[1] != before[1];
  });
}

}  // namespace onnx_mem
