#include "runtimes/pytorch/loop.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "analyzer/memory/liveness.h"

namespace onnx_mem {
namespace {

using Use = Outside::Use;

int first_step_from(const Graph& graph, Phase phase) {
  return static_cast<int>(std::ranges::find_if(graph.nodes, [&](const Node& node) { return node.phase >= phase; }) -
                          graph.nodes.begin());
}

void add_block(Graph& graph, const char* name, Bytes bytes, Role role, std::pair<int, int> steps, Use use) {
  if (bytes > 0 && steps.first < steps.second)
    graph.outside.push_back({graph.add(byte_block(name, bytes, role)), steps.first, steps.second, use});
}

// Each counts once.
Bytes bytes_of_all(const Graph& graph, std::vector<TensorId> ids) {
  std::ranges::sort(ids);
  ids.erase(std::ranges::unique(ids).begin(), ids.end());
  Bytes bytes = 0;
  for (const TensorId id : ids) bytes = checked_add(bytes, graph.size_of(id));
  return bytes;
}

// The gradients that the optimizer reads: those that this step made, and the sums that outlive it.
struct Gradients {
  Bytes fresh = 0;
  Bytes summed = 0;
};

Gradients gradients_of(const Graph& graph) {
  std::vector<bool> is_written(graph.tensors.size());
  std::vector<TensorId> fresh;
  std::vector<TensorId> summed;
  for (const Node& node : graph.nodes) {
    node.for_each_output([&](TensorId id) { is_written[index_of(id)] = true; });
    if (node.phase != Phase::Optimizer) continue;
    for (const TensorId id : node.inputs) {
      const TensorId storage = graph.storage_of(id);
      if (graph[storage].role == Role::Gradient) (is_written[index_of(storage)] ? fresh : summed).push_back(storage);
    }
  }
  return {bytes_of_all(graph, fresh), bytes_of_all(graph, summed)};
}

// What the model returns. A recording shows a returned cache as variables that live until the loss is done.
Bytes returned_bytes(const Graph& graph) {
  std::vector<bool> is_from_model(graph.tensors.size());
  std::vector<TensorId> returned;
  const auto add = [&](TensorId id) {
    const TensorId storage = graph.storage_of(id);
    if (is_from_model[index_of(storage)] && graph[storage].role == Role::Activation) returned.push_back(storage);
  };
  for (const Node& node : graph.nodes) {
    if (node.phase > Phase::Loss) break;
    if (node.phase == Phase::Forward) node.for_each_output([&](TensorId id) { is_from_model[index_of(id)] = true; });
    if (node.phase == Phase::Loss && node.hints) std::ranges::for_each(node.hints->variables, add);
  }
  std::ranges::for_each(graph.outputs, add);
  return bytes_of_all(graph, returned);
}

void carry(Graph& graph, const StepOptions& options) {
  if (options.loop == Loop::Trainer) {
    graph.facts.record(Basis::User,
                       "transformers' Trainer runs the step: it keeps only the loss, and its AdamW is fused");
    return;
  }
  const ZeroGrad zero_grad = options.zero_grad;
  add_block(graph, "the last step's outputs", returned_bytes(graph), Role::Activation,
            {0, first_step_from(graph, Phase::Loss)}, Use::Possible);
  const Bytes gradients = gradients_of(graph).fresh;
  if (zero_grad != ZeroGrad::Early) {
    add_block(graph, "the last step's gradients", gradients, Role::Gradient,
              {0, first_step_from(graph, Phase::Recompute)},
              zero_grad == ZeroGrad::Late ? Use::Certain : Use::Possible);
  }
  const char* outputs = "the last step's outputs";
  if (gradients == 0) {
    graph.facts.record(Basis::Guess, fmt::format("the range covers {}", outputs));
  } else if (zero_grad == ZeroGrad::Auto) {
    graph.facts.record(Basis::Guess, fmt::format("the range covers a late zero_grad() ({} settles that), and {}",
                                                 setting::kZeroGrad, outputs));
  } else {
    graph.facts.record(Basis::User, fmt::format("the loop calls zero_grad() {} the forward pass. The range covers {}",
                                                zero_grad == ZeroGrad::Late ? "after" : "before", outputs));
  }
}

// The rules are those of data_parallel.py, _functions.py and comm.py in torch/nn/parallel.
void gather(Graph& graph, std::int64_t cards) {
  const int loss = first_step_from(graph, Phase::Loss);
  const int update = first_step_from(graph, Phase::Optimizer);
  const auto last = static_cast<int>(graph.nodes.size());
  // The whole batch goes to the first card, and a loss outside the model is computed there.
  std::set<TensorId> of_whole_batch(graph.inputs.begin(), graph.inputs.end());
  for (const Node& node : graph.nodes) {
    const bool is_of_loss = node.phase == Phase::Loss || (node.phase == Phase::Backward && node.forward_step >= loss);
    if (is_of_loss) node.for_each_output([&](TensorId id) { of_whole_batch.insert(id); });
  }
  for (const Buffer& buffer : find_buffers(graph)) {
    if (!of_whole_batch.contains(buffer.owner)) continue;
    Tensor others = graph[buffer.owner];
    others.name = others.name.suffixed(" (of the other cards)");
    others.origin = Origin::Computed;
    others.listed = false;
    others.strides.clear();
    others.shape.insert(others.shape.begin(), cards - 1);
    graph.outside.push_back({graph.add(std::move(others)), buffer.begin, buffer.end});
  }
  // The card's own outputs are counted already. They die once they are gathered.
  const Bytes returned = returned_bytes(graph);
  add_block(graph, "gathered outputs", checked_mul(returned, cards - 1), Role::Activation, {loss, last}, Use::Certain);
  add_block(graph, "the last step's gathered outputs", checked_mul(returned, cards - 1), Role::Activation, {0, loss},
            Use::Possible);
  // Gradients are summed across the cards into new tensors, all at once, at the end of the backward pass.
  const Gradients gradients = gradients_of(graph);
  add_block(graph, "this card's gradients", gradients.summed, Role::Gradient,
            {first_step_from(graph, Phase::Recompute), update}, Use::Certain);
  add_block(graph, "the sum of the cards' gradients", gradients.fresh + gradients.summed, Role::Gradient,
            {update - 1, update}, Use::Certain);
}

bool looks_up_tokens(const Graph& graph) {
  return std::ranges::any_of(graph.inputs, [&](TensorId id) { return !is_float(graph[id].dtype); }) &&
         std::ranges::any_of(graph.nodes, [&](const Node& node) {
           return node.op == OpId::Gather && graph[node.inputs[0]].role == Role::Weight &&
                  graph[node.inputs[0]].rank() == 2 && node.input(1) != TensorId::None &&
                  graph[node.inputs[1]].role == Role::Activation;
         });
}

// What transformers' Trainer does with several cards is from its trainer.py and training_args.py.
void run_in_notebook(Graph& graph, const Recipe& recipe) {
  const std::int64_t cards = recipe.training.step.notebook_cards;
  graph.facts.record({Basis::Guess,
                      fmt::format("a notebook runs its {} cards with nn.DataParallel, and the figures are the first "
                                  "card's. The range covers DistributedDataParallel; for that alone, give {}",
                                  cards, how_to_choose(Reading::Distributed)),
                      Reading::Distributed, true});
  if (recipe.has_packed_base()) {
    graph.facts.record({Basis::Guess,
                        fmt::format("transformers' Trainer leaves a quantized model on one card, and gives it {} times "
                                    "the batch. The range covers that; with one card visible, give {} 1",
                                    cards, setting::kReplicas),
                        Reading::WholeBatch, true});
    return;
  }
  gather(graph, cards);
  if (recipe.precision != Precision::Amp) return;
  Fact fact{Basis::Guess, "under nn.DataParallel, transformers' Trainer runs without autocast", Reading::NoAutocast};
  // Image models mostly train in loops of the user's own, which keep autocast.
  fact.widens_range = looks_up_tokens(graph);
  fact.statement += fact.widens_range ? "; the range covers that"
                                      : fmt::format("; if you use it, give {}", how_to_choose(Reading::NoAutocast));
  graph.facts.record(std::move(fact));
}

}  // namespace

Pass carry_over(const StepOptions& options) {
  return {"loop", "the whole step", "what is left of the last step during the forward pass",
          [options](Graph& graph) { carry(graph, options); }, Stage::Step};
}

Pass gather_on_first_card(const Recipe& recipe) {
  return {"gather", "the whole step", "the whole batch, its outputs and its loss on the first card",
          [recipe](Graph& graph) { run_in_notebook(graph, recipe); }, Stage::Step};
}

}  // namespace onnx_mem
