#include "app/engine/engine.h"

#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/error.h"
#include "analyzer/ir/print.h"
#include "analyzer/ir/text.h"
#include "app/engine/remat_choice.h"
#include "app/engine/workers.h"
#include "passes/recover/recover.h"
#include "runtimes/registry.h"

namespace onnx_mem {
namespace {

class Rows {
 public:
  Rows(Session& session, const Request& request, Detail first_detail, Detail detail, Findings& findings)
      : session_(&session), request_(&request), first_detail_(first_detail), detail_(detail), findings_(&findings) {
    if (request.measurement && !request.mode) {
      throw Error(fmt::format("{} needs the scenario that was measured", setting::kCalibrate),
                  fmt::format("add {}, and its precision and device", setting::kMode));
    }
  }

  void analyze_rows() {
    std::ranges::move(analyze_all(*session_, jobs_, request_->threads), std::back_inserter(findings_->results));
  }

  void add(const Request& row, bool is_optional = false) {
    for (Scenario& scenario : scenarios_of(row)) {
      const Device& device = scenario.devices.front();
      // A TPU's half precision is bfloat16.
      if (device.tpu && row.precision == Precision::Fp16 && !request_->precision)
        scenario.recipe.precision = Precision::Bf16;
      if (device.id != request_->devices.front().id) scenario.request.measurement.reset();
      scenario.names_runtime = row.runtime != request_->runtime;
      const bool is_first = findings_->results.empty() && jobs_.empty();
      jobs_.push_back({std::move(scenario), is_first ? first_detail_ : detail_, is_optional});
    }
  }

  // A row of one mode, without what belongs to the other.
  [[nodiscard]] Request row(Mode mode) const {
    Request row = *request_;
    row.mode = mode;
    if (mode == Mode::Train) {
      drop_schedule(row.recipe);
      row.recipe.deployment = {};
      if (!request_->mode) std::erase_if(row.devices, [](const Device& device) { return device.cpu; });
    } else {
      drop_remat(row.recipe);
    }
    return row;
  }

  void add_inference(bool adds_half) {
    Request inference = row(Mode::Inference);
    add(inference);
    Request half = inference;
    half.precision = Precision::Fp16;
    if (adds_half) add(half);
    if (request_->runtime != nullptr || request_->precision == Precision::Amp ||
        inference.recipe.base != Base::Native || request_->pretrained)
      return;
    drop_schedule(inference.recipe);
    for (const Runtime* runtime : all_runtimes()) {
      if (!runtime->capabilities().has_overview_row) continue;
      Request other = inference;
      other.runtime = runtime;
      std::erase_if(other.devices, [&](const Device& device) { return !runtime->capabilities().runs_on(device); });
      add(other);
    }
  }

  void add_training(bool adds_half) {
    Request training = row(Mode::Train);
    drop_remat(training.recipe);
    add(training);
    if (adds_half) {
      training.precision = Precision::Amp;
      add(training);
    }
    training.recipe.remat = request_->recipe.remat == Remat::None ? Remat::Blocks : request_->recipe.remat;
    training.recipe.budget = request_->recipe.budget;
    add(training);
  }

  // What the users of a language model choose between. None of them does so on a TPU under XLA's rules.
  void add_language_rows() {
    const auto on_gpus = [](Request row) {
      std::erase_if(row.devices, [](const Device& device) { return device.tpu || device.cpu; });
      return row;
    };
    Request serving = on_gpus(row(Mode::Inference));
    serving.recipe.serves = true;
    if (serving.devices.empty() || request_->runtime != nullptr) return;
    add_if_possible(serving);
    if (session_->inputs().past && request_->size.tokens) {
      serving.size.decodes = true;
      add_if_possible(serving);
    }
    // Such a model's training rows have adapters already.
    if (const auto& model = request_->pretrained;
        model && (model->has_adapters || (model->quantization && model->quantization->trains)))
      return;
    Request tuning = on_gpus(row(Mode::Train));
    tuning.recipe.training.adapters.rank = kUsualRank;
    if (tuning.recipe.remat == Remat::None) tuning.recipe.remat = Remat::Blocks;
    add_if_possible(tuning);
    tuning.recipe.base = Base::Nf4;
    add_if_possible(tuning);
  }

  bool trains() {
    if (std::ranges::all_of(request_->devices, &Device::cpu)) return false;
    const bool quantized = is_quantized(request_->precision.value_or(Precision::Native));
    const bool cannot_train = request_->runtime != nullptr && !request_->runtime->capabilities().runs_framework;
    const std::string reason = quantized || cannot_train
                                   ? "the precision or runtime given is for inference"
                                   : why_untrainable(session_->recovered(session_->batch(), request_->recipe.recovery),
                                                     request_->recipe.training);
    const std::string note = fmt::format("no training rows for {}: {}", session_->name(), reason);
    if (!reason.empty() && std::ranges::find(findings_->notes, note) == findings_->notes.end())
      findings_->notes.push_back(note);
    return reason.empty();
  }

 private:
  void add_if_possible(const Request& row) {
    try {
      add(row, true);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): nobody asked for the row, and the model has no use for it
    }
  }

  static void drop_schedule(Recipe& recipe) {
    recipe.reuse = true;
    recipe.reorder = false;
  }
  static void drop_remat(Recipe& recipe) {
    recipe.remat = Remat::None;
    recipe.budget.reset();
  }

  Session* session_;
  const Request* request_;
  Detail first_detail_;
  Detail detail_;
  Findings* findings_;
  std::vector<Job> jobs_;
};

}  // namespace

Findings survey(Session& session, const Request& request, Detail detail) {
  Findings findings;
  Rows rows(session, request, detail, detail, findings);
  if (request.mode) {
    rows.add(request);
    rows.analyze_rows();
    return findings;
  }
  const bool adds_half = !request.precision && session.native_precision() == word_of(Precision::Fp32);
  rows.add_inference(adds_half);
  if (rows.trains()) rows.add_training(adds_half);
  if (!request.recipe.is_for_large_models() && session.is_language_model()) rows.add_language_rows();
  rows.analyze_rows();
  return findings;
}

void add_comparison(Session& session, const Request& request, Detail first_detail, Detail detail, Findings& findings) {
  Rows rows(session, request, first_detail, detail, findings);
  if (request.mode) {
    rows.add(request);
  } else {
    rows.add(rows.row(Mode::Inference));
    if (rows.trains()) rows.add(rows.row(Mode::Train));
  }
  rows.analyze_rows();
}

Strings dump_after(Session& session, const Request& request, std::string_view pass) {
  const Scenario asked = scenarios_of(request).front();
  const Scenario scenario = asked.with(choose_remat(session, asked, Detail::Verdicts).remat.plan);
  Passes passes{{"shapes", "a loaded model", "a size for every tensor, and no subgraphs", [](Graph&) {}}};
  if (scenario.runtime->capabilities().runs_framework && session.script() == nullptr)
    std::ranges::move(recovery_passes(session.shaped(session.batch()), scenario.recipe.recovery),
                      std::back_inserter(passes));
  std::ranges::move(scenario.pipeline(), std::back_inserter(passes));
  const auto last = std::ranges::find(passes, pass, &Pass::name);
  if (last == passes.end()) {
    Strings names;
    for (const Pass& each : passes) names.emplace_back(each.name);
    throw Error(fmt::format("this scenario has no pass `{}`", pass),
                fmt::format("{}its passes are {}", suggestion(pass, names), listing(names, names.size())));
  }
  Graph graph = session.shaped(session.batch());
  graph.sizer = scenario.runtime;
  Strings lines = print(run_passes(std::move(graph), {passes.begin(), last + 1}, true));
  lines.insert(lines.begin(),
               fmt::format("# after {}, which requires {}; and ensures {}", last->name, last->needs, last->gives));
  return lines;
}

}  // namespace onnx_mem
