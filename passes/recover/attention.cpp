// Finds softmax(Q K^T) V, and decides whether it was one call of the framework's attention, and with which operands.
#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/rewriter.h"
#include "analyzer/ir/text.h"
#include "passes/recover/matcher.h"
#include "passes/recover/recover.h"

namespace onnx_mem {
namespace {

constexpr TensorId kNone = TensorId::None;

// Judged: the most scalings, masks and casts between the scores and their softmax.
constexpr int kStepsToScores = 8;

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
    for (int steps = 0; steps < kStepsToScores && scores != nullptr && scores->op != OpId::MatMul; ++steps)
      scores = toward_scores(*scores, found);
    if (found.output == nullptr || scores == nullptr || scores->op != OpId::MatMul ||
        graph()[input(scores)].rank() < 3 || is_weight(input(scores, 1)))
      return std::nullopt;
    const TensorId query = before(input(scores), OpId::Mul);
    const TensorId key = before(input(scores, 1), OpId::Mul);
    // PyTorch exports its fused call with both operands scaled by a square root. Hand-written attention does not.
    found.exported_fused = softmax.source_op.empty() ? query != kNone && key != kNone
                                                     : contains(softmax.source_op.view(), "scaled_dot_product");
    found.query = query != kNone ? query : input(scores);
    found.key = key != kNone ? key : input(scores, 1);
    // Dynamo transposes the key between two reshapes.
    const TensorId plain_key =
        input(producer(input(producer(input(producer(found.key, OpId::Reshape)), OpId::Transpose)), OpId::Reshape));
    if (plain_key != kNone && found.exported_fused && graph()[plain_key].rank() == graph()[found.key].rank())
      found.key = plain_key;
    return found;
  }

  // A mask made from sizes alone stands for is_causal, or for no mask: a real run never builds it.
  [[nodiscard]] bool implied(TensorId mask, const std::vector<bool>& from_data) const {
    if (const Node* cast = producer(mask); cast != nullptr && one_of(cast->op, {OpId::Cast, OpId::CastLike}))
      mask = input(cast);
    return mask != kNone && !from_data[index_of(mask)] &&
           (producer(mask, OpId::Where) != nullptr || graph()[mask].dtype == DType::Bool);
  }

  // The heads that Unsqueeze, Expand and Reshape repeated to make `id`, if they did.
  [[nodiscard]] TensorId before_repeating(TensorId id) const {
    if (const Node* turn = producer(id, OpId::Transpose)) id = input(turn);
    const Node* expand = producer(input(producer(id, OpId::Reshape)), OpId::Expand);
    TensorId narrow = input(expand);
    while (producer(narrow, OpId::Slice) != nullptr) narrow = input(producer(narrow));
    const TensorId heads = input(producer(narrow, OpId::Unsqueeze));
    if (heads == kNone || graph()[heads].rank() != 4 || graph()[id].rank() != 4) return kNone;
    Shape repeated = graph()[heads].shape;
    repeated[1] = graph()[id].shape[1];
    return repeated == graph()[id].shape ? heads : kNone;
  }

 private:
  [[nodiscard]] Node* weighted_sum(const Node& softmax) const {
    const Node* node = &softmax;
    // Dynamo guards against rows that are all masked.
    for (const int step : wiring().readers(result(node))) {
      if (const Node& guard = graph().nodes[step];
          guard.op == OpId::Where && producer(input(&guard), OpId::IsNaN) != nullptr)
        node = &guard;
    }
    while (reader(node) != nullptr && one_of(reader(node)->op, {OpId::Cast, OpId::Dropout, OpId::Identity}))
      node = reader(node);
    Node* product = reader(node, OpId::MatMul);
    return input(product) == result(node) ? product : nullptr;
  }

  [[nodiscard]] const Node* toward_scores(const Node& node, Found& found) const {
    if (reader(&node) == nullptr) return nullptr;
    if (one_of(node.op, {OpId::Cast, OpId::Reshape})) return producer(input(&node));
    if (one_of(node.op, {OpId::Mul, OpId::Div})) return producer(before(result(&node), node.op));
    if (node.op == OpId::Where) {
      found.mask = input(&node);
      return producer(input(&node, scalar(input(&node, 1)) ? 2 : 1));
    }
    if (node.op != OpId::Add) return nullptr;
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

// PyTorch extends a cache with torch.cat, before the call. Inputs 4 and 5 are the past keys and values, and outputs 1
// and 2 those with the new ones.
void extend_cache_first(Graph& graph, Rewriter& rewriter, Node call) {
  for (const std::size_t slot : {1, 2}) {
    const TensorId fresh = call.input(slot);
    const TensorId past = call.input(slot + 3);
    TensorId present = call.output(slot);
    if (past == kNone || graph[past].rank() != 4 || graph[fresh].rank() < 2) {
      if (present != kNone) rewriter.emit(node_beside(call, OpId::Concat, {fresh}, {present}));
      continue;
    }
    if (present == kNone) {
      Tensor extended = derived_from(graph[past], " (extended)");
      extended.role = Role::Activation;
      extended.shape[2] = checked_add(extended.shape[2], graph[fresh].shape[graph[fresh].shape.size() - 2]);
      present = graph.add(std::move(extended));
    }
    rewriter.emit(node_beside(call, OpId::Concat, {past, fresh}, {present}));
    call.inputs[slot] = present;
  }
  call.inputs.resize(4, kNone);
  const TensorId scores = call.output(3);
  call.outputs.resize(1);
  if (scores != kNone) call.outputs.push_back(scores);
  rewriter.emit(std::move(call));
}

// The patterns that were one call.
Known<std::vector<Found>> find_calls_of_attention(const Finder& finder, const Graph& graph, AttentionKind kind) {
  const bool all_fused = kind == AttentionKind::Fused;
  if (graph.is_recording() && kind != AttentionKind::Fused) return {};
  std::vector<Found> calls;
  std::int64_t by_hand = 0;
  for (const Node& node : graph.nodes) {
    const std::optional<Found> found = node.op == OpId::Softmax ? finder.around(node) : std::nullopt;
    if (found && (found->exported_fused || all_fused)) {
      calls.push_back(*found);
    } else if (found) {
      ++by_hand;
    }
  }
  Fact fact{kind == AttentionKind::Auto ? Basis::Evidence : Basis::User};
  if (by_hand > 0) {
    fact.statement = fmt::format("attention written out in {}, which keeps its scores; {} if not",
                                 counted(by_hand, "layer"), how_to_choose(Reading::FusedAttention));
  }
  if (kind == AttentionKind::Auto && calls.empty()) fact.otherwise = Reading::FusedAttention;
  return {std::move(calls), std::move(fact)};
}

// The steps of the calls whose mask a real run would not build.
Known<std::vector<int>> find_implied_masks(const Finder& finder, const Graph& graph, AttentionKind kind) {
  if (graph.is_recording() || (kind != AttentionKind::Auto && kind != AttentionKind::Fused)) return {};
  const std::vector<bool> from_data = find_data(graph);
  std::vector<int> steps;
  for (int step = 0; step < std::ssize(graph.nodes); ++step) {
    const Node& node = graph.nodes[step];
    if (node.op == OpId::Attention && finder.implied(node.input(3), from_data)) steps.push_back(step);
  }
  if (steps.empty()) return {};
  // Dynamo says so where the call itself made the mask.
  const auto is_causal = [](const Node& node) {
    return node.op == OpId::Trilu && contains(node.source_op.view(), "scaled_dot_product");
  };
  if (std::ranges::count_if(graph.nodes, is_causal) >= std::ssize(steps)) return {std::move(steps), {}};
  Fact fact{Basis::Guess,
            fmt::format("the mask made from sizes alone in {} stands for is_causal; {} if it is built, as for padding "
                        "or a sliding window",
                        counted(std::ssize(steps), "layer"), how_to_choose(Reading::MaskedAttention))};
  if (kind == AttentionKind::Auto) {
    fact.statement += ". The range covers that, and onnx_mem.export would settle it";
    fact.otherwise = Reading::MaskedAttention;
    fact.widens_range = true;
  }
  return {std::move(steps), std::move(fact)};
}

// Without a mask, transformers hands grouped heads to the kernel as they are. An export always repeats them.
void ungroup(const Finder& finder, Node& call) {
  const TensorId value = finder.before_repeating(call.input(2));
  const TensorId key = finder.before_repeating(call.input(1));
  if (key == kNone || value == kNone || call.input(3) != kNone) return;
  call.inputs[1] = key;
  call.inputs[2] = value;
}

void recover(Graph& graph, AttentionKind kind) {
  const Finder finder(graph);
  const std::vector<Found> calls = find_calls_of_attention(finder, graph, kind).adopt(graph.facts);
  if (graph.is_recording() && calls.empty()) return;
  for (const Found& found : calls)
    Rewriter::replace(*found.output, OpId::Attention, {found.query, found.key, found.output->inputs[1], found.mask});
  const std::vector<int> unmasked = find_implied_masks(finder, graph, kind).adopt(graph.facts);
  for (const int step : unmasked) graph.nodes[step].inputs[3] = kNone;
  for (Node& node : graph.nodes) {
    const bool may_be_grouped = kind == AttentionKind::Auto || kind == AttentionKind::Fused;
    if (node.op == OpId::Attention && may_be_grouped && !graph.is_recording()) ungroup(finder, node);
  }
  Rewriter rewriter(graph);
  rewriter.sweep_dead();
  const auto has_cache = [](const Node& node) {
    return node.op == OpId::Attention && node.output(0) != kNone && (node.inputs.size() > 4 || node.outputs.size() > 1);
  };
  if (std::ranges::none_of(graph.nodes, has_cache)) return;
  rewriter.rebuild([&](Node& node, int) {
    if (has_cache(node)) {
      extend_cache_first(graph, rewriter, std::move(node));
    } else {
      rewriter.emit(std::move(node));
    }
  });
}

}  // namespace

Pass recover_attention(AttentionKind kind) {
  return {"attention", "marked parameters", "an Attention node without a cache for each call of the framework's",
          [kind](Graph& graph) { recover(graph, kind); }};
}

}  // namespace onnx_mem
