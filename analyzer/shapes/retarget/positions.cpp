// Positions and indices along an axis that has changed.
#include <algorithm>

#include "analyzer/ir/text.h"
#include "analyzer/shapes/retarget/retargeter.h"
#include "analyzer/shapes/rules/rules.h"

namespace onnx_mem {

// The padding that a cut takes off again. Where two sides were padded alike, it is the one on the same axis.
const Retargeter::Padding* Retargeter::padding_cut_at(std::int64_t position, std::size_t axis) const {
  const Padding* found = nullptr;
  for (const Padding& pad : pads_) {
    if (old(0).size() < 3 || pad.padded.sizes() != change_of(0, axis).sizes() || pad.unpadded.from != position)
      continue;
    const bool is_padded_axis = pad.axis == axis && axes_.old_input(pad.step, 0).size() == old(0).size();
    if (is_padded_axis || (pad.padded.varies() && (found == nullptr || found->step != pad.step))) found = &pad;
  }
  return found;
}

// Where a constant position on the first input's axis lies now.
std::int64_t Retargeter::moved(std::int64_t position, std::size_t axis) const {
  const Change whole = change_of(0, axis);
  if (const Padding* pad = padding_cut_at(position, axis)) return pad->unpadded.to;
  // x[:, -n:] took all of an axis of n.
  if (whole.from > 1 && position == -whole.from) return -whole.to;
  if (!whole.varies() || position <= 0 || position > whole.from) return position;
  if (position == whole.from) return whole.to;
  if (const TrackedAxis* known = axes_.axis(node().inputs[0], axis)) {
    const auto cut = std::ranges::find(known->cuts, position, &Change::from);
    if (cut != known->cuts.end()) return cut->to;
  }
  // An axis as long as two others together, as a mask is over the past and the new tokens.
  if (const auto head = axes_.became(position);
      head && *head + axes_.became(whole.from - position).value_or(whole.from - position) == whole.to)
    return *head;
  // A flat buffer that grew as the batch did holds parts that each grew so.
  const bool is_flat_state =
      old(0).size() == 1 && batch_.varies() && checked_mul(whole.from, batch_.to) == checked_mul(whole.to, batch_.from);
  if (is_flat_state) return checked_mul(position, batch_.to) / batch_.from;
  if (2 * position == whole.from) return whole.to / 2;
  return 2 * position > whole.from ? position + whole.to - whole.from : position;
}

void Retargeter::adapt_slice() {
  if (!resized(0) && pads_.empty()) return;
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

void Retargeter::adapt_split() {
  const std::size_t axis = op().axis(node().attributes.integer("axis"), op().in(0).rank());
  Ints sizes = op().operand(1, "split");
  if (!change_of(0, axis).varies() || sizes.empty() || sizes != old_operand(1, "split")) return;
  const TrackedAxis* known = axes_.axis(node().inputs[0], axis);
  op().require(known == nullptr || !known->is_batch(), "it takes the batch apart into {}",
               counted(std::ssize(sizes), "sample"));
  const bool are_equal =
      std::ranges::count(sizes, sizes.front()) == std::ssize(sizes) && (known == nullptr || known->cuts.empty());
  op().require(!are_equal || sizes.front() != 1 || old(0).size() == 1, "{}", kUnrolledLoop);
  if (are_equal && op().shape(0)[axis] % std::ssize(sizes) == 0) {
    replace(1, "split", Ints(sizes.size(), op().shape(0)[axis] / std::ssize(sizes)));
    return;
  }
  std::int64_t position = 0;
  for (std::int64_t& size : sizes) {
    const std::int64_t start = std::exchange(position, position + size);
    size = moved(position, axis) - moved(start, axis);
  }
  replace(1, "split", sizes);
}

// Indices that enumerate some axes of the data have those axes themselves, in the same order.
bool Retargeter::adapt_index_grid(std::size_t first_axis, std::size_t axis_count, std::size_t trailing) {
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

// One value in the shape of an input, as zeros_like(input_ids) is after folding.
bool Retargeter::is_filled_like_input(std::size_t slot) const {
  const Tensor& constant = (*exported_)[exported_->nodes[step_].inputs[slot]];
  if (!constant.stored() || !constant.values || constant.rank() < 2 || constant.count() < 2) return false;
  return std::ranges::count(*constant.values, constant.values->front()) == constant.count() &&
         std::ranges::any_of(exported_->inputs, [&](TensorId id) { return (*exported_)[id].shape == constant.shape; });
}

// Dynamo writes Tensor.unfold as a Gather of windows x offsets, and F.unfold as two Gathers of offsets x windows.
bool Retargeter::adapt_gathered_windows(std::size_t axis) {
  const Tensor& indices = (*exported_)[exported_->nodes[step_].inputs[1]];
  if (indices.rank() != 2 || !indices.values || std::ranges::min(indices.shape) < 2) return false;
  const Values& at = *indices.values;
  const auto columns = static_cast<std::size_t>(indices.shape[1]);
  const Ints steps{checked_integer(at[columns]), checked_integer(at[1])};
  for (std::size_t i = 0; i < at.size(); ++i) {
    const auto row = static_cast<std::int64_t>(i / columns);
    const auto column = static_cast<std::int64_t>(i % columns);
    if (checked_integer(at[i]) != checked_add(checked_mul(row, steps[0]), checked_mul(column, steps[1]))) return false;
  }
  const Wiring& wiring = patcher_.wiring();
  const auto is_gather = [&](int step) { return step >= 0 && exported_->nodes[step].op == OpId::Gather; };
  const std::size_t windows =
      is_gather(wiring.sole_reader(node().outputs[0])) || is_gather(wiring.producer(node().inputs[0])) ? 1 : 0;
  const Change whole = change_of(0, axis);
  const std::int64_t span = checked_mul(indices.shape[1 - windows] - 1, steps[1 - windows]) + 1;
  if (steps[windows] < 1 || span < 1 || whole.to < span) return false;
  const auto count = [&](std::int64_t length) { return ((length - span) / steps[windows]) + 1; };
  if (count(whole.from) != indices.shape[windows]) return false;
  follow(1, windows, {count(whole.from), count(whole.to)});
  return true;
}

void Retargeter::adapt_gather() {
  if (is_filled_like_input(1)) follow(1, 0, batch_);
  const std::size_t axis = op().axis(node().attributes.integer("axis"), op().in(0).rank());
  const TrackedAxis* known = axes_.axis(node().inputs[0], axis);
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
  if (adapt_gathered_windows(axis)) return;
  op().require(op().in(1).count() == 1 || resized(1),
               "its constant indices {} were made for an axis of {}, which is now {}", op().shape(1), whole.from,
               whole.to);
}

}  // namespace onnx_mem
