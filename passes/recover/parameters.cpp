// Tells the weights that training updates from the constants that it does not.
#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/operators.h"
#include "analyzer/ir/text.h"
#include "passes/recover/matcher.h"
#include "passes/recover/recover.h"

namespace onnx_mem {
namespace {

enum class Evidence : std::uint8_t { None, Parameter, Constant };

Evidence evidence_of_use(const Node& node, std::size_t slot) {
  const std::string& op = node.op;
  if (op == "BatchNormalization" && slot > 2) return Evidence::Constant;
  if (is_recurrent(op) && slot > 3) return Evidence::Constant;
  if (one_of(op, {"Resize", "Upsample", "Clip", "Pad", "Pow", "Where", "Range", "ScatterND"}) && slot > 0)
    return Evidence::Constant;
  const bool has_weights =
      is_convolution(op) || is_matrix_product(op) || is_normalization(op) || is_recurrent(op) || op == "PRelu";
  return has_weights && slot > 0 ? Evidence::Parameter : Evidence::None;
}

// The frequencies of a rotary or sinusoidal embedding.
bool feeds_sine(const Matcher& match, TensorId id, int depth = 6) {
  return depth > 0 && std::ranges::any_of(match.wiring().readers(id), [&](int step) {
           const Node& node = match.graph().nodes[step];
           const bool plain = is_reshaping(node.op) || one_of(node.op, {"MatMul", "Mul", "Div", "Transpose", "Concat",
                                                                        "Expand", "Cast", "Einsum"});
           return node.op == "Sin" || node.op == "Cos" ||
                  (plain && match.wiring().readers(id).size() <= 4 &&
                   feeds_sine(match, Matcher::result(&node), depth - 1));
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

// TorchScript stores equal weights once, and gives each further one as an Identity. Untrained models have many.
void separate_equal_weights(Graph& graph) {
  if (graph.file->exporter != Exporter::TorchScript) return;
  for (Node& node : graph.nodes) {
    if (node.op != "Identity" || Matcher::result(&node) == TensorId::None ||
        graph[node.inputs[0]].origin != Origin::Initializer)
      continue;
    graph[node.outputs[0]].origin = Origin::Initializer;
    node.op.clear();
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.op.empty(); });
}

}  // namespace

void mark_parameters(Graph& graph) {
  separate_equal_weights(graph);
  const Matcher match(graph);
  std::vector<Evidence> evidence(graph.tensors.size());
  for (const Node& node : graph.nodes) {
    for (std::size_t slot = 0; slot < node.inputs.size(); ++slot) {
      if (node.inputs[slot] == TensorId::None) continue;
      Evidence& known = evidence[index_of(node.inputs[slot])];
      if (known != Evidence::Parameter) known = std::max(known, evidence_of_use(node, slot));
    }
  }
  for (std::size_t index = 0; index < graph.tensors.size(); ++index) {
    Tensor& tensor = graph.tensors[index];
    const auto id = static_cast<TensorId>(index);
    if (!tensor.stored() || !is_float(tensor.dtype) || match.wiring().readers(id).empty()) continue;
    if (tensor.origin == Origin::ConstantNode) {
      // PyTorch never writes a parameter as a Constant node. Paddle writes nothing else.
      tensor.requires_grad = evidence[index] == Evidence::Parameter && graph.file->exporter == Exporter::Other;
    } else if (evidence[index] == Evidence::None) {
      const bool named = contains(tensor.name.text(), ".") && graph.file->exporter != Exporter::TensorFlow;
      tensor.requires_grad = (tensor.count() > 1 || named) && !named_as_buffer(tensor.name.text(), Evidence::None) &&
                             !feeds_sine(match, id);
    } else {
      tensor.requires_grad =
          evidence[index] == Evidence::Parameter && !named_as_buffer(tensor.name.text(), Evidence::Parameter);
    }
  }
}

std::int64_t count_parameters(const Graph& graph) {
  const Wiring wiring(graph);
  std::int64_t count = 0;
  for (std::size_t index = 0; index < graph.tensors.size(); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (tensor.stored() && tensor.requires_grad && !wiring.readers(static_cast<TensorId>(index)).empty())
      count = checked_add(count, tensor.count());
  }
  return count;
}

}  // namespace onnx_mem
