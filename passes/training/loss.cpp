// Which outputs are trained, and on which loss.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "analyzer/ir/error.h"
#include "analyzer/ir/rewriter.h"
#include "analyzer/ir/text.h"
#include "passes/linear_layers.h"
#include "passes/recording.h"
#include "passes/training/losses.h"
#include "passes/training/training.h"

namespace onnx_mem {
namespace {

// The head that a parameter belongs to, going by the usual names: "aux" or "deep_supervision_heads.2".
std::string auxiliary_head_of(const std::string& parameter) {
  const Strings parts = split(parameter, '.');
  std::string path;
  for (std::size_t part = 0; part + 1 < parts.size(); ++part) {
    path += (part > 0 ? "." : "") + parts[part];
    if (!contains_any(lowercase(parts[part]), {"aux", "supervision"})) continue;
    const bool is_list_of_heads = part + 3 < parts.size() && all_digits(parts[part + 1]);
    return is_list_of_heads ? path + "." + parts[part + 1] : path;
  }
  return "";
}

// An export in eval mode leaves out the heads that only train, but may still list their parameters.
Known<std::int64_t> find_hidden_heads(const Graph& graph, const Training& training) {
  std::set<std::string> heads;
  for (const std::string& name : graph.file->source_tensors) heads.insert(auxiliary_head_of(name));
  heads.erase("");
  for (const Module& module : graph.file->modules) {
    if (!heads.empty()) heads.erase(auxiliary_head_of(module.path + ".weight"));
  }
  if (training.aux_heads) {
    const std::int64_t count = training.aux_heads == Training::kListedHeads ? std::ssize(heads) : *training.aux_heads;
    return {count,
            {Basis::User, fmt::format("{}, each as one more output like the first, without its own layers",
                                      counted(count, "auxiliary head"))}};
  }
  if (heads.empty()) return {};
  return {0,
          {Basis::Guess,
           fmt::format("the export left out {}: the range covers {}, and onnx_mem.export would settle it",
                       listing({heads.begin(), heads.end()}, 3), how_to_choose(Reading::ListedHeads)),
           Reading::ListedHeads, true}};
}

// The backward pass starts from every output that has a gradient. Beside a loss, the others are only kept.
void keep_own_loss(Graph& graph) {
  const Wiring wiring(graph);
  const Node last = graph.nodes.back();
  for (TensorId& id : graph.outputs) {
    const int producer = wiring.producer(id);
    if (producer >= 0 && graph.nodes[producer].phase == Phase::Loss) continue;
    id = Rewriter(graph).emit(last, OpId::Identity, {id}, derived_from(graph[id], " (returned)"));
    graph.nodes.back().no_grad = true;
    graph.nodes.back().position += kPositionStep;
  }
  graph.facts.record(Basis::Hint, "the loss is the one in the file");
}

// The head and a cross-entropy, on a part of the tokens at a time. Each part's gradient is made at once, so no logits
// outlive their part: one part stands for all.
void keep_one_chunk(Graph& graph, std::int64_t chunks) {
  const std::vector<LinearLayer> layers = find_linear_layers(graph);
  if (layers.empty() || graph[graph.nodes[layers.back().step].outputs[0]].rank() != 3) {
    throw Error(fmt::format("{} is for a model whose last layer gives logits for each token", setting::kLossChunks),
                "leave it out");
  }
  const int head = layers.back().step;
  const TensorId logits = graph.nodes[head].outputs[0];
  if (&graph.nodes.back() != &graph.nodes[head])
    graph.nodes[head].held.insert(graph.nodes[head].held.end(), graph.nodes.back().held.begin(),
                                  graph.nodes.back().held.end());
  graph.nodes.resize(static_cast<std::size_t>(head) + 1);
  graph[logits].shape[1] = ceil_div(graph[logits].shape[1], chunks);
  erase_where(graph.nodes.back().held, [&](TensorId id) { return graph[id].role != Role::Weight; });
  graph.outputs = {logits};
  graph.facts.record(Basis::User, fmt::format("the head and its cross-entropy run on {} of the tokens in turn",
                                              counted(chunks, "part")));
}

void score_outputs(Graph& graph, const Training& training) {
  const Loss loss = training.loss.value_or(Loss::CrossEntropy);
  const std::vector<bool> learns = carries_gradient(graph);
  TensorIds trained = graph.outputs;
  erase_where(trained, [&](TensorId id) { return graph[id].kind != Kind::Tensor || !learns[index_of(id)]; });
  if (trained.empty() && graph.is_recording())
    throw Error("no output has a gradient", fmt::format("name what trains with {}", setting::kTrainable));
  const bool scores_first_only = loss == Loss::CrossEntropy || loss == Loss::Mse;
  graph.facts.record(
      training.loss ? Basis::User : Basis::Guess,
      fmt::format("loss {}{}", word_of(loss), scores_first_only && trained.size() > 1 ? " on the first output" : ""));
  if (loss == Loss::None || trained.empty() || graph.nodes.empty()) return;
  if (scores_first_only) trained.resize(1);
  // The loss is computed inside the autocast block, so the cache of cast weights lasts until it is done.
  const TensorIds cached = std::exchange(graph.nodes.back().held, {});
  Node head = node_beside(graph.nodes.back(), OpId::Copy, {}, {});
  head.phase = Phase::Loss;
  head.position += kPositionStep;
  head.no_grad = false;
  for (std::int64_t count = find_hidden_heads(graph, training).adopt(graph.facts); count > 0; --count) {
    const Tensor copy = derived_from(graph[trained.front()], " (auxiliary)");
    trained.push_back(Rewriter(graph).emit(head, OpId::Copy, {trained.front()}, copy));
    graph.outputs.push_back(trained.back());
  }
  for (const TensorId id : trained) graph.outputs.push_back(append_loss(graph, loss, id, head.position));
  TensorIds& held = graph.nodes.back().held;
  held.insert(held.end(), cached.begin(), cached.end());
}

// Trainer's compute_loss returns only the loss, so the outputs die before the backward pass.
void keep_only_loss(Graph& graph) {
  if (!has_loss(graph)) return;
  const Wiring wiring(graph);
  for (const TensorId id : std::exchange(graph.outputs, {})) {
    const int step = wiring.producer(id);
    const bool is_loss = step >= 0 && graph.nodes[step].phase == Phase::Loss && !graph.nodes[step].no_grad;
    (is_loss ? graph.outputs : graph.nodes.back().held).push_back(id);
  }
}

}  // namespace

Pass drop_replaced_loss(const Training& training) {
  return {"own-loss", "a recovered graph", "no loss in the graph, if the recipe names one",
          [replaced = training.loss.has_value()](Graph& graph) {
            if (replaced) drop_loss(graph);
          }};
}

Pass add_loss(Training training) {
  return {"loss", "the parameters that train, and final types", "a gradient for just the outputs that are trained",
          [training = std::move(training)](Graph& graph) {
            if (training.loss_chunks > 1) keep_one_chunk(graph, training.loss_chunks);
            if (has_loss(graph)) {
              keep_own_loss(graph);
            } else {
              score_outputs(graph, training);
            }
            if (training.step.loop == Loop::Trainer) keep_only_loss(graph);
          }};
}

}  // namespace onnx_mem
