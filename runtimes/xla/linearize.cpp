// The residuals that JAX keeps for the backward pass. Fusion decides which of them take memory.
#include <algorithm>
#include <map>

#include "analyzer/ir/rewriter.h"
#include "passes/training/derivatives.h"
#include "runtimes/xla/fusion_rules.h"
#include "runtimes/xla/passes.h"

namespace onnx_mem {
namespace {

constexpr TensorId kNone = TensorId::None;

// Where JAX's rule differs from PyTorch's.
Saves residuals_of(const Node& node) {
  if (one_of(node.op, {OpId::Relu, OpId::Softmax, OpId::LogSoftmax})) return Saves::Inputs;
  if (node.op == OpId::AveragePool) return Saves::Nothing;
  if (is_convolution(node.op)) return Saves::OtherOperand;
  return derivative_of(node).saves;
}

void record_residuals(Graph& graph) {
  for (Tensor& tensor : graph.tensors) tensor.requires_grad = tensor.requires_grad && tensor.stored();
  for (Node& node : graph.nodes) {
    if (!mark_differentiable(graph, node)) continue;
    save_operands(graph, node, residuals_of(node));
    const Extra extra = derivative_of(node).extra;
    if (extra != Extra::Mask && extra != Extra::CellStates) continue;
    Tensor kept = derived_from(graph[node.outputs[0]], " (saved)");
    if (extra == Extra::Mask) kept.dtype = DType::Bool;
    if (extra == Extra::CellStates) kept.shape.push_back(kKeptByGatedCell);
    node.saved.push_back(node.outputs.emplace_back(graph.add(std::move(kept))));
  }
}

using Array = std::pair<DType, Shape>;
Array array_of(const Tensor& tensor) { return {tensor.dtype, tensor.shape}; }

// On a GPU a max pool's gradient finds each maximum's indices, and scatters into zeros: or into the other gradient of
// its input, if that has one and is not bfloat16. Only the zeros after a ReLU are of interest.
bool scatters_into_zeros(const Graph& graph, const Wiring& wiring, const Node& pool) {
  if (pool.op != OpId::MaxPool || pool.saved.empty()) return false;
  const int before = wiring.producer(pool.inputs[0]);
  if (before < 0 || graph.nodes[before].op != OpId::Relu) return false;
  const Tensor& operand = graph[pool.inputs[0]];
  const Ints pads = pool.attributes.integers("pads", {0});
  const bool is_same = pool.attributes.text("auto_pad").starts_with("SAME");
  const bool is_padded_first = pads.front() > 0 || (is_same && operand.shape[2] % 2 != 0);
  return !is_padded_first && (wiring.readers(pool.inputs[0]).size() == 1 || operand.dtype == DType::BFloat16);
}

// XLA merges those zeros with the ones that a ReLU of the same shape compares with, so they are stored from that ReLU
// on. Where several ReLUs share them, the pool's own copy is made early too.
void share_zeros(Graph& graph) {
  struct Zeros {
    TensorId id = kNone;
    int sharers = 0;
  };
  const Wiring wiring(graph);
  std::map<Array, Zeros> zeros;
  std::vector<bool> scatters;
  std::vector<bool> follows_norm;
  for (const Node& node : graph.nodes) {
    scatters.push_back(scatters_into_zeros(graph, wiring, node));
    if (scatters.back()) zeros[array_of(graph[node.inputs[0]])];
    const int before = wiring.producer(node.input(0));
    follows_norm.push_back(before >= 0 && is_normalization(graph.nodes[before].op));
  }
  Rewriter rewriter(graph);
  const auto emit_stored = [&](const Node& owner, OpId op, TensorIds inputs, const char* suffix) {
    const TensorId id = rewriter.emit(owner, op, std::move(inputs), derived_from(graph[owner.inputs[0]], suffix));
    graph.nodes.back().attributes.set(kStored, std::int64_t{1});
    return id;
  };
  rewriter.rebuild([&](Node& node, int step) {
    const bool is_differentiated = !node.saved.empty() && node.input(0) != kNone;
    const auto found = is_differentiated ? zeros.find(array_of(graph[node.inputs[0]])) : zeros.end();
    if (found != zeros.end() && node.op == OpId::Relu) {
      Zeros& shared = found->second;
      if (shared.sharers++ == 0) shared.id = emit_stored(node, OpId::ConstantOfShape, {}, " (zeros)");
      node.saved.push_back(shared.id);
      // One loop writes the zeros, the norm and the ReLU.
      if (follows_norm[step]) node.attributes.set(kStored, std::int64_t{1});
    }
    if (scatters[step] && found->second.sharers > 1)
      node.saved.push_back(emit_stored(node, OpId::Copy, {found->second.id}, " (zeros to scatter into)"));
    if (node.op == OpId::MaxPool && is_differentiated) {
      const Tensor& pooled = graph[node.outputs[0]];
      node.attributes.set(kScratch, TensorType{.dtype = DType::Int32, .shape = {pooled.rank(), pooled.count()}});
    }
    rewriter.emit(std::move(node));
  });
}

}  // namespace

Pass linearize(XlaTarget target) {
  return {"linearize", "the loss", "requires_grad on results, and the residuals of each node", [target](Graph& graph) {
            record_residuals(graph);
            if (!target.tpu && std::ranges::count(graph.nodes, OpId::MaxPool, &Node::op) > 0) share_zeros(graph);
          }};
}

}  // namespace onnx_mem
