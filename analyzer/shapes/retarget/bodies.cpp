// The subgraphs of If, Loop and Scan, whose constants hold the export's size like any others.
#include <absl/cleanup/cleanup.h>

#include <algorithm>

#include "analyzer/shapes/retarget/retargeter.h"

namespace onnx_mem {

Retargeter::Retargeter(Graph& exported, const Retargeter& outer)
    : exported_(&exported),
      graph_(outer.graph_),
      request_(outer.request_),
      guesses_(outer.guesses_),
      exported_copy_(outer.exported_copy_),
      evaluator_(*graph_, *request_),
      axes_(exported, outer.axes_),
      patcher_(exported, *graph_, evaluator_, axes_),
      batch_(outer.batch_),
      has_single_step_(outer.has_single_step_),
      streams_(outer.streams_),
      joins_batch_(outer.joins_batch_),
      places_grown_side_(outer.places_grown_side_) {}

// A literal count of trips follows the axis that the trip's number indexes.
void Retargeter::adapt_trips() {
  const Node& original = exported_->nodes[step_];
  if (original.unchecked || !op().has(0) || !op().in(0).stored() || original.bodies.empty()) return;
  const Body& body = original.bodies.front();
  TensorIds counters{body.inputs.front()};
  for (const Node& inner : body.nodes) {
    const auto counts = [&](std::size_t slot) { return std::ranges::count(counters, inner.input(slot)) > 0; };
    if (counts(0) && (is_reshaping(inner.op) || inner.op == OpId::Cast)) counters.push_back(inner.output(0));
    if (inner.op != OpId::Gather || !counts(1) || std::ranges::count(original.held, inner.inputs[0]) == 0) continue;
    const Shape& before = (*exported_)[inner.inputs[0]].shape;
    const Shape& now = (*graph_)[inner.inputs[0]].shape;
    if (before.size() != now.size()) continue;
    const std::size_t axis = op().axis(inner.attributes.integer("axis"), std::ssize(before));
    if (old_operand(0, "") == Ints{before[axis]}) replace(0, "", {now[axis]});
  }
}

void Retargeter::adapt_body(Body& body) {
  const auto own = std::ranges::find_if(node().bodies, [&](const Body& other) { return &other == &body; });
  if (own == node().bodies.end() || is_in(node().op, family::kOptimized)) return;
  const Node& original = exported_->nodes[step_];
  const Body& before = original.bodies[own - node().bodies.begin()];
  bool is_resized = false;
  original.for_each_read(
      [&](TensorId id) { is_resized = is_resized || (*exported_)[id].shape != (*graph_)[id].shape; });
  if (!before.ran || !is_resized || before.nodes.size() != body.nodes.size()) return;
  // The export has each tensor at its largest, which cannot be compared with a first trip if the state grows.
  for (std::size_t slot = 2; node().op == OpId::Loop && slot < body.inputs.size(); ++slot) {
    const Tensor& state = (*exported_)[body.inputs[slot]];
    if (state.kind == Kind::Tensor && state.shape != (*exported_)[original.inputs[slot]].shape) return;
  }
  for (std::size_t slot = 0; slot < body.inputs.size(); ++slot) axes_.pass_on({node().input(slot)}, body.inputs[slot]);

  if (!exported_copy_) exported_copy_ = std::make_shared<Graph>(*exported_);
  Body old_body = before;
  const auto swap_bodies = [&] {
    std::swap(static_cast<Body&>(*exported_copy_), old_body);
    std::swap(static_cast<Body&>(*graph_), body);
  };
  swap_bodies();
  const absl::Cleanup swap_back = swap_bodies;
  Retargeter(*exported_copy_, *this).walk();
}

}  // namespace onnx_mem
