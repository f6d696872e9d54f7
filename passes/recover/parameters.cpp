// Tells the weights that training updates from the constants that it does not.

#include <algorithm>

#include "analyzer/ir/operators.h"
#include "analyzer/ir/rewriter.h"
#include "analyzer/ir/text.h"
#include "passes/recover/habits.h"
#include "passes/recover/matcher.h"
#include "passes/recover/recover.h"

namespace onnx_mem {
namespace {

enum class Evidence : std::uint8_t { None, Parameter, Constant };

Evidence evidence_of_use(const Node& node, std::size_t slot) {
  const OpId op = node.op;
  if (op == OpId::BatchNormalization && slot > 2) return Evidence::Constant;
  if (one_of(op, {OpId::OrtMatMulNBits, OpId::OrtMatMulBnb4})) return slot > 0 ? Evidence::Constant : Evidence::None;
  if (is_recurrent(op) && slot > 3) return Evidence::Constant;
  if (one_of(op, {OpId::Resize, OpId::Upsample, OpId::Clip, OpId::Pad, OpId::Pow, OpId::Where, OpId::Range,
                  OpId::ScatterND}) &&
      slot > 0)
    return Evidence::Constant;
  const bool has_weights =
      is_convolution(op) || is_matrix_product(op) || is_normalization(op) || is_recurrent(op) || op == OpId::PRelu;
  return has_weights && slot > 0 ? Evidence::Parameter : Evidence::None;
}

// Judged: how far the frequencies of a rotary or sinusoidal embedding lie from their sine, and how widely they fan out.
constexpr int kStepsToSine = 6;
constexpr std::size_t kReadersOnWayToSine = 4;

bool feeds_sine(const Matcher& match, TensorId id, int steps = kStepsToSine) {
  const auto readers = match.wiring().readers(id);
  return steps > 0 && std::ranges::any_of(readers, [&](int step) {
           const Node& node = match.graph().nodes[step];
           if (one_of(node.op, {OpId::Sin, OpId::Cos})) return true;
           const bool plain =
               is_reshaping(node.op) || one_of(node.op, {OpId::MatMul, OpId::Mul, OpId::Div, OpId::Transpose,
                                                         OpId::Concat, OpId::Expand, OpId::Cast, OpId::Einsum});
           return plain && readers.size() <= kReadersOnWayToSine && feeds_sine(match, node.output(0), steps - 1);
         });
}

// Buffers are exported like parameters, and differ only in their conventional names.
bool named_as_buffer(const std::string& name, Evidence evidence) {
  const std::string last = lowercase(name.substr(name.find_last_of("./") + 1));
  if (one_of(last, {"mean", "std", "pe", "filt", "window", "inv_freq"})) return true;
  // A part of a name does not outweigh use as a layer's weight: `mask_fcn1_w` trains.
  return evidence != Evidence::Parameter &&
         contains_any(last, {"running_", "mask", "inv_freq", "cos_cache", "sin_cache", "anchor", "grid"}) &&
         !contains(last, "token");
}

// Each further one of several equal weights is given as an Identity of the first. Untrained models have many.
void separate_equal_weights(Graph& graph) {
  for (Node& node : graph.nodes) {
    if (node.op != OpId::Identity || node.output(0) == TensorId::None) continue;
    if (graph[node.inputs[0]].origin != Origin::Initializer) continue;
    graph[node.outputs[0]].origin = Origin::Initializer;
    Rewriter::remove(node);
  }
  Rewriter(graph).sweep();
}

bool has_generated_name(const std::string& name) {
  return all_digits(name) || name.starts_with("onnx::") || name.starts_with("val_") || contains(name, "Constant");
}

// Judged: a head that decodes boxes or flow takes at most so many steps after its grid.
constexpr std::size_t kDecodingSteps = 64;

bool reaches_layer(const Matcher& match, TensorId id) {
  TensorIds pending{id};
  for (std::size_t next = 0; next < pending.size(); ++next) {
    for (const int step : match.wiring().readers(pending[next])) {
      const Node& node = match.graph().nodes[step];
      if (evidence_of_use(node, 1) == Evidence::Parameter || pending.size() > kDecodingSteps) return true;
      node.for_each_output([&](TensorId output) { pending.push_back(output); });
    }
  }
  return false;
}

// A table that the exporter computed, and that holds coordinates or only decodes the result.
bool is_grid(const Matcher& match, TensorId id) {
  const Shape& shape = match.graph()[id].shape;
  const auto long_axes = std::ranges::count_if(shape, [](std::int64_t extent) { return extent > 1; });
  if (long_axes < 2 || !has_generated_name(match.graph()[id].name.text())) return false;
  const Node& reader = match.graph().nodes[match.wiring().readers(id).front()];
  const bool is_joined_as_channels = reader.op == OpId::Concat && shape[1] <= 3;
  return (long_axes > 2 && (shape.back() == 2 || is_joined_as_channels)) || !reaches_layer(match, id);
}

// Whether a tensor has been cut up, joined or squashed since the last layer, as a detector's raw boxes are. A bias or a
// learned scale follows its layer directly, and a norm's weight follows a mean.
bool is_being_decoded(const Matcher& match, TensorId id) {
  bool is_decoded = false;
  TensorIds pending{id};
  for (std::size_t next = 0; next < std::min(pending.size(), kDecodingSteps); ++next) {
    const Node* node = match.producer(pending[next]);
    if (node == nullptr || evidence_of_use(*node, 1) == Evidence::Parameter || node->op == OpId::ShapeOf) continue;
    if (is_reduction(node->op) && !is_decoded) return false;
    is_decoded = is_decoded ||
                 one_of(node->op, {OpId::Sigmoid, OpId::Exp, OpId::Softmax, OpId::Slice, OpId::Split, OpId::Concat});
    for (const TensorId input : node->inputs) {
      if (input != TensorId::None && !match.is_weight(input) && std::ranges::count(pending, input) == 0)
        pending.push_back(input);
    }
  }
  return is_decoded;
}

// A table of strides or anchors, whatever it is called: no layer follows it, and all that it meets is being decoded.
bool only_decodes(const Matcher& match, TensorId id) {
  if (reaches_layer(match, id)) return false;
  bool meets_any = false;
  TensorIds pending{id};
  for (std::size_t next = 0; next < pending.size(); ++next) {
    for (const int step : match.wiring().readers(pending[next])) {
      const Node& node = match.graph().nodes[step];
      const auto activation = std::ranges::find_if(
          node.inputs, [&](TensorId input) { return input != TensorId::None && !match.is_weight(input); });
      if (activation == node.inputs.end()) {
        node.for_each_output([&](TensorId output) { pending.push_back(output); });
      } else if (is_broadcasting(node.op) && is_being_decoded(match, *activation)) {
        meets_any = true;
      } else {
        return false;
      }
    }
  }
  return meets_any;
}

enum class Weight : std::uint8_t { Constant, Parameter, BufferByName };

Weight kind_of(const Matcher& match, TensorId id, Evidence use) {
  const Tensor& tensor = match.graph()[id];
  const Habits& habits = habits_of(match.graph());
  if (use == Evidence::Constant) return Weight::Constant;
  if (tensor.origin == Origin::ConstantNode)
    return use == Evidence::Parameter && habits.writes_weights_as_constants ? Weight::Parameter : Weight::Constant;
  const std::string name = tensor.name.text();
  if (use == Evidence::None) {
    const bool named = habits.dotted_names_are_parameters && contains(name, ".");
    if ((tensor.count() <= 1 && !named) || feeds_sine(match, id)) return Weight::Constant;
    if (is_grid(match, id) || only_decodes(match, id)) return Weight::BufferByName;
  }
  return named_as_buffer(name, use) ? Weight::BufferByName : Weight::Parameter;
}

std::vector<Weight> find_parameters(const Matcher& match) {
  const Graph& graph = match.graph();
  std::vector<Evidence> uses(graph.tensors.size());
  for (const Node& node : graph.nodes) {
    for (std::size_t slot = 0; slot < node.inputs.size(); ++slot) {
      if (node.inputs[slot] == TensorId::None) continue;
      Evidence& known = uses[index_of(node.inputs[slot])];
      if (known != Evidence::Parameter) known = std::max(known, evidence_of_use(node, slot));
    }
  }
  std::vector<Weight> kinds(graph.tensors.size(), Weight::Constant);
  for (std::size_t index = 0; index < kinds.size(); ++index) {
    const auto id = static_cast<TensorId>(index);
    const bool in_use = graph[id].stored() && is_float(graph[id].dtype) && !match.wiring().readers(id).empty();
    if (in_use) kinds[index] = kind_of(match, id, uses[index]);
  }
  return kinds;
}

void mark(Graph& graph) {
  if (habits_of(graph).stores_equal_weights_once) separate_equal_weights(graph);
  const std::vector<Weight> kinds = find_parameters(Matcher(graph));
  for (std::size_t index = 0; index < kinds.size(); ++index) {
    graph.tensors[index].requires_grad = kinds[index] == Weight::Parameter;
    graph.tensors[index].may_train = kinds[index] == Weight::BufferByName;
  }
}

}  // namespace

Pass mark_parameters() {
  return {"parameters", "a sized graph",
          "requires_grad on parameters, and may_train on weights that are only guessed to be buffers", mark};
}

Pass hold_unread_weights() {
  return {"weights", "a recording", "a reader for the weights that the step never uses, as they take room too",
          [](Graph& graph) {
            const Wiring wiring(graph);
            for (std::size_t index = 0; index < graph.tensors.size() && !graph.nodes.empty(); ++index) {
              const auto id = static_cast<TensorId>(index);
              if (graph[id].origin == Origin::Initializer && wiring.readers(id).empty())
                graph.nodes.front().held.push_back(id);
            }
          }};
}

std::int64_t count_parameters(const Graph& graph) {
  const Wiring wiring(graph);
  std::int64_t count = 0;
  for (std::size_t index = 0; index < graph.tensors.size(); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (tensor.stored() && (tensor.requires_grad || tensor.frozen) &&
        !wiring.readers(static_cast<TensorId>(index)).empty())
      count = checked_add(count, tensor.count());
  }
  return count;
}

}  // namespace onnx_mem
