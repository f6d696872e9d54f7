#include "app/options/unused.h"

#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/text.h"

namespace onnx_mem {
namespace {

// What some options need of a result, and how to say that it is missing.
struct Need {
  std::vector<std::string_view> options;
  bool (*is_met)(const Result&);
  std::string_view otherwise;
};

bool runs_with(const Result& result, bool Capabilities::* capability) {
  const auto has = [&](const Runtime* runtime) { return runtime->capabilities().*capability; };
  return has(result.scenario.runtime) || std::ranges::any_of(result.scenario.judges, has);
}

bool runs_in_pytorch(const Result& result) { return runs_with(result, &Capabilities::expands_segments); }
const Training& training_of(const Result& result) { return result.scenario.recipe.training; }
bool has_optimizer(const Result& result, std::initializer_list<Optimizer> optimizers) {
  return std::ranges::count(optimizers, training_of(result).step.optimizer) > 0;
}
// Passes name the option of a choice that they have made, or state the choice as the user's.
bool says(const Result& result, std::string_view words) {
  return std::ranges::any_of(result.facts.all(), [&](const Fact& fact) { return contains(fact.statement, words); });
}

// clang-format off
const std::vector<Need> kNeeds{
    {{"optimizer", "loss", "lora", "lora-targets", "lora-dropout", "kbit", "loop", "shard", "offload-optimizer",
      "loss-chunks", "aux-heads", "no-weight-decay", "accumulate", "zero-grad", "boxes", "ema", "freeze", "trainable",
      "buffers", "dropout"},
     [](const Result& r) { return r.scenario.trains(); }, "it is for training (--mode train)"},
    {{"serve"}, [](const Result& r) { return !r.scenario.trains(); }, "it is for inference"},
    {{"expandable-segments", "compiled", "pytorch", "zero-grad", "loop", "boxes", "no-weight-decay", "batches"},
     runs_in_pytorch, "it is for PyTorch"},
    {{"attention", "batchnorm", "activations"},
     [](const Result& r) { return runs_with(r, &Capabilities::runs_framework); }, "this runtime runs the file's own nodes"},
    {{"no-reuse", "reorder"}, [](const Result& r) { return runs_with(r, &Capabilities::schedules); },
     "it is for the graph runtime"},
    {{"remat", "budget"},
     [](const Result& r) { return r.scenario.trains() || runs_with(r, &Capabilities::schedules); },
     "in inference it is for the graph runtime"},
    {{"task", "trust-remote-code"}, [](const Result& r) { return r.scenario.request.pretrained != nullptr; },
     "it is for a pretrained model"},
    {{"batches"}, [](const Result& r) { return says(r, "padded"); }, "it is for a pretrained model with fused attention"},
    {{"lora-dropout"}, [](const Result& r) { return training_of(r).adapters.rank > 0; }, "it needs --lora"},
    {{"kbit"}, [](const Result& r) { return r.scenario.recipe.has_packed_base(); }, "it is for a quantized base"},
    {{"no-weight-decay"}, [](const Result& r) { return has_optimizer(r, {Optimizer::Sgd, Optimizer::Momentum}); },
     "it is for the optimizers sgd and momentum"},
    {{"zero-grad"}, [](const Result& r) { return training_of(r).step.loop == Loop::Own; }, "Trainer has its own order"},
    {{"boxes"}, [](const Result& r) { return says(r, "box"); }, "the model does not look like a dense detector"},
    {{"buffers"}, [](const Result& r) { return says(r, "like buffers"); }, "no weight looks like a buffer"},
    {{"pytorch"}, [](const Result& r) { return says(r, " is modelled, which"); }, "the releases do not differ here"},
    {{"attention"}, [](const Result& r) { return says(r, "attention"); }, "no attention was found"},
    {{"aux-heads"}, [](const Result& r) { return says(r, "auxiliary head"); }, "the file has its own loss"},
    {{"dataset-samples", "cache"},
     [](const Result& r) { return r.scenario.request.host && r.scenario.request.host->dataset_bytes; }, "it needs --dataset"},
};
// clang-format on

std::string_view why_unused(const std::string& name, const Result& result) {
  for (const Need& need : kNeeds) {
    if (std::ranges::count(need.options, name) > 0 && !need.is_met(result)) return need.otherwise;
  }
  return "";
}

}  // namespace

Strings unused_options(const OptionValues& options, std::span<const Result> results) {
  Strings notes;
  for (const auto& option : options) {
    const auto is_unused = [&](const Result& result) { return !why_unused(option.first, result).empty(); };
    if (results.empty() || !std::ranges::all_of(results, is_unused)) continue;
    std::string note = fmt::format("--{} is not used: {}", option.first, why_unused(option.first, results.back()));
    if (std::ranges::count(notes, note) == 0) notes.push_back(std::move(note));
  }
  return notes;
}

void note_unused_options(const OptionValues& options, std::span<Result> results) {
  for (const std::string& note : unused_options(options, results)) {
    for (Result& result : results) result.unused.push_back(note);
  }
}

}  // namespace onnx_mem
