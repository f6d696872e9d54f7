#include "analyzer/shapes/recorded.h"

#include <algorithm>

#include "analyzer/ir/limits.h"
#include "analyzer/ir/rewriter.h"
#include "analyzer/ir/text.h"

namespace onnx_mem {
namespace {

// An operator that passes have rules for. They rely on its first operands being there, with at least this rank.
struct Layer {
  OpId op;
  std::size_t operands = 1;
  std::int64_t least_rank = 0;
  bool keeps_shape = true;
};

const Layer* layer_called(const std::string& name) {
  static const std::map<std::string, Layer> kLayers{
      {"linear", {OpId::Linear, 2, 1, false}},
      {"addmm", {OpId::Linear, 3, 0, false}},
      {"batch_norm", {OpId::BatchNormalization, 1, 2}},
      {"instance_norm", {OpId::InstanceNormalization, 1, 2}},
      {"group_norm", {OpId::GroupNormalization, 1, 2}},
      {"layer_norm", {OpId::LayerNormalization, 1, 1}},
      {"rms_norm", {OpId::RMSNormalization, 1, 1}},
      {"scaled_dot_product_attention", {OpId::Attention, 3, 2, false}},
      {"lstm", {OpId::LSTM, 2, 3, false}},
      {"gru", {OpId::GRU, 2, 3, false}},
      {"rnn", {OpId::RNN, 2, 3, false}},
      {"silu", {OpId::Silu}},
      {"rsqrt", {OpId::Rsqrt}},
      {"detach", {OpId::Identity}},
      {"contiguous", {OpId::Contiguous}},
      {"clone", {OpId::Copy}},
      {"update", {OpId::Update, 2}},
      {"add", {OpId::Add, 2, 0, false}},
      {"sub", {OpId::Sub, 2, 0, false}},
      {"mul", {OpId::Mul, 2, 0, false}},
      {"div", {OpId::Div, 2, 0, false}},
      {"where", {OpId::Where, 3, 0, false}},
      {"cat", {OpId::Concat, 1, 1, false}},
  };
  const auto found = kLayers.find(name);
  return found != kLayers.end() ? &found->second : nullptr;
}

std::string framework_name(const Node& node) { return node.foreign_op.text().substr(kRecordedPrefix.size()); }

// The inputs after these are the shapes of results that are like none of them.
std::int64_t operand_count(const Node& node) {
  const Ints like = node.attributes.integers("like");
  return std::ssize(node.inputs) - std::ranges::count_if(like, [](std::int64_t slot) { return slot < 0; });
}

void require_recorded(bool holds) {
  if (!holds) throw Error("it is not as it was recorded", "write the file again with onnx_mem.export");
}

void check_slots(const Op& op, std::int64_t operands) {
  const auto within = [&](std::string_view name, std::int64_t least, std::int64_t end) {
    require_recorded(std::ranges::all_of(op.attributes().integers(name),
                                         [&](std::int64_t slot) { return slot >= least && slot < end; }));
  };
  within("like", -1, operands);
  within("aliases", -1, operands);
  within("saves_outputs", 0, std::ssize(op.node().outputs));
  const std::int64_t temporaries = op.attributes().integer("temporaries");
  require_recorded(temporaries >= 0 && temporaries <= limits::kTemporaries);
}

void check_layer(const Op& op, const Layer& layer, std::int64_t operands) {
  require_recorded(std::cmp_greater_equal(operands, layer.operands));
  for (std::size_t slot = 0; slot < layer.operands; ++slot) require_recorded(op.in(slot).rank() >= layer.least_rank);
  const Tensor& result = op.graph()[op.node().outputs[0]];
  require_recorded(!layer.keeps_shape || result.shape == op.shape(0));
  if (layer.op == OpId::Attention) require_recorded(result.rank() >= layer.least_rank);
}

// A branch on sizes was recorded as the example took it.
void note_branch(const Op& op) {
  if (op.scalar(0) != 0) return;
  op.require(op.attributes().integer("refuses") == 0,
             "{} was recorded with a size as a constant; export again at this size", op.attributes().text("where"));
  op.graph().is_stretched = true;
  op.graph().facts.record_of_node(
      Basis::Guess, fmt::format("at this size the code of {} takes another branch than the one counted; for an exact "
                                "figure, export at this size",
                                op.attributes().text("where")));
}

void lower(Node& node) {
  const std::string name = framework_name(node);
  node.inputs.resize(static_cast<std::size_t>(operand_count(node)));
  node.foreign_op = name;
  if (name == "addmm") std::ranges::rotate(node.inputs, node.inputs.begin() + 1);  // its bias comes first
  node.no_grad = node.no_grad || name == "detach";
  if (const Layer* layer = layer_called(name)) node.op = layer->op;
  if (name == "addmm") node.in_place = false;
}

}  // namespace

void recorded_rule(const Op& op) {
  const Ints types = op.attributes().integers("types");
  const Ints like = op.attributes().integers("like");
  const std::int64_t operands = operand_count(op.node());
  const std::size_t results = op.node().outputs.size();
  require_recorded(operands >= 0 && op.wants(0) && types.size() == results && like.size() == results);
  check_slots(op, operands);
  auto stated = static_cast<std::size_t>(operands);
  for (std::size_t slot = 0; slot < results; ++slot) {
    require_recorded(op.wants(slot));
    Shape shape = like[slot] < 0 ? op.integers(stated++) : op.shape(static_cast<std::size_t>(like[slot]));
    op.require(std::ranges::all_of(shape, [](std::int64_t extent) { return extent >= 0; }),
               "the input is too small for it");
    op.set(slot, {.dtype = dtype_from_onnx(types[slot]),
                  .exact = op.attributes().integer("bounded") == 0,
                  .shape = std::move(shape)});
  }
  const std::string name = framework_name(op.node());
  if (const Layer* layer = layer_called(name)) check_layer(op, *layer, operands);
  if (name == "guard") note_branch(op);
}

void lower_recording(Graph& graph) {
  for (Node& node : graph.nodes) {
    const bool is_given = node.op == OpId::Recorded && framework_name(node) == "given";
    if (node.op == OpId::Recorded) lower(node);
    // A node without hints did not run. It gives an input whose size follows another's, or computes a size.
    if (!node.hints) {
      node.for_each_output([&](TensorId id) {
        graph[id].origin = is_given ? Origin::Input : Origin::ConstantNode;
        graph[id].role = is_given ? Role::Activation : Role::Weight;
        graph[id].listed = is_given;
        if (is_given) graph.inputs.push_back(id);
      });
      Rewriter::remove(node);
      continue;
    }
    bool reads_weight = false;
    bool reads_activation = false;
    node.for_each_read([&](TensorId id) {
      if (graph[id].origin != Origin::ConstantNode)
        (graph[id].role == Role::Weight ? reads_weight : reads_activation) = true;
    });
    node.for_each_output(
        [&](TensorId id) { graph[id].role = reads_weight && !reads_activation ? Role::Weight : Role::Activation; });
  }
  Rewriter(graph).sweep();
}

void stretch_to_batch(Graph& graph, std::int64_t recorded, std::int64_t batch) {
  for (Tensor& tensor : graph.tensors) {
    if (tensor.role == Role::Weight || tensor.shape.empty()) continue;
    tensor.shape[0] = ceil_div(checked_mul(tensor.shape[0], batch), std::max<std::int64_t>(recorded, 1));
    tensor.values.reset();
    static_cast<void>(tensor.bytes());  // it may overflow
  }
  graph.is_stretched = true;
  graph.facts.record(Basis::Guess, fmt::format("the step was recorded for a batch of {} only; every activation is "
                                               "taken to grow in step with the batch",
                                               recorded));
}

}  // namespace onnx_mem
