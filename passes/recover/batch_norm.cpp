// Puts back the BatchNorm layers that an exporter folded into the convolutions before them.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "analyzer/ir/operators.h"
#include "analyzer/ir/text.h"
#include "passes/recover/matcher.h"
#include "passes/recover/recover.h"

namespace onnx_mem {
namespace {

bool generated_by_torchscript(const std::string& name) { return name.starts_with("onnx::Conv") || all_digits(name); }

class Restorer : private Matcher {
 public:
  Restorer(Graph& graph, BatchNormChoice choice) : Matcher(graph), choice_(choice), facts_(*graph.file) {
    for (const Module& module : facts_.modules) paths_.insert(module.path);
    for (const Node& node : graph.nodes) {
      has_norms_ = has_norms_ || is_normalization(node.op);
      has_traces_ = has_traces_ || (is_candidate(node) && has_trace(node));
    }
  }

  void run() {
    std::vector<std::optional<ModuleId>> homes;
    for (const Node& node : graph().nodes)
      homes.push_back(is_candidate(node) && was_folded(node) ? std::optional(home_of(node)) : std::nullopt);
    std::int64_t restored = 0;
    std::size_t step = 0;
    for (Node& node : std::exchange(graph().nodes, {})) {
      graph().nodes.push_back(std::move(node));
      if (const auto home = homes[step++]) {
        restore(*home);
        ++restored;
      }
    }
    if (restored == 0) return;
    graph().file = std::make_shared<const FileFacts>(std::move(facts_));
    if (!has_traces_ && choice_ == BatchNormChoice::Auto) graph().alternatives["batchnorm"] = "keep";
    graph().assume(has_traces_ || choice_ == BatchNormChoice::Restore
                       ? fmt::format("restored {} that the exporter had folded", counted(restored, "BatchNorm layer"))
                       : fmt::format("guessed a folded BatchNorm after {}; --batchnorm keep if there was none",
                                     counted(restored, "convolution")));
  }

 private:
  [[nodiscard]] bool is_candidate(const Node& node) const {
    const bool folds =
        one_of(node.op, {"Conv", "ConvTranspose"}) || (node.op == "Gemm" && contains(node.source_op, "batch_norm"));
    return folds && node.input(2) != TensorId::None && graph()[node.inputs[1]].stored() &&
           graph()[node.inputs[2]].stored() && result(&node) != TensorId::None &&
           reader(&node, "BatchNormalization") == nullptr;
  }

  [[nodiscard]] bool has_trace(const Node& conv) const {
    const std::string weight = graph()[conv.inputs[1]].name.text();
    const std::string bias = graph()[conv.inputs[2]].name.text();
    if (facts_.exporter == Exporter::TorchScript)
      return generated_by_torchscript(weight) && generated_by_torchscript(bias);
    if (facts_.exporter == Exporter::Dynamo) return conv.source_op.empty() || contains(conv.source_op, "batch_norm");
    return contains_any(lowercase(weight + " " + bias + " " + graph()[result(&conv)].name.text()),
                        {"fused_bn", "batchnorm", "batch_norm", "_bn/", "/bn"});
  }

  [[nodiscard]] bool was_folded(const Node& conv) const {
    if (choice_ != BatchNormChoice::Auto) return choice_ == BatchNormChoice::Restore;
    if (has_traces_ || facts_.exporter == Exporter::TorchScript || facts_.exporter == Exporter::Dynamo)
      return has_trace(conv);
    // With no evidence either way, the larger answer is the safe one. Gates and heads have no norm.
    const Shape& shape = graph()[result(&conv)].shape;
    return !has_norms_ && element_count(std::span(shape).subspan(2)) > 1 && !wiring().is_output(result(&conv));
  }

  // The module that the lost layer most likely was, which matters only to checkpointing.
  ModuleId home_of(const Node& conv) {
    const auto* recorded = conv.attributes.find<std::int64_t>("folded_norm_module");
    if (recorded != nullptr && *recorded >= 0 && *recorded < std::ssize(graph().file->modules))
      return static_cast<ModuleId>(*recorded);
    const Module layer = graph().module(conv.module);
    ModuleId next = wiring().readers(result(&conv)).empty()
                        ? ModuleId::Root
                        : graph().nodes[wiring().readers(result(&conv)).front()].module;
    while (next != ModuleId::Root && graph().module(next).parent != layer.parent) next = graph().module(next).parent;
    const std::string& next_path = graph().module(next).path;
    const std::string next_name = next_path.substr(next_path.rfind('.') + 1);
    const Node* after = next == ModuleId::Root ? nullptr : &graph().nodes[wiring().readers(result(&conv)).front()];
    if (after != nullptr && is_unary(after->op) && (next_name.starts_with("bn") || next_name.starts_with("norm")))
      return next;
    const std::size_t dot = layer.path.rfind('.') + 1;
    if (const std::string index = layer.path.substr(dot); all_digits(index) && index.size() < 9) {
      const std::string path = layer.path.substr(0, dot) + std::to_string(std::stoi(index) + 1);
      if (paths_.insert(path).second) {
        facts_.modules.push_back({path, layer.parent});
        return static_cast<ModuleId>(facts_.modules.size() - 1);
      }
      if (path == next_path && after != nullptr && after->module != next && is_unary(after->op)) return next;
    }
    return layer.parent;
  }

  void restore(ModuleId home) {
    Node& conv = graph().nodes.back();
    const TensorId normalized = conv.outputs[0];
    Tensor raw = graph()[normalized];
    raw.name = raw.name.suffixed(" (before BatchNorm)");
    Node norm{.op = "BatchNormalization",
              .name = conv.name.suffixed(" (BatchNorm)"),
              .module = home,
              .position = conv.position + 1,
              .inputs = {graph().add(std::move(raw))},
              .outputs = {normalized}};
    const std::string& path = graph().module(conv.module).path;
    for (const std::string_view part : {"weight", "bias", "running_mean", "running_var"}) {
      Tensor tensor = graph()[conv.inputs[2]];
      tensor.name = fmt::format("{}.BatchNorm.{}", path.empty() ? conv.name.text() : path, part);
      tensor.shape = {graph()[normalized].shape[1]};
      tensor.values.reset();
      tensor.requires_grad = !part.starts_with("running");
      norm.inputs.push_back(graph().add(std::move(tensor)));
    }
    conv.inputs.resize(2);
    conv.outputs[0] = norm.inputs[0];
    graph().nodes.push_back(std::move(norm));
  }

  BatchNormChoice choice_;
  FileFacts facts_;
  std::set<std::string> paths_;
  bool has_norms_ = false;
  bool has_traces_ = false;
};

}  // namespace

void restore_batch_norm(Graph& graph, BatchNormChoice choice) { Restorer(graph, choice).run(); }

}  // namespace onnx_mem
