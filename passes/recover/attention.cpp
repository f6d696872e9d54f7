// Finds softmax(Q K^T) V, and decides whether it ran as one fused kernel or kept its matrix of scores.
#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/text.h"
#include "passes/recover/matcher.h"
#include "passes/recover/recover.h"

namespace onnx_mem {
namespace {

constexpr TensorId kNone = TensorId::None;

struct Found {
  Node* output = nullptr;
  TensorId query = kNone;
  TensorId key = kNone;
  TensorId mask = kNone;
  bool exported_fused = false;
};

class Finder : private Matcher {
 public:
  using Matcher::Matcher;

  [[nodiscard]] std::optional<Found> around(const Node& softmax) const {
    Found found{.output = weighted_sum(softmax)};
    const Node* scores = producer(softmax.inputs[0]);
    for (int steps = 0; steps < 8 && scores != nullptr && scores->op != "MatMul"; ++steps)
      scores = toward_scores(*scores, found);
    if (found.output == nullptr || scores == nullptr || scores->op != "MatMul" || graph()[input(scores)].rank() < 3 ||
        is_weight(input(scores, 1)))
      return std::nullopt;
    const TensorId query = before(input(scores), "Mul");
    const TensorId key = before(input(scores, 1), "Mul");
    // PyTorch exports its fused call with both operands scaled by a square root. Nobody writes that by hand.
    found.exported_fused =
        softmax.source_op.empty() ? query != kNone && key != kNone : contains(softmax.source_op, "scaled_dot_product");
    found.query = query != kNone ? query : input(scores);
    found.key = key != kNone ? key : input(scores, 1);
    // Dynamo transposes the key between two reshapes.
    const TensorId plain_key =
        input(producer(input(producer(input(producer(found.key, "Reshape")), "Transpose")), "Reshape"));
    if (plain_key != kNone && found.exported_fused && graph()[plain_key].rank() == graph()[found.key].rank())
      found.key = plain_key;
    return found;
  }

  // A mask made from sizes alone stands for is_causal, or for no mask: a real run never builds it.
  [[nodiscard]] bool implied(TensorId mask, const std::vector<bool>& from_data) const {
    return mask != kNone && !from_data[index_of(mask)] &&
           (producer(mask, "Where") != nullptr || graph()[mask].dtype == DType::Bool);
  }

 private:
  [[nodiscard]] Node* weighted_sum(const Node& softmax) const {
    const Node* node = &softmax;
    // Dynamo guards against rows that are all masked.
    for (const int step : wiring().readers(result(node))) {
      if (const Node& guard = graph().nodes[step]; guard.op == "Where" && producer(input(&guard), "IsNaN") != nullptr)
        node = &guard;
    }
    while (reader(node) != nullptr && one_of(reader(node)->op, {"Cast", "Dropout", "Identity"})) node = reader(node);
    Node* product = reader(node, "MatMul");
    return input(product) == result(node) ? product : nullptr;
  }

  [[nodiscard]] const Node* toward_scores(const Node& node, Found& found) const {
    if (reader(&node) == nullptr) return nullptr;
    if (one_of(node.op, {"Cast", "Reshape"})) return producer(input(&node));
    if (one_of(node.op, {"Mul", "Div"})) return producer(before(result(&node), node.op));
    if (node.op == "Where") {
      found.mask = input(&node);
      return producer(input(&node, scalar(input(&node, 1)) ? 2 : 1));
    }
    if (node.op != "Add") return nullptr;
    const std::size_t side =
        graph()[input(&node)].role == Role::Weight || graph()[input(&node)].count() < graph()[input(&node, 1)].count()
            ? 1
            : 0;
    found.mask = input(&node, 1 - side);
    return producer(input(&node, side));
  }
};

// Whether each tensor depends on the values of an input or of a parameter.
std::vector<bool> find_data(const Graph& graph) {
  std::vector<bool> from_data;
  from_data.reserve(graph.tensors.size());

  for (const Tensor& tensor : graph.tensors)
    from_data.push_back(tensor.origin == Origin::Input || tensor.requires_grad);
  for (const Node& node : graph.nodes) {
    bool any = false;
    node.for_each_read([&](TensorId id) { any = any || from_data[index_of(id)]; });
    node.for_each_output([&](TensorId id) { from_data[index_of(id)] = any; });
  }
  return from_data;
}

// Writes a fused attention out as it is written by hand: extend the cache, scale, multiply, mask, softmax, multiply.
void write_out(Graph& graph, const Node& fused) {
  const auto output = [&](std::size_t slot) { return slot < fused.outputs.size() ? fused.outputs[slot] : kNone; };
  // The result is a new tensor, unless `id` names one of the node's own.
  const auto emit = [&](const std::string& op, TensorIds inputs, Shape shape, TensorId id = kNone) {
    if (id == kNone) {
      Tensor tensor = graph[fused.outputs[0]];
      tensor.name = fmt::format("{} ({})", tensor.name, lowercase(op));
      tensor.shape = std::move(shape);
      id = graph.add(std::move(tensor));
    }
    graph.nodes.push_back({.op = op,
                           .name = fused.name,
                           .module = fused.module,
                           .position = fused.position,
                           .inputs = std::move(inputs),
                           .outputs = {id}});
    return id;
  };
  const auto tokens = [&](TensorId id) { return graph[id].rank() > 1 ? graph[id].shape[graph[id].rank() - 2] : 1; };
  // Inputs 1 and 2 are the keys and values, 4 and 5 their past, and outputs 1 and 2 both together.
  const auto with_past = [&](std::size_t slot) {
    const TensorId fresh = fused.inputs[slot];
    const TensorId past = fused.input(slot + 3);
    if (past == kNone || graph[past].rank() != 4) {
      if (output(slot) != kNone) emit("Concat", {fresh}, {}, output(slot));
      return fresh;
    }
    Shape shape = graph[past].shape;
    shape[2] = checked_add(shape[2], tokens(fresh));
    return emit("Concat", {past, fresh}, shape, output(slot));
  };
  const TensorId key = with_past(1);
  const TensorId value = with_past(2);
  const Shape query = graph[fused.inputs[0]].shape;
  Shape scores = query;
  scores.back() = tokens(value);
  if (query.size() == 3 && fused.attributes.integer("q_num_heads") > 0)
    scores.insert(scores.begin() + 1, fused.attributes.integer("q_num_heads"));
  TensorId weights = emit("MatMul", {emit("Mul", {fused.inputs[0]}, query), key}, scores, output(3));
  if (fused.input(3) != kNone) weights = emit("Add", {weights, fused.inputs[3]}, scores);
  emit("MatMul", {emit("Softmax", {weights}, scores), value}, {}, fused.outputs[0]);
}

}  // namespace

void recover_attention(Graph& graph, AttentionKind kind) {
  const Finder finder(graph);
  const std::vector<bool> from_data = find_data(graph);
  std::int64_t by_hand = 0;
  for (const Node& node : graph.nodes) {
    const std::optional<Found> found = node.op == "Softmax" ? finder.around(node) : std::nullopt;
    if (!found) continue;
    if (found->exported_fused || kind == AttentionKind::Fused) {
      Matcher::become(*found->output, "Attention", {found->query, found->key, found->output->inputs[1], found->mask});
    } else {
      ++by_hand;
    }
  }
  std::int64_t fused = 0;
  for (Node& node : graph.nodes) {
    if (node.op != "Attention") continue;
    if (kind != AttentionKind::Math && finder.implied(node.input(3), from_data)) node.inputs[3] = kNone;
    ++fused;
  }
  remove_dead_nodes(graph);
  if (kind == AttentionKind::Math) {
    for (Node& node : std::exchange(graph.nodes, {})) {
      if (node.op == "Attention" && Matcher::result(&node) != kNone) {
        write_out(graph, node);
        --fused;
        ++by_hand;
      } else {
        graph.nodes.push_back(std::move(node));
      }
    }
  }
  if (kind == AttentionKind::Auto && fused + by_hand > 0)
    graph.alternatives["attention"] = fused > 0 ? "math" : "fused";
  if (fused > 0)
    graph.assume(fmt::format("fused attention in {}, which keeps no score matrix; --attention math if not",
                             counted(fused, "layer")));
  if (by_hand > 0)
    graph.assume(fmt::format("attention written out in {}, which keeps its scores; --attention fused if not",
                             counted(by_hand, "layer")));
}

}  // namespace onnx_mem
