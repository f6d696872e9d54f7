// Fuses the small operators that exporters split activations, norms and linear layers into.
#include <algorithm>
#include <numbers>

#include "analyzer/ir/operators.h"
#include "analyzer/ir/rewriter.h"
#include "analyzer/ir/text.h"
#include "passes/recover/habits.h"
#include "passes/recover/matcher.h"
#include "passes/recover/recover.h"

namespace onnx_mem {
namespace {

constexpr TensorId kNone = TensorId::None;

class Fuser : private Matcher {
 public:
  Fuser(Graph& graph, bool faithful) : Matcher(graph), faithful_(faithful) {}

  void run() {
    for (Node& node : graph().nodes) {
      if (result(&node) == kNone || (is_broadcasting(node.op) && node.input(1) == kNone)) continue;
      if (node.op == OpId::Mul) gated_activation(node);
      if (node.op == OpId::Mul) gelu(node);
      if (node.op == OpId::Reciprocal || node.op == OpId::Div) reciprocal_root(node);
      if (node.op == OpId::Div || node.op == OpId::Mul) normalization(node);
      if (node.op == OpId::Reshape) group_norm(node);
      if (node.op == OpId::Mul || node.op == OpId::Add) affine(node);
      if (node.op == OpId::MatMul && is_weight(node.inputs[1]) && graph()[node.inputs[1]].rank() == 2)
        node.op = OpId::Linear;
      if (node.op == OpId::Add) bias(node);
      if (node.op == OpId::Concat) roll(node);
    }
    Rewriter(graph()).sweep_dead();
  }

 private:
  // Dynamo says which operator each node came from, so a pattern written out by hand is not taken for one.
  [[nodiscard]] bool may_be(const Node& node, std::string_view framework_op) const {
    return !faithful_ || node.source_op.empty() || contains(node.source_op.view(), framework_op);
  }

  void gated_activation(Node& node) const {
    for (const std::size_t slot : {0, 1}) {
      const TensorId x = node.inputs[slot];
      const TensorId gate = node.input(1 - slot);
      if (input(producer(gate, OpId::Sigmoid)) == x && may_be(node, "silu"))
        return Rewriter::replace(node, OpId::Silu, {x});
      if (input(producer(gate, OpId::HardSigmoid)) == x && may_be(node, "hardswish"))
        return Rewriter::replace(node, OpId::HardSwish, {x});
      if (input(producer(input(producer(gate, OpId::Tanh)), OpId::Softplus)) == x && may_be(node, "mish"))
        return Rewriter::replace(node, OpId::Mish, {x});
    }
  }

  // The argument of erf(x / sqrt 2), or of the tanh that approximates it.
  [[nodiscard]] TensorId gelu_argument(TensorId curve) const {
    if (const Node* erf = producer(curve, OpId::Erf)) {
      const TensorId divided = before(input(erf), OpId::Div, std::numbers::sqrt2);
      return divided != kNone ? divided : before(input(erf), OpId::Mul, 1 / std::numbers::sqrt2);
    }
    const Node* sum = producer(before(input(producer(curve, OpId::Tanh)), OpId::Mul, 0.7978845608), OpId::Add);
    for (const std::size_t slot : {0, 1}) {
      const TensorId cube = before(input(sum, slot), OpId::Mul, 0.044715);
      // TorchScript writes F.gelu's cube as products. A Pow there is a formula in Python, which keeps every step.
      const bool by_hand = faithful_ && habits_of(graph()).cubes_by_products && producer(cube, OpId::Pow) != nullptr;
      if (cube != kNone && !by_hand) return input(sum, 1 - slot);
    }
    return kNone;
  }

  // The product of x, 0.5 and 1 + curve(x), in any order.
  void gelu(Node& node) const {
    if (!may_be(node, "gelu")) return;
    for (const std::size_t slot : {0, 1}) {
      const Node* inner = producer(node.input(slot), OpId::Mul);
      if (inner == nullptr) continue;
      const TensorIds factors{node.input(1 - slot), inner->input(0), inner->input(1)};
      if (std::ranges::none_of(factors, [&](TensorId id) { return scalar(id) == 0.5; })) continue;
      for (const TensorId factor : factors) {
        const TensorId x = gelu_argument(before(factor, OpId::Add, 1));
        if (x != kNone && std::ranges::find(factors, x) != factors.end())
          return Rewriter::replace(node, OpId::Gelu, {x});
      }
    }
  }

  void reciprocal_root(Node& node) const {
    const Node* root = producer(node.inputs.back(), OpId::Sqrt);
    if (root != nullptr && (node.op == OpId::Reciprocal || scalar(node.inputs[0]) == 1) && may_be(node, "rsqrt"))
      Rewriter::replace(node, OpId::Rsqrt, {input(root)});
  }

  // x / sqrt(mean(x^2) + epsilon), which is LayerNorm where x is centred and RMSNorm where it is not.
  void normalization(Node& node) const {
    for (const std::size_t slot : {0, 1}) {
      const TensorId x = node.input(slot);
      const Node* root = producer(node.input(1 - slot), node.op == OpId::Div ? OpId::Sqrt : OpId::Rsqrt);
      const Node* mean = producer(before(input(root), OpId::Add), OpId::ReduceMean);
      const Node* square = producer(input(mean));
      if (square == nullptr || input(square) != x ||
          !(square->op == OpId::Pow || (square->op == OpId::Mul && input(square, 1) == x)))
        continue;
      const Shape& shape = graph()[x].shape;
      const Shape& reduced = graph()[result(mean)].shape;
      const auto axis = std::ranges::mismatch(shape, reduced).in1 - shape.begin();
      if (shape.size() != reduced.size() || axis == std::ssize(shape) ||
          element_count(std::span(reduced).subspan(axis)) != 1)
        continue;
      const Node* centre = producer(x, OpId::Sub);
      const bool centred = centre != nullptr && input(producer(input(centre, 1), OpId::ReduceMean)) == input(centre);
      // From opset 17 PyTorch exports a real LayerNorm whole, and only Dynamo exports a real RMSNorm at all.
      const bool may_be_layer_norm = node.opset < 17 && may_be(node, "layer_norm");
      const bool is_one_layer = centred ? may_be_layer_norm : contains(node.source_op.view(), "rms_norm");
      if (faithful_ && !is_one_layer) continue;
      Rewriter::replace(node, centred ? OpId::LayerNormalization : OpId::RMSNormalization,
                        {centred ? input(centre) : x});
      node.attributes.set("axis", axis);
      return;
    }
  }

  // GroupNorm is exported as an InstanceNorm between two reshapes.
  void group_norm(Node& node) const {
    const Node* norm = producer(node.inputs[0], OpId::InstanceNormalization);
    const TensorId x = input(producer(input(norm), OpId::Reshape));
    if (x == kNone || graph()[x].shape != graph()[result(&node)].shape) return;
    const std::int64_t groups = graph()[input(norm)].shape[1];
    Rewriter::replace(node, OpId::GroupNormalization, {x});
    node.attributes.set("num_groups", groups);
  }

  // Takes a weight or a bias into the node before it, which has none yet.
  void absorb(Node& node, std::size_t slot, bool (*accepts)(const Node&)) const {
    for (const std::size_t side : {0, 1}) {
      const Node* layer = producer(node.input(side));
      const TensorId weight = node.input(1 - side);
      if (layer == nullptr || !accepts(*layer) || layer->inputs.size() != slot || reader(layer) != &node ||
          !is_weight(weight))
        continue;
      const Shape& shape = graph()[weight].shape;
      if (shape.empty() || std::ranges::max(shape) != graph()[weight].count() ||
          graph()[result(layer)].shape != graph()[result(&node)].shape)
        continue;
      if (faithful_ && layer->module != node.module) continue;
      Node fused = *layer;
      fused.inputs.push_back(weight);
      fused.outputs[0] = result(&node);
      fused.position = node.position;
      node = std::move(fused);
      return;
    }
  }

  void affine(Node& node) const {
    absorb(node, node.op == OpId::Mul ? 1 : 2,
           [](const Node& layer) { return is_normalization(layer.op) && layer.outputs.size() == 1; });
  }
  void bias(Node& node) const {
    absorb(node, 2, [](const Node& layer) { return layer.op == OpId::Linear || layer.op == OpId::Conv; });
  }

  // torch.roll is exported as two slices of one tensor, swapped. Rolls along several axes are one call.
  void roll(Node& node) const {
    const TensorId x = input(producer(node.input(0), OpId::Slice));
    if (node.inputs.size() != 2 || x == kNone || input(producer(node.inputs[1], OpId::Slice)) != x ||
        graph()[x].shape != graph()[result(&node)].shape)
      return;
    const Node* earlier = producer(x, OpId::Roll);
    Rewriter::replace(node, OpId::Roll, {earlier != nullptr ? input(earlier) : x});
  }

  bool faithful_;
};

}  // namespace

Pass fuse_layers(bool faithful) {
  return {"layers", "a sized graph", "one node for each activation, norm, linear layer and roll",
          [faithful](Graph& graph) { Fuser(graph, faithful && habits_of(graph).from_pytorch).run(); }};
}

}  // namespace onnx_mem
