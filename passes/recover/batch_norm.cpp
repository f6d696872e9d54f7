// Puts back the BatchNorm layers that an exporter folded into the convolutions before them.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "analyzer/ir/rewriter.h"
#include "analyzer/ir/text.h"
#include "passes/recover/habits.h"
#include "passes/recover/matcher.h"
#include "passes/recover/recover.h"

namespace onnx_mem {
namespace {

bool may_hold_norm(const Matcher& match, const Node& node) {
  if (!one_of(node.op, {OpId::Conv, OpId::ConvTranspose, OpId::Gemm}) || node.output(0) == TensorId::None) return false;
  const auto is_stored = [&](TensorId id) { return id == TensorId::None || match.graph()[id].stored(); };
  return is_stored(node.inputs[1]) && is_stored(node.input(2)) &&
         match.reader(&node, OpId::BatchNormalization) == nullptr;
}

// The convolutions of gates and of output heads have no norm after them.
bool is_inner_feature_map(const Matcher& match, TensorId id) {
  return element_count(std::span(match.graph()[id].shape).subspan(2)) > 1 && !match.wiring().is_output(id);
}

struct Layers {
  std::vector<int> shown;     // the file shows that a norm was folded into these
  std::vector<int> possible;  // those, and the convolutions that could hide one
  bool has_norms = false;
};

Layers survey(const Matcher& match) {
  const Graph& graph = match.graph();
  Layers layers{.has_norms = std::ranges::any_of(graph.nodes, is_normalization, &Node::op)};
  for (int step = 0; step < std::ssize(graph.nodes); ++step) {
    const Node& node = graph.nodes[step];
    if (!may_hold_norm(match, node)) continue;
    const bool is_shown = habits_of(graph).shows_folded_norm(graph, node);
    // Folding leaves a bias, unless the norm is untrained. So beside other norms, no bias means no norm.
    const bool could_hide = is_convolution(node.op) && (node.input(2) != TensorId::None || !layers.has_norms);
    if (is_shown) layers.shown.push_back(step);
    if (is_shown || could_hide) layers.possible.push_back(step);
  }
  return layers;
}

// Why a PyTorch export that shows no norm at all may have had them, or nothing.
std::string_view grounds_for_doubt(const Graph& graph, const std::vector<int>& possible) {
  const auto is_statistic = [](const std::string& name) { return name.ends_with("running_mean"); };
  if (std::ranges::any_of(graph.file->source_tensors, is_statistic)) return "the model's signature lists some";
  // Detectors fold their own norms before they export, and keep the blocks that held them.
  const auto is_in_block = [&](int step) {
    const Node& layer = graph.nodes[step];
    return layer.input(2) != TensorId::None && graph[layer.inputs[1]].name.text().ends_with(".conv.weight");
  };
  const bool mostly_in_blocks = 2 * std::ranges::count_if(possible, is_in_block) > std::ssize(possible);
  return mostly_in_blocks ? "its convolutions lie in blocks that usually have one" : "";
}

// The steps of the layers that a norm was folded into.
Known<std::vector<int>> find_folded_norms(const Matcher& match, BatchNormChoice choice) {
  const Graph& graph = match.graph();
  auto [shown, possible, has_norms] = survey(match);
  const auto restored = [](const std::vector<int>& steps, Basis basis) -> Known<std::vector<int>> {
    if (steps.empty()) return {};
    return {steps,
            {basis,
             fmt::format("restored {} that the exporter had folded", counted(std::ssize(steps), "BatchNorm layer"))}};
  };
  if (choice == BatchNormChoice::Restore) return restored(possible, Basis::User);
  if (!shown.empty() || has_norms) return restored(shown, Basis::Evidence);
  std::erase_if(possible, [&](int step) { return !is_inner_feature_map(match, graph.nodes[step].outputs[0]); });
  if (possible.empty()) return {};
  if (habits_of(graph).from_pytorch) {
    const std::string_view grounds = grounds_for_doubt(graph, possible);
    if (grounds.empty()) return {};
    return {
        {},
        {Basis::Guess,
         fmt::format("the file shows no BatchNorm, but {}: the range covers {}, and onnx_mem.export would settle it",
                     grounds, how_to_choose(Reading::MoreBatchNorm)),
         Reading::MoreBatchNorm, true}};
  }
  // With no evidence either way, the larger answer is the safe one.
  std::erase_if(possible, [&](int step) { return graph.nodes[step].input(2) == TensorId::None; });
  // Where TensorFlow's own names have survived, a folded norm would have shown in them.
  const auto has_own_name = [](const Tensor& tensor) {
    return tensor.stored() && contains(tensor.name.text(), "ReadVariableOp");
  };
  if (possible.empty() || std::ranges::any_of(graph.tensors, has_own_name)) return {};
  return {possible,
          {Basis::Guess,
           fmt::format("guessed a folded BatchNorm after {}; {} if there was none",
                       counted(std::ssize(possible), "convolution"), how_to_choose(Reading::NoBatchNorm)),
           Reading::NoBatchNorm}};
}

// Finds the module that a lost layer most likely was, which matters only to checkpointing and to reports.
class Homes {
 public:
  explicit Homes(const Matcher& match) : match_(&match), file_(*match.graph().file) {
    for (const Module& module : file_.modules) paths_.insert(module.path);
  }

  [[nodiscard]] FileFacts& file() { return file_; }

  ModuleId after(const Node& conv) {
    const Graph& graph = match_->graph();
    const auto* recorded = conv.attributes.find<std::int64_t>("folded_norm_module");
    if (recorded != nullptr && *recorded >= 0 && *recorded < std::ssize(graph.file->modules))
      return static_cast<ModuleId>(*recorded);
    const Module& layer = graph.module(conv.module);
    const auto readers = match_->wiring().readers(conv.outputs[0]);
    const Node* reader = readers.empty() ? nullptr : &graph.nodes[readers.front()];
    ModuleId next = reader != nullptr ? reader->module : ModuleId::Root;
    while (next != ModuleId::Root && graph.module(next).parent != layer.parent) next = graph.module(next).parent;
    const std::string& next_path = graph.module(next).path;
    const std::string next_name = next_path.substr(next_path.rfind('.') + 1);
    // A module that held a norm and an activation is left with the activation.
    const bool next_activates = next != ModuleId::Root && is_unary(reader->op);
    if (next_activates && (next_name.starts_with("bn") || next_name.starts_with("norm"))) return next;
    const std::size_t dot = layer.path.rfind('.') + 1;
    const std::string index = layer.path.substr(dot);
    if (!all_digits(index) || std::cmp_greater_equal(index.size(), std::numeric_limits<int>::digits10))
      return layer.parent;
    const std::string path = layer.path.substr(0, dot) + std::to_string(std::stoi(index) + 1);
    if (paths_.insert(path).second) {
      file_.modules.push_back({path, layer.parent});
      return static_cast<ModuleId>(file_.modules.size() - 1);
    }
    return path == next_path && next_activates && reader->module != next ? next : layer.parent;
  }

 private:
  const Matcher* match_;
  FileFacts file_;
  std::set<std::string> paths_;
};

Node norm_after(Graph& graph, const Node& conv, ModuleId home) {
  Node norm{.op = OpId::BatchNormalization,
            .name = conv.name.suffixed(" (BatchNorm)"),
            .module = home,
            .position = conv.position + 1};
  const std::string& path = graph.module(conv.module).path;
  for (const std::string_view part : {"weight", "bias", "running_mean", "running_var"}) {
    Tensor tensor = graph[conv.inputs[1]];
    tensor.name = fmt::format("{}.BatchNorm.{}", path.empty() ? conv.name.text() : path, part);
    tensor.shape = {graph[conv.outputs[0]].shape[1]};
    tensor.values.reset();
    tensor.may_train = false;
    tensor.requires_grad = !part.starts_with("running");
    norm.inputs.push_back(graph.add(std::move(tensor)));
  }
  return norm;
}

void restore(Graph& graph, BatchNormChoice choice) {
  if (choice == BatchNormChoice::Keep) return;
  const Matcher match(graph);
  const std::vector<int> folded = find_folded_norms(match, choice).adopt(graph.facts);
  if (folded.empty()) return;
  Homes homes(match);
  std::map<int, ModuleId> home_of;
  for (const int step : folded) home_of[step] = homes.after(graph.nodes[step]);
  graph.file = std::make_shared<const FileFacts>(std::move(homes.file()));
  Rewriter rewriter(graph);
  rewriter.rebuild([&](Node& node, int step) {
    if (!home_of.contains(step)) {
      rewriter.emit(std::move(node));
      return;
    }
    Node norm = norm_after(graph, node, home_of[step]);
    node.inputs.resize(2);
    rewriter.emit_pair(std::move(node), std::move(norm), " (before BatchNorm)");
  });
}

}  // namespace

Pass restore_batch_norm(BatchNormChoice choice) {
  return {"batch-norm", "layers with their biases", "a BatchNormalization after each layer that one was folded into",
          [choice](Graph& graph) { restore(graph, choice); }};
}

}  // namespace onnx_mem
