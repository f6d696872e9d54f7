// The type of every tensor: as stored, as torch.autocast casts it on CUDA, and as each operator promotes it.
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>
#include <set>

#include "analyzer/ir/rewriter.h"
#include "analyzer/ir/text.h"
#include "passes/base.h"
#include "passes/precision.h"
#include "runtimes/pytorch/eager.h"

namespace onnx_mem {
namespace {

enum class Policy : std::uint8_t { Half, Float, Promote, FollowFirst };

// python/onnx_mem/_torch/cuda/autocast.json, which the Python package reads too.
constexpr std::string_view kLists =
#include "autocast.inc"
    ;

struct Lists {
  std::map<std::string, Policy, std::less<>> by_onnx_name;
  std::set<std::string, std::less<>> with_float_result;  // by PyTorch's names
};

Lists read_lists() {
  const auto json = nlohmann::json::parse(kLists);
  const std::map<std::string, Policy> policies{
      {"half", Policy::Half}, {"float", Policy::Float}, {"float_result", Policy::Float}, {"widest", Policy::Promote}};
  Lists lists;
  for (const auto& [word, policy] : policies) {
    for (const auto& row : json.at(word).items()) {
      if (word == "float_result") lists.with_float_result.insert(row.key());
      for (const auto& name : row.value()) lists.by_onnx_name.emplace(name.get<std::string>(), policy);
    }
  }
  return lists;
}

const Lists& lists() {
  static const Lists kRead = read_lists();
  return kRead;
}

Policy policy_of(const Node& node) {
  OpId kin = node.op;
  if (is_convolution(kin)) kin = OpId::Conv;
  if (is_matrix_product(kin)) kin = OpId::MatMul;
  for (const OpId op : {node.op, kin}) {
    const auto found = lists().by_onnx_name.find(name_of(op));
    if (found != lists().by_onnx_name.end()) return found->second;
  }
  return is_broadcasting(node.op) || node.op == OpId::Concat ? Policy::Promote : Policy::FollowFirst;
}

// These read half precision and write float32 directly. A plain export's reduction may stand for one that does not.
bool widens_by_itself(const Node& node) {
  return one_of(node.op, {OpId::Softmax, OpId::LogSoftmax}) ||
         (node.hints && lists().with_float_result.contains(node.source_op.text()));
}

class Autocaster {
 public:
  // `half` is Undefined where autocast is off, but for the model's own regions.
  Autocaster(Graph& graph, DType half, const Cuda& cuda)
      : graph_(&graph), rewriter_(graph), half_(half), cuda_(&cuda) {}

  void run() {
    rewriter_.rebuild([&](Node& node, int) {
      if (node.op == OpId::RMSNormalization && splits_norm(node)) return;
      const bool keeps_type = half_ != DType::Undefined && node.attributes.integer(kKeepsInputType) != 0;
      const DType given = keeps_type ? (*graph_)[node.inputs[0]].dtype : DType::Undefined;
      if (node.hints) {
        retype_recorded(node);
      } else if (half_ != DType::Undefined) {
        retype_exported(node);
      }
      if (given == DType::Float32) {
        emit_widened(std::move(node));
      } else {
        rewriter_.emit(std::move(node));
      }
    });
    // The cache is emptied when the autocast block ends.
    for (const auto& [weight, copy] : cache_) graph_->nodes.back().held.push_back(copy);
  }

 private:
  [[nodiscard]] DType half_for(const Node& node) const {
    return node.hints ? node.hints->region.value_or(half_) : half_;
  }

  void emit_widened(Node node) {
    const TensorId result = node.outputs[0];
    Node widening = node_beside(node, OpId::Cast, {}, {});
    widening.hints = node.hints;
    rewriter_.emit_pair(std::move(node), std::move(widening), " (half)");
    (*graph_)[result].dtype = DType::Float32;
  }

  void set_results(const Node& node, DType dtype) {
    node.for_each_output([&](TensorId id) {
      if (is_float((*graph_)[id].dtype) && is_float(dtype)) (*graph_)[id].dtype = dtype;
    });
  }

  void cast_operands(Node& node, DType dtype) {
    const bool skips_copy = dtype == DType::Float32 && half_for(node) == DType::Float16 && widens_by_itself(node);
    for (TensorId& id : node.inputs) {
      const TensorId given = std::exchange(id, skips_copy ? id : cast(id, dtype, node));
      // The caller holds what it passed until the operator returns.
      if (given != id && !(*graph_)[given].stored()) node.held.push_back(given);
    }
    set_results(node, dtype);
  }

  // Where autocast meets an RMSNorm of half precision, releases differ.
  bool widens_norm(const Node& node) {
    if (node.op != OpId::RMSNormalization || half_for(node) == DType::Undefined) return false;
    if (!is_half((*graph_)[node.inputs[0]].dtype)) return false;
    cuda_->note_release(*graph_, "leaves RMSNorm in half precision under autocast", "runs RMSNorm in float32");
    return cuda_->is_newer(*graph_);
  }

  // The fused kernel takes no weight of another type. The formula then runs step by step, in float32.
  bool splits_norm(Node& node) {
    Graph& graph = *graph_;
    const DType given = graph[node.inputs[0]].dtype;
    const TensorId weight = node.input(1);
    if (!node.hints || weight == TensorId::None || !is_half(given) || graph[weight].dtype == given || widens_norm(node))
      return false;
    const TensorId wide = cast(node.inputs[0], DType::Float32, node);
    const TensorId normalized = rewriter_.emit(node, node.op, {wide}, derived_from(graph[wide], " (normalized)"));
    const TensorId scaled =
        rewriter_.emit(node, OpId::Mul, {normalized, weight}, derived_from(graph[wide], " (scaled)"));
    Rewriter::replace(node, OpId::Cast, {scaled});
    set_results(node, given);
    rewriter_.emit(std::move(node));
    return true;
  }

  void retype_exported(Node& node) {
    const Policy policy = widens_norm(node) ? Policy::Float : policy_of(node);
    if (policy == Policy::Half || policy == Policy::Float) {
      cast_operands(node, policy == Policy::Half ? half_ : DType::Float32);
      return;
    }
    // A cast between floating-point types is taken for a type_as(), which changes nothing here.
    const DType common = common_type(node, policy);
    set_results(node, common == DType::Undefined ? DType::Float32 : common);
  }

  void retype_recorded(Node& node) {
    const NodeHints& hints = *node.hints;
    const DType half = half_for(node);
    Autocast listed = half == DType::Undefined ? Autocast::Unlisted : hints.autocast;
    if (node.op == OpId::RMSNormalization) listed = widens_norm(node) ? Autocast::Float : Autocast::Unlisted;
    const Ints aliases = node.attributes.integers("aliases");
    const TensorId viewed =
        node.in_place ? node.inputs[0] : (aliases.empty() ? TensorId::None : node.input(aliases[0]));
    if (viewed != TensorId::None) {
      set_results(node, (*graph_)[viewed].dtype);
    } else if (listed != Autocast::Unlisted && node.op != OpId::Cast && !node.inputs.empty()) {
      const DType widest = common_type(node, Policy::Promote);
      if (widest == DType::Float64) return;
      if (listed == Autocast::Half) cast_operands(node, half);
      if (listed == Autocast::Float) cast_operands(node, DType::Float32);
      if (listed == Autocast::Widest) cast_operands(node, widest);
    } else if (hints.type_of != TensorId::None) {
      set_results(node, (*graph_)[hints.type_of].dtype);
    } else if (!hints.fixed_type) {
      const bool follows_first = is_normalization(node.op) || node.op == OpId::Update;
      set_results(node, common_type(node, follows_first ? Policy::FollowFirst : Policy::Promote));
    }
  }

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
    return widest;
  }

  TensorId cast(TensorId id, DType dtype, const Node& reader) {
    if (id == TensorId::None) return id;
    const Tensor& source = (*graph_)[id];
    if (!is_float(source.dtype) || !is_float(dtype) || source.dtype == dtype || is_scalar(source)) return id;
    const bool cached = source.stored() && source.requires_grad && !reader.no_grad;
    if (cached && cache_.contains(id)) return cache_[id];
    Tensor copy = derived_from(source, is_half(dtype) ? " (half)" : " (float)");
    copy.dtype = dtype;
    const TensorId result = rewriter_.emit(reader, OpId::Cast, {id}, std::move(copy));
    if (cached) cache_[id] = result;
    return result;
  }

  Graph* graph_;
  Rewriter rewriter_;
  DType half_;
  const Cuda* cuda_;
  std::map<TensorId, TensorId> cache_;
};

// Under autocast the parameters that train are float32. A frozen base stays as it is stored, and its type is then the
// one to compute in, since any other would need a copy of it.
DType widen(Graph& graph, DType half) {
  Bytes widened = 0;
  Bytes kept = 0;
  for (Tensor& tensor : graph.tensors) {
    if (tensor.frozen && is_half(tensor.dtype)) {
      half = tensor.dtype;
      kept = checked_add(kept, tensor.bytes());
      continue;
    }
    if (tensor.requires_grad && is_half(tensor.dtype)) widened = checked_add(widened, tensor.bytes());
    if (is_float(tensor.dtype)) tensor.dtype = DType::Float32;
  }
  if (kept > 0) {
    graph.facts.record(Basis::Evidence,
                       fmt::format("amp leaves the frozen weights in {} ({})", name_of(half), format_bytes(kept)));
  }
  if (widened > 0) {
    graph.facts.record(Basis::Guess,
                       fmt::format("amp keeps weights in float32, so {} of them is doubled; {} native keeps 16 bits",
                                   format_bytes(widened), setting::kPrecision));
  }
  return half;
}

void assign(Graph& graph, Precision precision, const Cuda& cuda) {
  // A recorded result keeps its type until its operator is seen, since the code may have named it.
  std::vector<std::pair<TensorId, DType>> recorded;
  for (const Node& node : graph.nodes) {
    if (node.hints && !is_quantized(precision))
      node.for_each_output([&](TensorId id) { recorded.emplace_back(id, graph[id].dtype); });
  }
  const bool is_mixed = precision == Precision::Amp;
  const DType half = is_mixed ? widen(graph, DType::Float16) : DType::Undefined;
  if (!is_mixed) convert_precision(precision).run(graph);
  for (const auto& [id, dtype] : recorded) graph[id].dtype = dtype;
  if (is_mixed || !recorded.empty()) Autocaster(graph, half, cuda).run();
}

}  // namespace

Pass assign_types(Precision precision, const Cuda& cuda) {
  return {"types", "the parameters that train", "the recipe's types, and a Cast wherever autocast makes one",
          [=](Graph& graph) { assign(graph, precision, cuda); }};
}

}  // namespace onnx_mem
