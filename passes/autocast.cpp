#include <map>

#include "analyzer/ir/operators.h"
#include "analyzer/ir/text.h"
#include "passes/precision.h"

namespace onnx_mem {
namespace {

enum class Policy : std::uint8_t { Half, Float, Promote, FollowFirst };

// From ATen's autocast_mode.h in PyTorch 2.10.
Policy policy_of(const Node& node) {
  const std::string& op = node.op;
  if (is_convolution(op) || is_matrix_product(op) || is_recurrent(op) || one_of(op, {"Einsum", "PRelu", "Attention"}))
    return Policy::Half;
  if (one_of(op, {"Acos",
                  "Asin",
                  "Cosh",
                  "Sinh",
                  "Tan",
                  "Exp",
                  "Log",
                  "Reciprocal",
                  "Rsqrt",
                  "Pow",
                  "Softplus",
                  "ReduceLogSumExp",
                  "LayerNormalization",
                  "GroupNormalization",
                  "Resize",
                  "Upsample",
                  "Softmax",
                  "LogSoftmax",
                  "ReduceSum",
                  "ReduceProd",
                  "CumSum",
                  "ReduceL1",
                  "ReduceL2",
                  "LpNormalization"})) {
    return Policy::Float;
  }
  return is_broadcasting(op) || one_of(op, {"Concat", "GridSample", "ScatterND"}) ? Policy::Promote
                                                                                  : Policy::FollowFirst;
}

class Autocaster {
 public:
  Autocaster(Graph& graph, DType half) : graph_(&graph), half_(half) {}

  void run() {
    Graph& graph = *graph_;
    std::vector<DType> in_file;
    in_file.reserve(graph.tensors.size());
    for (const Tensor& tensor : graph.tensors) in_file.push_back(tensor.dtype);
    for (Node& node : std::exchange(graph.nodes, {})) {
      const Policy policy = policy_of(node);
      DType result = policy == Policy::Half ? half_ : DType::Float32;
      if (policy == Policy::Half || policy == Policy::Float) {
        for (TensorId& id : node.inputs) id = cast(id, result, node);
      } else if (node.op != "Cast" || in_file[index_of(node.inputs[0])] == in_file[index_of(node.outputs[0])]) {
        // A cast that changed nothing in the file was a type_as(), which goes on changing nothing.
        result = common_type(node, policy);
      } else {
        result = graph[node.outputs[0]].dtype;
      }
      node.for_each_output([&](TensorId id) {
        if (is_float(graph[id].dtype)) graph[id].dtype = result;
      });
      graph.nodes.push_back(std::move(node));
    }
    // The cache is emptied when the autocast block ends.
    for (const auto& [weight, copy] : cache_) graph.nodes.back().held.push_back(copy);
  }

 private:
  static bool is_scalar(const Tensor& tensor) {
    return tensor.rank() == 0 || (tensor.count() == 1 && tensor.stored() && !tensor.requires_grad);
  }

  [[nodiscard]] DType common_type(const Node& node, Policy policy) const {
    DType widest = DType::Undefined;
    for (const TensorId id : node.inputs) {
      if (id == TensorId::None || !is_float((*graph_)[id].dtype) || is_scalar((*graph_)[id])) continue;
      if (bits_of((*graph_)[id].dtype) > bits_of(widest)) widest = (*graph_)[id].dtype;
      if (policy == Policy::FollowFirst) break;
    }
    return widest == DType::Undefined ? DType::Float32 : widest;
  }

  TensorId cast(TensorId id, DType dtype, const Node& reader) {
    if (id == TensorId::None) return id;
    const Tensor& source = (*graph_)[id];
    if (!is_float(source.dtype) || source.dtype == dtype || is_scalar(source)) return id;
    const bool cached = source.stored() && source.requires_grad;
    if (cached && cache_.contains(id)) return cache_[id];
    Tensor copy = source;
    copy.name = copy.name.suffixed(dtype == half_ ? " (half)" : " (float)");
    copy.dtype = dtype;
    copy.origin = Origin::Computed;
    copy.listed = false;
    const TensorId result = graph_->add(std::move(copy));
    graph_->nodes.push_back({.op = "Cast",
                             .name = reader.name,
                             .module = reader.module,
                             .position = reader.position,
                             .inputs = {id},
                             .outputs = {result}});
    if (cached) cache_[id] = result;
    return result;
  }

  Graph* graph_;
  DType half_;
  std::map<TensorId, TensorId> cache_;
};

}  // namespace

Graph autocast(Graph graph, DType half) {
  graph = convert_precision(std::move(graph), Precision::Fp32);
  Autocaster(graph, half).run();
  return graph;
}

}  // namespace onnx_mem
