// Resizes, padding and pools, whose constants were computed from the size of an image.
#include <algorithm>

#include "analyzer/ir/text.h"
#include "analyzer/shapes/retarget/retargeter.h"
#include "analyzer/shapes/rules/rules.h"

namespace onnx_mem {
namespace {

// The total padding with which a window gives size / stride results, rounded up, as TensorFlow's "SAME" does.
std::int64_t same_padding(std::int64_t size, std::int64_t kernel, std::int64_t stride) {
  return std::max<std::int64_t>(checked_add(((ceil_div(size, stride) - 1) * stride) - size, kernel), 0);
}

}  // namespace

void Retargeter::adapt_resize() {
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
      graph_->facts.record_of_node(Basis::Guess, fmt::format("{} keeps its fixed output size", describe(node())));
    }
  }
  replace(3, "", sizes);
}

// Padding that was computed for the exported size, so that a strided window covers it exactly.
Ints Retargeter::recomputed_pads(const Node& window, Ints pads, std::size_t first_axis) const {
  const Ints strides = window.attributes.integers("strides");
  const bool has_weight =
      is_convolution(window.op) && window.input(1) != TensorId::None && (*exported_)[window.inputs[1]].rank() > 2;
  const Shape weight = has_weight ? (*exported_)[window.inputs[1]].shape : Shape(2);
  const Ints kernel = window.attributes.integers("kernel_shape", Ints(weight.begin() + 2, weight.end()));
  const Ints dilations = window.attributes.integers("dilations");
  const std::size_t half = pads.size() / 2;
  if (strides.size() != kernel.size() || first_axis + kernel.size() != half || old(0).size() != kernel.size() + 2 ||
      std::ranges::any_of(dilations, [](std::int64_t step) { return step != 1; }))
    return pads;
  // Even padding is also that of a fixed margin. One uneven side shows that all were computed.
  const bool is_uneven = !std::ranges::equal(std::span(pads).first(half), std::span(pads).last(half));
  for (std::size_t i = 0; i < kernel.size(); ++i) {
    std::int64_t& before = pads[first_axis + i];
    std::int64_t& after = pads[first_axis + i + half];
    if (strides[i] < 2 || !is_uneven || after - before > 1 || before > after ||
        checked_add(before, after) != same_padding(old(0)[i + 2], kernel[i], strides[i]))
      continue;
    const std::int64_t total = same_padding(op().shape(0)[i + 2], kernel[i], strides[i]);
    before = total / 2;
    after = total - before;
  }
  return pads;
}

void Retargeter::adapt_pad() {
  if (!resized(0) || op().has(3)) return;
  const int reader = patcher_.wiring().sole_reader(node().outputs[0]);
  if (reader >= 0 && pad_amounts(op()) == old_operand(1, "pads"))
    replace(1, "pads", recomputed_pads(graph_->nodes[reader], pad_amounts(op()), 2));
  const Ints pads = pad_amounts(op());
  std::erase_if(pads_, [&](const Padding& pad) { return pad.step >= step_; });
  for (std::size_t axis = 1; axis < old(0).size(); ++axis) {
    const Change own = change_of(0, axis);
    if (own.varies() && pads[axis] == 0)
      pads_.push_back({step_, axis, own, {old_result()[axis], checked_add(own.to, pads[axis + old(0).size()])}});
  }
}

// A model that pads its maps up to whole windows would have padded this one too.
bool Retargeter::pad_to_multiple(Change padded, std::int64_t window) {
  const auto found = std::find_if(pads_.rbegin(), pads_.rend(),
                                  [&](const Padding& pad) { return pad.padded.sizes() == padded.sizes(); });
  if (found == pads_.rend()) return false;
  Ints pads = pad_amounts(evaluator_.op(graph_->nodes[found->step]));
  pads[found->axis + (pads.size() / 2)] = round_up(found->unpadded.to, window) - found->unpadded.to;
  patcher_.set_operand(found->step, 1, "pads", pads);
  return true;
}

// The factor by which the node before a Pad enlarged an axis.
std::int64_t Retargeter::upsampling_before(int pad, std::size_t axis) const {
  const int maker = patcher_.wiring().producer(graph_->nodes[pad].inputs[0]);
  if (maker < 0 || graph_->nodes[maker].input(0) == TensorId::None) return 1;
  const Shape& source = axes_.old_input(maker, 0);
  return axis < source.size() && source[axis] > 0 ? axes_.old_input(pad, 0)[axis] / source[axis] : 1;
}

// A decoder pads its map to the size of the skip connection. The amounts were computed for the export.
void Retargeter::pad_to_match() {
  if (node().inputs.size() < 2 || old_result().empty()) return;
  const std::int64_t rank = std::ssize(old_result());
  const std::int64_t joined = node().op == OpId::Concat ? (node().attributes.integer("axis", 1) + rank) % rank : -1;
  for (std::size_t slot = 0; slot < node().inputs.size(); ++slot) {
    const int maker = op().has(slot) ? patcher_.wiring().producer(node().inputs[slot]) : -1;
    const std::size_t other = slot == 0 ? 1 : 0;
    if (maker < 0 || graph_->nodes[maker].op != OpId::Pad || graph_->nodes[maker].input(3) != TensorId::None) continue;
    if (!op().has(other) || old(slot).size() != old(other).size() || std::ssize(old(slot)) != rank) continue;
    const Ints before = pad_amounts(evaluator_.op(graph_->nodes[maker]));
    Ints pads = before;
    for (std::int64_t axis = 1; axis < rank; ++axis) {
      if (axis == joined || old(slot)[axis] != old(other)[axis] || !change_of(other, axis).varies()) continue;
      const std::int64_t total = pads[axis] + pads[axis + rank] + op().shape(other)[axis] - op().shape(slot)[axis];
      if (total == pads[axis] + pads[axis + rank]) continue;
      op().require(std::abs(total) < std::max<std::int64_t>(upsampling_before(maker, axis), 2),
                   "{} cannot be padded to {}, as more is missing than a pool drops", op().shape(slot),
                   op().shape(other));
      pads[axis] = total / 2;
      pads[axis + rank] = total - pads[axis];
    }
    if (pads != before) patcher_.set_operand(maker, 1, "pads", pads);
  }
}

// Kernels that are computed for each sample are applied as that many groups.
void Retargeter::adapt_groups() {
  const Change kernels = change_of(1, 0);
  if (!kernels.varies() || kernels.from == 0 || old(0).size() < 3) return;
  op().require(!change_of(0, 0).varies(),
               "each sample has its own kernels, but nothing shows how the batch joins the channels");
  const std::int64_t groups =
      checked_mul(exported_->nodes[step_].attributes.integer("group", 1), kernels.to) / kernels.from;
  node().attributes.set("group", groups);
}

void Retargeter::adapt_window() {
  const Attributes attributes = exported_->nodes[step_].attributes;
  const Ints pads = attributes.integers("pads");
  if (const Ints now = recomputed_pads(node(), pads, 0); now != pads) patcher_.set_attribute(step_, "pads", now);
  // An adaptive pool is exported as the window that gave its result at the export's size.
  Ints kernel = attributes.integers("kernel_shape");
  const bool padded = std::ranges::any_of(pads, [](std::int64_t pad) { return pad != 0; });
  if (node().op == OpId::Conv || padded || element_count(old_result()) == 0 || kernel.size() + 2 != old(0).size())
    return;
  const bool global = std::ranges::equal(kernel, std::span(old(0)).subspan(2));
  if (!global && !contains(node().source_op.view(), "adaptive") &&
      !(node().op == OpId::AveragePool && old_result() == old(0)))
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

void Retargeter::adapt_stated_output() {
  Ints stated = exported_->nodes[step_].attributes.integers("output_shape");
  const Ints strides = node().attributes.integers("strides", Ints(old(0).size() - 2, 1));
  if (stated.size() < strides.size()) return;
  for (std::size_t back = 1; back <= strides.size(); ++back) {
    const Change own = change_of(0, old(0).size() - back);
    stated[stated.size() - back] += checked_mul(own.to - own.from, strides[strides.size() - back]);
  }
  patcher_.set_attribute(step_, "output_shape", stated);
}

}  // namespace onnx_mem
