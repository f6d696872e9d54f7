// Targets of Reshape and Expand.
#include <algorithm>

#include "analyzer/shapes/retarget/retargeter.h"
#include "analyzer/shapes/rules/rules.h"

namespace onnx_mem {

ReshapeHints Retargeter::reshape_hints() const {
  ReshapeHints hints{std::vector<bool>(old_result().size())};
  if (node().op == OpId::Reshape) {
    const Ints before = old_operand(1, "shape");
    const Ints now = op().operand(1, "shape");
    for (std::size_t axis = 0; axis < std::min(before.size(), now.size()); ++axis) {
      hints.computed[axis] = now[axis] != before[axis];
      if (before[axis] == -1) hints.open = axis;
    }
  }
  const int reader = patcher_.wiring().sole_reader(node().outputs[0]);
  if (reader >= 0 && graph_->nodes[reader].op == OpId::Transpose)
    hints.next_order = graph_->nodes[reader].attributes.integers("perm");
  if (old(0).size() == 3 && hints.next_order.size() == 4 && hints.next_order[1] == 2) {
    // Heads are split off what a layer gave, and merged after attention, which has no weights.
    const int maker = patcher_.wiring().producer(node().inputs[0]);
    const bool follows_attention = maker >= 0 && graph_->nodes[maker].op == OpId::MatMul &&
                                   (*graph_)[graph_->nodes[maker].inputs[1]].role != Role::Weight;
    hints.sequence_axis = follows_attention ? 2 : 1;
  }
  if (merges_heads(*exported_, patcher_.wiring(), exported_->nodes[step_])) hints.sequence_axis = 1;
  hints.merges_blocks = old(0).size() == kWindowedRank && old_result().size() == 4 && old(0)[3] > 1 &&
                        old(0)[3] == old(0)[5] && old_result()[3] == old(0)[4] * old(0)[5];
  hints.reads_map = old(0).size() == 4;
  hints.reads_windows = old(0).size() == kWindowedRank;
  hints.has_single_step = has_single_step_;
  hints.use_of = [this](std::size_t axis) { return use_of_result(axis); };
  return hints;
}

AxisUse Retargeter::use_of_result(std::size_t axis) const {
  const Node& original = exported_->nodes[step_];
  const bool follows_length = old(0).size() == 3 && axes_.factors(step_, 0, 1).front().batch;
  if (follows_length && node().op == OpId::Reshape &&
      splits_heads_sequence_first(*exported_, patcher_.wiring(), original))
    return {axis == 1 ? AxisUse::Kind::Batch : AxisUse::Kind::Unknown};
  // The samples that a convolution took as groups become a batch again.
  const int maker = patcher_.wiring().producer(original.inputs[0]);
  if (maker >= 0 && axis == 0 && is_convolution(graph_->nodes[maker].op) && axes_.factors(step_, 0, 1).front().batch)
    return {AxisUse::Kind::Batch};
  return use_of(*exported_, patcher_.wiring(), axes_, original.outputs[0], axis);
}

// A flat buffer grows with the batch, but does not show where in it the samples lie.
bool Retargeter::unflatten_batch() {
  if (old(0).size() != 1 || !batch_.varies() ||
      checked_mul(old(0)[0], batch_.to) != checked_mul(op().dim(0, 0), batch_.from))
    return false;
  Shape shape = old_result();
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != batch_.from || use_of_result(axis).kind != AxisUse::Kind::Batch) continue;
    shape[axis] = batch_.to;
    replace(1, "shape", shape);
    return true;
  }
  return false;
}

void Retargeter::adapt_reshape() {
  if (node().op == OpId::Reshape && unflatten_batch()) return;
  std::vector<Change> factors;
  for (std::size_t axis = 0; axis < old(0).size(); ++axis)
    std::ranges::copy(axes_.factors(step_, 0, axis), std::back_inserter(factors));
  if (std::ranges::none_of(factors, &Change::varies)) return;
  // A batch that stays 1 is not tracked, but no other factor may take its axis.
  if (!batch_.varies() && batch_.from == 1 && factors.front().sizes() == batch_.sizes()) factors.front().batch = true;
  const auto is_grown_side = [](const Change& factor) {
    return factor.from == 1 && factor.other_side > 0 && factor.varies();
  };
  const bool is_literal = node().op == OpId::Reshape && op().operand(1, "shape") == old_operand(1, "shape");
  places_grown_side_ = places_grown_side_ || (is_literal && std::ranges::any_of(factors, is_grown_side));
  ReshapeHints hints = reshape_hints();
  if (const auto usual = streams_ && !joins_batch_ ? regroup(factors, old_result(), hints) : std::nullopt)
    joins_batch_ = std::ranges::any_of(usual->factors.front(), is_grown_side);
  if (places_grown_side_ && is_literal && !joins_batch_) {
    hints.choose = [this, ordinal = 0](std::size_t count) mutable {
      return guesses_->choose({node().outputs[0], ordinal++}, count);
    };
  }
  const auto regrouped = regroup(factors, old_result(), hints);
  if (node().op == OpId::Flatten) {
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
    // A -1 makes the target valid at any batch, even where the batch is written into it.
    const bool keeps_old_batch = natural && !natural->empty() && batch_.from > 1 && batch_.varies() &&
                                 factors.front().batch && natural->front() == batch_.from;
    op().require(!keeps_old_batch, "it cuts across its input's axes, and its target holds the exported batch");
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
  // A size that the model computes from shapes is used in place of the tracked one.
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
void Retargeter::reshape_by_sizes() {
  Shape shape = old_result();
  for (std::int64_t& extent : shape) extent = axes_.became(extent).value_or(extent);
  if (!shape.empty() && old_result()[0] == batch_.from) shape[0] = batch_.to;
  if (element_count(shape) == op().in(0).count()) replace(1, "shape", shape);
}

void Retargeter::adapt_expand() {
  const bool tile = node().op == OpId::Tile;
  const Ints before = old_operand(1, "");
  Ints target = op().integers(1);
  if (target.size() != before.size() || target.size() != old_result().size()) return;
  const std::size_t extra = target.size() - old(0).size();
  for (std::size_t axis = 0; !tile && axis < target.size(); ++axis) {
    const Change own = axis >= extra ? change_of(0, axis - extra) : Change();
    if (own.from == target[axis] && own.from > 1) target[axis] = own.to;
    if (own.from == before[axis] && own.from > 1 && !own.varies()) follow(0, axis - extra, {own.from, target[axis]});
  }
  // TorchScript exports repeat() as an Expand to ones and a Tile, of which the Tile is the repetition.
  const int reader = patcher_.wiring().sole_reader(node().outputs[0]);
  if (reader < 0 || graph_->nodes[reader].op != OpId::Tile) expand_units(before, target);
  replace(1, "", target);
}

// The exporter writes an assignment to a slice as an Expand of the value to the slice's shape, and a ScatterND.
bool Retargeter::fills_table() const {
  const Wiring& wiring = patcher_.wiring();
  TensorId id = exported_->nodes[step_].outputs[0];
  for (int reader = wiring.sole_reader(id); reader >= 0; reader = wiring.sole_reader(id)) {
    const Node& next = exported_->nodes[reader];
    if (next.op == OpId::ScatterND) return next.input(0) != id && (*exported_)[next.inputs[0]].role == Role::Weight;
    if (!is_reshaping(next.op) && next.op != OpId::Concat) break;
    id = next.outputs[0];
  }
  return false;
}

// A table is repeated for each row of the positions that it meets. Constant positions have one row for all samples.
bool Retargeter::is_read_at_shared_positions() const {
  const Wiring& wiring = patcher_.wiring();
  int reader = wiring.sole_reader(exported_->nodes[step_].outputs[0]);
  while (reader >= 0 && exported_->nodes[reader].op == OpId::Cast)
    reader = wiring.sole_reader(exported_->nodes[reader].output(0));
  if (reader < 0) return false;
  const Node& next = exported_->nodes[reader];
  return is_outer_product_of_constants(*exported_, next) ||
         (next.op == OpId::GatherElements && next.input(1) != TensorId::None && (*exported_)[next.inputs[1]].stored());
}

// Finds the axes that a literal 1 was expanded along.
void Retargeter::expand_units(const Ints& before, Ints& target) const {
  const Shape& result = old_result();
  const std::size_t extra = result.size() - old(0).size();
  // An Expand that leaves a weight unchanged broadcasts it over a batch of 1: a class token, or learned queries.
  const bool is_learned = op().in(0).role == Role::Weight && target.size() > 1 && !fills_table() &&
                          !is_read_at_shared_positions() &&
                          element_count(result) == element_count(old(0)) * batch_.from;
  const bool states_whole_shape = node().op == OpId::Expand && before == result && op().in(1).stored();
  std::optional<std::size_t> batch_axis;
  for (std::size_t axis = 0; axis < target.size() && (is_learned || states_whole_shape); ++axis) {
    if (target[axis] != before[axis] || (axis >= extra && op().shape(0)[axis - extra] != 1)) continue;
    const AxisUse use = use_of_result(axis);
    const bool is_batch = use.kind == AxisUse::Kind::Batch || (use.partner != nullptr && use.partner->is_batch());
    if (is_learned && before[axis] == batch_.from && result[axis] == batch_.from && (axis == 0 || is_batch))
      batch_axis = axis;
    if (!states_whole_shape || before[axis] != 1 || use.partner == nullptr) continue;
    for (const Change& factor : use.partner->factors) target[axis] = checked_mul(target[axis], factor.to);
  }
  if (batch_axis) target[*batch_axis] = batch_.to;
}

}  // namespace onnx_mem
