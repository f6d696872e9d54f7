// peft's LoRA: result = (base(x) + B(A(dropout(x.to(float32)))) * scaling).to(base's type).
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "analyzer/ir/error.h"
#include "analyzer/ir/rewriter.h"
#include "analyzer/ir/text.h"
#include "passes/linear_layers.h"
#include "passes/training/training.h"

namespace onnx_mem {
namespace {

// peft also takes the end of a path: "q_proj".
bool is_target(const std::string& pattern, const Graph& graph, const LinearLayer& layer) {
  const std::string& path = graph.module(graph.nodes[layer.step].module).path;
  return glob_matches(pattern, path) || glob_matches("*." + pattern, path) ||
         glob_matches(pattern, graph[layer.weight].name.text());
}

[[noreturn]] void refuse(const Graph& graph, const std::vector<LinearLayer>& layers, const std::string& pattern) {
  Strings names;
  for (const LinearLayer& layer : layers) {
    const std::string& path = graph.module(graph.nodes[layer.step].module).path;
    const std::string name = path.empty() ? graph[layer.weight].name.text() : path.substr(path.rfind('.') + 1);
    if (std::ranges::find(names, name) == names.end()) names.push_back(name);
  }
  throw Error(fmt::format("{} {} matches no linear layer", setting::kLoraTargets, pattern),
              fmt::format("{}they are called {}", suggestion(pattern, names), listing(names)));
}

Known<std::vector<LinearLayer>> find_targets(const Graph& graph, const Adapters& adapters) {
  std::vector<LinearLayer> layers = find_linear_layers(graph);
  for (const std::string& pattern : adapters.targets) {
    if (std::ranges::none_of(layers, [&](const LinearLayer& layer) { return is_target(pattern, graph, layer); }))
      refuse(graph, layers, pattern);
  }
  std::erase_if(layers, [&](const LinearLayer& layer) {
    if (adapters.targets.empty()) return layer.is_head;
    return std::ranges::none_of(adapters.targets,
                                [&](const std::string& pattern) { return is_target(pattern, graph, layer); });
  });
  if (layers.empty()) {
    throw Error(fmt::format("{} needs linear layers besides the output head, and the model has none", setting::kLora),
                fmt::format("choose what trains with {} instead", setting::kTrainable));
  }
  const bool is_default = adapters.targets.empty();
  Fact fact{is_default ? Basis::Guess : Basis::User, fmt::format("float32 adapters of rank {}, on {}", adapters.rank,
                                                                 counted(std::ssize(layers), "linear layer"))};
  if (is_default) fact.statement += fmt::format(": all but the head ({})", setting::kLoraTargets);
  return {std::move(layers), std::move(fact)};
}

// peft's default is 0, but TRL's and most tutorials' is not.
Known<bool> has_dropout(std::optional<double> asked) {
  if (asked)
    return {*asked > 0, {Basis::User, *asked > 0 ? "the adapters have dropout" : "the adapters have no dropout"}};
  return {
      false,
      {Basis::Guess, fmt::format("the adapters have no dropout, but the range covers some ({})", setting::kLoraDropout),
       Reading::AdapterDropout, true}};
}

class Inserter {
 public:
  Inserter(Graph& graph, std::int64_t rank, bool autocasts, bool drops)
      : graph_(&graph), rewriter_(graph), rank_(rank), autocasts_(autocasts), drops_(drops) {}

  void run(const std::vector<LinearLayer>& layers) {
    auto next = layers.begin();
    rewriter_.rebuild([&](Node& node, int step) {
      if (next != layers.end() && next->step == step) {
        adapt(std::move(node), next++->weight);
      } else {
        rewriter_.emit(std::move(node));
      }
    });
    // Autocast's cache of cast weights.
    for (const auto& [adapter, copy] : copies_) graph_->nodes.back().held.push_back(copy);
  }

 private:
  TensorId adapter(TensorId weight, const char* suffix, Shape shape) {
    const auto [known, is_new] = adapters_.try_emplace({weight, suffix});
    if (!is_new) return known->second;
    Tensor tensor;
    tensor.name = (*graph_)[weight].name.suffixed(suffix);
    tensor.dtype = DType::Float32;
    tensor.shape = std::move(shape);
    tensor.origin = Origin::Initializer;
    tensor.role = Role::Weight;
    tensor.requires_grad = true;
    return known->second = graph_->add(std::move(tensor));
  }

  TensorId cast(const Node& owner, TensorId id, DType dtype) {
    if ((*graph_)[id].dtype == dtype) return id;
    if (copies_.contains(id)) return copies_[id];
    Tensor copy = derived_from((*graph_)[id], " (for the adapter)");
    copy.dtype = dtype;
    const TensorId result = rewriter_.emit(owner, OpId::Cast, {id}, std::move(copy));
    if ((*graph_)[id].stored()) copies_[id] = result;
    return result;
  }

  void adapt(Node base, TensorId weight) {
    Graph& graph = *graph_;
    const Tensor result = graph[base.outputs[0]];
    const DType computed = autocasts_ ? result.dtype : DType::Float32;
    const auto step = [&](OpId op, TensorIds inputs, const char* suffix, std::int64_t width) {
      Tensor tensor = derived_from(result, suffix);
      tensor.dtype = computed;
      tensor.shape.back() = width;
      return rewriter_.emit(base, op, std::move(inputs), std::move(tensor));
    };
    Node last = node_beside(base, OpId::Cast, {}, {base.outputs[0]});
    last.hints = base.hints;
    const TensorId x = base.inputs[0];
    const TensorId plain = base.outputs[0] = graph.add(derived_from(result, " (base)"));
    if (base.hints)
      base.hints = std::make_shared<const NodeHints>(
          NodeHints{.checkpoint = base.hints->checkpoint, .reentrant = base.hints->reentrant});
    rewriter_.emit(Node(base));

    const std::int64_t width = result.shape.back();
    const TensorId down = adapter(weight, " (lora_A)", {graph[x].shape.back(), rank_});
    const TensorId up = adapter(weight, " (lora_B)", {rank_, width});
    const TensorId wide = cast(base, x, DType::Float32);
    const TensorId dropped =
        drops_ ? rewriter_.emit(base, OpId::Dropout, {wide}, derived_from(graph[wide], " (dropped)")) : wide;
    const TensorId narrow =
        step(OpId::Linear, {cast(base, dropped, computed), cast(base, down, computed)}, " (lora_A)", rank_);
    const TensorId update = step(OpId::Linear, {narrow, cast(base, up, computed)}, " (lora_B)", width);
    last.inputs = {step(OpId::Add, {plain, step(OpId::Mul, {update}, " (scaled)", width)}, " (adapted)", width)};
    last.held = {x, wide};
    rewriter_.emit(std::move(last));
  }

  Graph* graph_;
  Rewriter rewriter_;
  std::int64_t rank_;
  bool autocasts_;
  bool drops_;
  std::map<std::pair<TensorId, std::string_view>, TensorId> adapters_;  // a layer that runs twice has one pair
  std::map<TensorId, TensorId> copies_;
};

}  // namespace

Pass add_adapters(const Training& training, bool autocasts) {
  return {"adapters", "final types, and frozen weights", "two small products beside each linear layer that is a target",
          [adapters = training.adapters, dropout = training.adapter_dropout, autocasts](Graph& graph) {
            const std::vector<LinearLayer> layers = find_targets(graph, adapters).adopt(graph.facts);
            Inserter(graph, adapters.rank, autocasts, has_dropout(dropout).adopt(graph.facts)).run(layers);
          }};
}

}  // namespace onnx_mem
