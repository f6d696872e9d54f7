#include "analyzer/shapes/retarget/retarget.h"

#include <algorithm>

#include "analyzer/ir/operators.h"
#include "analyzer/ir/text.h"
#include "analyzer/shapes/retarget/retargeter.h"

namespace onnx_mem {

void Retargeter::run(const BoundInputs& inputs) {
  for (std::size_t input = 0; input < graph_->inputs.size(); ++input) {
    const auto batch = std::ranges::find(inputs.batch_axes, input, &InputAxis::input);
    axes_.start(graph_->inputs[input], batch != inputs.batch_axes.end() ? std::optional(batch->axis) : std::nullopt);
    if (batch != inputs.batch_axes.end())
      batch_ = {(*exported_)[graph_->inputs[input]].shape[batch->axis], inputs.extent(*batch), true};
  }
  for (const TensorId id : graph_->inputs) {
    const Shape& exported = (*exported_)[id].shape;
    for (std::size_t axis = 1; axis < exported.size(); ++axis) {
      if (exported[axis] != 1 || (*graph_)[id].shape[axis] == 1) continue;
      has_single_step_ = true;
      streams_ = streams_ || exported.size() != 4 || exported[2] != exported[3];
    }
  }
  if (has_single_step_) {
    graph_->facts.record(Basis::Guess,
                         "an input was exported with an axis of 1; where a Reshape drops it, it is taken to join the "
                         "batch. An export with 2 there would settle it");
  }
  walk();
}

void Retargeter::walk() {
  evaluator_.before_body([this](Body& body) { adapt_body(body); });
  std::int64_t work = (64 * std::ssize(graph_->nodes)) + 1024;
  while (step_ < std::ssize(graph_->nodes)) {
    reshaped_.clear();
    try {
      op().require(--work > 0, "its constants have no consistent meaning at this size");
      if (node().op == OpId::Loop) adapt_trips();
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
    if (computes_as_exported()) {
      (*graph_)[node().outputs[0]] = (*exported_)[node().outputs[0]];
    } else {
      evaluator_.evaluate(node());
    }
    if (node().has_dead_branch && !exported_->nodes[step_].has_dead_branch) {
      throw SizeError(
          fmt::format("{}: a branch holds the export's size in a way that cannot be followed", describe(node())));
    }
    if (node().op == OpId::Recorded) require_stated_size_follows();
    if (comparable() || unfoldings_.contains(step_)) axes_.follow(step_, reshaped_);
    if (comparable()) require_units_agree();
    ++step_;
  }
  patcher_.report();
  restack_windows();
  if (broadcasts_over_batch_)
    graph_->facts.record(
        Basis::Guess,
        "a constant with a leading 1 is taken to broadcast over the batch; the file cannot show if it was repeated");
}

// A recorded operator states its result, and nothing tells how a constant there should change.
void Retargeter::require_stated_size_follows() const {
  if (!comparable()) return;
  const Shape& result = (*graph_)[node().outputs[0]].shape;
  for (std::size_t axis = 0; axis < old(0).size(); ++axis) {
    const std::int64_t before = old(0)[axis];
    const std::int64_t now = op().shape(0)[axis];
    const bool is_left_behind = before != now && result == (*exported_)[node().outputs[0]].shape &&
                                std::ranges::count(result, before) > std::ranges::count(op().shape(0), before);
    if (is_left_behind) throw SizeError(fmt::format("{}: its result was recorded for one size only", describe(node())));
  }
}

bool Retargeter::comparable() const {
  if (exported_->nodes[step_].unchecked || unfoldings_.contains(step_)) return false;
  for (std::size_t slot = 0; slot < node().inputs.size(); ++slot) {
    if (op().has(slot) && old(slot).size() != op().shape(slot).size()) return false;
  }
  return op().has(0) && op().wants(0);
}

// Most arithmetic on shapes is about sizes that have not changed, and need not be done again.
bool Retargeter::computes_as_exported() const {
  const Node& original = exported_->nodes[step_];
  if (!op().wants(0) || node().outputs.size() > 1 || !node().bodies.empty() || node().inputs != original.inputs ||
      &node().attributes.entries() != &original.attributes.entries())
    return false;
  const Tensor& result = (*exported_)[node().outputs[0]];
  return result.values && result.exact && std::ranges::all_of(node().inputs, [&](TensorId id) {
           if (id == TensorId::None) return true;
           const Tensor& before = (*exported_)[id];
           const Tensor& now = (*graph_)[id];
           return before.values && now.values && now.exact && now.shape == before.shape &&
                  *now.values == *before.values;
         });
}

// An operand as the export had it.
Ints Retargeter::old_operand(std::size_t slot, std::string_view attribute) const {
  const Node& original = exported_->nodes[step_];
  if (original.input(slot) == TensorId::None) return original.attributes.integers(attribute);
  const Tensor& operand = (*exported_)[original.inputs[slot]];
  if (!operand.values) throw UnknownValue("", original.inputs[slot]);
  Ints values;
  for (const double value : *operand.values) values.push_back(checked_integer(value));
  return values;
}

void Retargeter::replace(std::size_t slot, const std::string& attribute, const Ints& values) {
  if (values != op().operand(slot, attribute)) patcher_.set_operand(step_, slot, attribute, values);
}

// Makes an input's axis follow a change, if it had that size in the export and has been left behind.
void Retargeter::follow(std::size_t slot, std::size_t axis, Change change) {
  if (!op().has(slot) || axis >= old(slot).size() || old(slot)[axis] != change.from ||
      op().shape(slot)[axis] != change.from)
    return;
  if (change.varies()) patcher_.stretch(step_, slot, axis, change.to);
}

void Retargeter::adapt() {
  const OpId name = node().op;
  if (!op().exact() && name != OpId::Reshape) return;
  if (is_broadcasting(name) || name == OpId::Concat) pad_to_match();
  if (name == OpId::Reshape || name == OpId::Flatten) adapt_reshape();
  if (is_broadcasting(name) && (node().opset >= 7 || node().attributes.integer("broadcast") == 0)) {
    adapt_operands(0, -1, false);
    note_leading_one();
  }
  if (name == OpId::MatMul) adapt_matmul();
  if (name == OpId::Einsum) adapt_einsum();
  if (name == OpId::Concat)
    adapt_operands(
        0, static_cast<std::int64_t>(op().axis(node().attributes.integer("axis", 1), std::ssize(old_result()))), true);
  if (name == OpId::Expand || name == OpId::Tile) adapt_expand();
  if (name == OpId::Resize && op().has(3) && op().in(3).count() == op().in(0).rank()) adapt_resize();
  if (name == OpId::Slice && adapt_unfolding()) return;
  if (one_of(name, {OpId::Slice, OpId::Gather})) require_no_unrolled_loop();
  if (name == OpId::Slice) adapt_slice();
  if (name == OpId::Split) adapt_split();
  if (name == OpId::Pad) adapt_pad();
  if (one_of(name, {OpId::Conv, OpId::MaxPool, OpId::AveragePool}) && resized(0)) adapt_window();
  if (is_convolution(name) && resized(1)) adapt_groups();
  if (name == OpId::ConvTranspose && resized(0)) adapt_stated_output();
  if (name == OpId::Gather) adapt_gather();
  if (name == OpId::GatherND && node().attributes.integer("batch_dims") == 0)
    adapt_index_grid(0, static_cast<std::size_t>(op().dim(1, -1)), 1);
  // A padding mask, which positions are counted along, is made for each sample.
  if (name == OpId::CumSum && op().in(0).stored() && op().in(0).rank() == 3) follow(0, 0, batch_);
  adapt_companions();
}

namespace {

// Nodes that may be sized in all, to try the other readings of a file.
constexpr std::size_t kWorkForReadings = 200'000;

[[noreturn]] void refuse_readings() {
  throw SizeError(
      "a feature map had a side of 1 in the export, and the file does not show which axis of a Reshape it grows");
}

// Every reading that runs at the new size, the most usual first.
std::vector<Graph> readings_of(const Graph& exported, const Graph& unsized, std::vector<Guesses> pending,
                               const BoundInputs& inputs, const SizeRequest& request) {
  std::vector<Graph> readings;
  for (std::size_t next = 0; next < pending.size(); ++next) {
    if (pending.size() * (exported.nodes.size() + 1) > kWorkForReadings) refuse_readings();
    Graph graph = unsized;
    Guesses guesses = pending[next];
    try {
      Retargeter(exported, graph, request, guesses).run(inputs);
      readings.push_back(std::move(graph));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the file cannot be read this way
    }
    std::ranges::move(guesses.variants(), std::back_inserter(pending));
  }
  return readings;
}

// The reading in which no tensor is smaller than in any other. Where they differ, it is only a bound.
Graph cover(std::vector<Graph> readings, std::size_t tensor_count) {
  const auto covers = [&](const Graph& one, const Graph& other) {
    return std::ranges::equal(std::span(one.tensors).first(tensor_count), std::span(other.tensors).first(tensor_count),
                              std::greater_equal(), &Tensor::bytes, &Tensor::bytes);
  };
  const auto largest = std::ranges::find_if(readings, [&](const Graph& one) {
    return std::ranges::all_of(readings, [&](const Graph& other) { return covers(one, other); });
  });
  if (largest == readings.end()) refuse_readings();
  for (std::size_t index = 0; index < tensor_count; ++index) {
    Tensor& tensor = largest->tensors[index];
    if (std::ranges::all_of(readings, [&](const Graph& other) { return other.tensors[index].shape == tensor.shape; }))
      continue;
    tensor.exact = false;
    largest->facts.record(
        Basis::Guess,
        "a feature map had a side of 1 in the export, and a Reshape could put it on several axes. The "
        "largest reading is counted; an export at a larger size would settle it");
  }
  return std::move(*largest);
}

}  // namespace

Graph retarget(const Graph& exported, const std::function<Graph()>& unsized, const BoundInputs& inputs,
               const SizeRequest& request) {
  Graph graph = unsized();
  Guesses guesses;
  Retargeter(exported, graph, request, guesses).run(inputs);
  if (guesses.variants().empty()) return graph;
  const Graph start = unsized();
  std::vector<Graph> readings = readings_of(exported, start, guesses.variants(), inputs, request);
  readings.insert(readings.begin(), std::move(graph));
  return cover(std::move(readings), start.tensors.size());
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
