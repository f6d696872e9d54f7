// Constant operands that must be as long as what they meet.
#include <algorithm>

#include "analyzer/ir/einsum.h"
#include "analyzer/ir/operators.h"
#include "analyzer/ir/text.h"
#include "analyzer/shapes/retarget/retargeter.h"

namespace onnx_mem {

// Operands that agreed on an axis in the export must agree again. The ones that did not move hold a constant.
void Retargeter::adapt_operands(std::size_t skipped_last, std::int64_t skipped_axis, bool ones_must_agree) {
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

void Retargeter::note_leading_one() {
  node().for_each_read([&](TensorId id) {
    const Tensor& operand = (*graph_)[id];
    // A named parameter is never repeated. A constant that the exporter computed may have been.
    const bool folded =
        operand.origin == Origin::ConstantNode || (operand.stored() && operand.name.text().starts_with("val_"));
    if (folded && batch_.from == 1 && batch_.varies() && operand.rank() > 2 && operand.shape[0] == 1 &&
        operand.count() > std::ranges::max(operand.shape))
      broadcasts_over_batch_ = true;
  });
}

// A factor of 1 that went to the wrong axis broadcasts against itself, and nothing else would fail.
void Retargeter::require_units_agree() const {
  const bool is_product = node().op == OpId::MatMul && old_result().size() > 2;
  if (!is_broadcasting(node().op) && !is_product) return;
  const auto batch_axes = [&](TensorId id) {
    const auto is_grown_batch = [](const Change& factor) {
      return factor.batch && factor.from == 1 && factor.varies();
    };
    int count = 0;
    for (std::size_t axis = 0; id != TensorId::None && axis < (*graph_)[id].shape.size(); ++axis) {
      const TrackedAxis* known = axes_.axis(id, axis);
      count += known != nullptr && std::ranges::any_of(known->factors, is_grown_batch) ? 1 : 0;
    }
    return count;
  };
  const int batches = batch_axes(node().outputs[0]);
  const bool is_new = std::ranges::all_of(node().inputs, [&](TensorId id) { return batch_axes(id) < batches; });
  if (batches > 1 && is_new && old_result().size() > 2) {
    throw SizeError(fmt::format("{}: an export at batch 1 does not show which axes of {} and {} are the batch",
                                describe(node()), old(0), old(1)));
  }
}

void Retargeter::adapt_matmul() {
  if (old(0).size() < 2 || old(1).size() < 2) return;
  adapt_operands(2, -1, false);
}

// Axes with the same letter must agree. Terms with an ellipsis are left as they are.
void Retargeter::adapt_einsum() {
  const Strings terms = Equation(node()).operands;
  const auto for_each_axis = [&](auto visit) {
    for (std::size_t slot = 0; slot < terms.size(); ++slot) {
      if (!op().has(slot) || contains(terms[slot], ".") || terms[slot].size() != old(slot).size()) continue;
      for (std::size_t axis = 0; axis < terms[slot].size(); ++axis) visit(terms[slot][axis], slot, axis);
    }
  };
  std::map<char, Change> changes;
  for_each_axis([&](char letter, std::size_t slot, std::size_t axis) {
    if (const Change own = change_of(slot, axis); own.varies() && own.from > 1) changes[letter] = own;
  });
  for_each_axis([&](char letter, std::size_t slot, std::size_t axis) {
    // A stored operand is a learned weight, whose size is the architecture's.
    if (changes.contains(letter) && !op().in(slot).stored()) follow(slot, axis, changes[letter]);
  });
}

// Operands whose size is tied to another's without broadcasting.
void Retargeter::adapt_companions() {
  const OpId name = node().op;
  if (is_recurrent(name) && node().attributes.integer("layout") == 0) {
    for (const std::size_t state : {5, 6}) follow(state, 1, change_of(0, 1));
  }
  if (one_of(name, {OpId::ScatterND, OpId::ScatterElements})) {
    for (std::size_t axis = 0; axis + (name == OpId::ScatterND ? 1 : 0) < old(1).size() && axis < old(2).size();
         ++axis) {
      follow(1, axis, change_of(2, axis));
      if (old(2)[axis] > 1 || axis == 0) follow(0, axis, change_of(2, axis));
    }
  }
  // Each sample's indices read its own row.
  if (name == OpId::GatherElements && node().attributes.integer("axis") != 0 && op().has(1) && old(1).size() > 1)
    follow(0, 0, change_of(1, 0));
  if (name == OpId::Col2Im && resized(0)) {
    const Ints image = old_operand(1, "");
    if (const auto plane = image.size() == 2 ? axes_.became(image[0], image[1]) : std::nullopt)
      replace(1, "", Ints(plane->begin(), plane->end()));
  }
  if (name == OpId::Attention && op().has(3) && old(3).size() > 1 && old(0).size() == 4 && old(1).size() == 4) {
    for (const auto& [back, change] : {std::pair{1U, change_of(1, 2)}, {2U, change_of(0, 2)}, {4U, change_of(0, 0)}}) {
      if (change.from > 1 && old(3).size() >= back) follow(3, old(3).size() - back, change);
    }
  }
}

}  // namespace onnx_mem
