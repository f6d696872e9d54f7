#include "app/engine/advice.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "app/engine/axis.h"
#include "app/engine/deployment_advice.h"
#include "app/engine/script_request.h"
#include "app/engine/trainer_recipe.h"

namespace onnx_mem {
namespace {

// Most architectures take any multiple of 32, and few take anything finer. Some take only every seventh of those.
constexpr Axis kLongerSide{.step = 32, .ceiling = 32'768, .tries_when_refused = 8};

constexpr Axis kTokens{.step = 64, .ceiling = std::int64_t{1} << 21};
constexpr std::int64_t kShortestContext = 512;  // that is worth advising
constexpr std::int64_t kLossChunks = 8;
constexpr std::int64_t kMostReplicas = 64;

enum class Library : std::uint8_t { None, Keras, Transformers };

std::string cost_of(const Result& result) {
  const RematResult& remat = result.remat;
  std::string checkpoints = counted(std::ssize(remat.plan), "checkpoint");
  if (result.devices.front().step_seconds) return checkpoints;  // the ratio of the times shows the cost
  return fmt::format("{}; {:.0f}% of the forward FLOPs run twice, and move {}", checkpoints,
                     100 * remat.recompute_fraction, format_bytes(remat.recomputed_bytes));
}

Consequence consequence_of(const Adjustments& adjustments, bool trains) {
  using namespace setting;
  Consequence worst = Consequence::SameResult;
  for (const auto& [changed, value, apply] : adjustments) {
    if (changed == kDevice || changed == kReplicas) return Consequence::OtherHardware;
    const bool is_rounding = value == "amp" || (!trains && one_of(value, {"fp16", "bf16"}));
    if ((changed == kPrecision && !is_rounding) || changed == kResolution || changed == setting::kTokens ||
        changed == kLora || changed == kBase || changed == kOptimizer || changed == kTrainable)
      worst = Consequence::OtherResult;
  }
  return worst;
}

std::optional<double> seconds_per_sample(const Result& result) {
  const std::optional<double> seconds = result.devices.front().step_seconds;
  return seconds > 0 ? std::optional(seconds.value_or(0) / static_cast<double>(result.batch.value_or(1)))
                     : std::nullopt;
}

bool has_batch_statistics(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    return node.op == OpId::BatchNormalization && node.attributes.integer("training", 1) != 0;
  });
}

// The last layer, if it is a classifier's: a model that predicts for each pixel or token learns too little with it.
std::optional<ModuleId> classifier_head(const Graph& graph) {
  const auto is_parameter = [&](TensorId id) { return id != TensorId::None && graph[id].requires_grad; };
  const auto last = std::find_if(graph.nodes.rbegin(), graph.nodes.rend(), [&](const Node& node) {
    return node.phase == Phase::Forward && std::ranges::any_of(node.inputs, is_parameter);
  });
  if (last == graph.nodes.rend() || last->module == ModuleId::Root || last->output(0) == TensorId::None)
    return std::nullopt;
  const Tensor& scores = graph[last->outputs[0]];
  const bool is_for_each_sample = scores.rank() >= 2 && scores.count() == scores.shape[0] * scores.shape[1];
  return is_for_each_sample ? std::optional(last->module) : std::nullopt;
}

class Adviser {
 public:
  // `result` is the job as it was asked, on one device.
  Adviser(Session& session, Result result, const Latitude& latitude)
      : session_(&session), latitude_(&latitude), size_(session.size()), batch_(session.batch()) {
    advice_.result = std::move(result);
    const Request& request = advice_.result.scenario.request;
    const Capabilities& can = advice_.result.scenario.runtime->capabilities();
    if (request.from_keras && can.runs_keras) library_ = Library::Keras;
    const bool is_of_transformers =
        request.pretrained ? !request.pretrained->loader.empty() : session.is_language_model();
    if (can.runs_large_models && recipe().trains() && is_of_transformers) library_ = Library::Transformers;
  }

  void find_largest_sizes() {
    advice_.max_resolution = largest_resolution();
    advice_.max_tokens = most_tokens({});
  }

  void stop_after(std::int64_t fitting) { enough_ = fitting; }

  // Changes are tried from the least harmful to the most, and the usually quicker ones first.
  Advice run() {
    if (!advice_.fits()) {
      without_cost();
      if (advice_.result.script) {
        for_script(*advice_.result.script);
      } else if (library_ == Library::Transformers) {
        for_transformers();
      } else if (recipe().trains()) {
        for_training();
      } else {
        for_inference();
      }
      if (advice_.max_resolution && may_change(Lever::ImageSize))
        offer({to(*advice_.max_resolution)}, "a lower resolution", "less detail");
      if (may_change(Lever::Hardware)) larger_device();
    }
    std::ranges::stable_sort(advice_.remedies, {}, [](const Remedy& remedy) {
      const double time = remedy.effect == Consequence::SameResult ? remedy.time_ratio.value_or(HUGE_VAL) : 0;
      return std::tuple(remedy.verdict, remedy.effect, time);
    });
    session_->resize(size_);
    return std::move(advice_);
  }

 private:
  [[nodiscard]] bool may_change(Lever lever) const { return !latitude_->held.contains(lever); }
  [[nodiscard]] const Device& device() const { return advice_.result.devices.front().device; }
  [[nodiscard]] const Request& request() const { return advice_.result.scenario.request; }
  [[nodiscard]] const Recipe& recipe() const { return advice_.result.scenario.recipe; }

  // Whether ONNX Runtime sets the verdict.
  [[nodiscard]] bool runs_in_onnxruntime() const { return advice_.result.devices.front().runtime == "onnxruntime"; }

  const Graph& recovered() {
    if (session_->size() != size_) session_->resize(size_);
    return session_->recovered(batch_, recipe().recovery);
  }

  [[nodiscard]] Request changed_by(const Adjustments& adjustments) const {
    Request changed = request();
    for (const Adjustment& adjustment : adjustments) adjustment.apply(changed);
    return changed;
  }

  // A change with what has to go with it: a type that the card has, and all that its code settles.
  [[nodiscard]] Adjustments completed(Adjustments adjustments) const {
    const auto sets = [&](Setting name) { return std::ranges::count(adjustments, name, &Adjustment::setting) > 0; };
    if (advice_.result.devices.front().lacks == "bf16" && may_change(Lever::Types) && !advice_.result.script &&
        !sets(setting::kPrecision) && !sets(setting::kDevice))
      adjustments.push_back(to(recipe().trains() ? Precision::Amp : Precision::Fp16));
    if (library_ != Library::Transformers) return adjustments;
    const Request changed = changed_by(adjustments);
    std::ranges::move(settled_by_recipe(scenario_on(changed, changed.devices.front())),
                      std::back_inserter(adjustments));
    return adjustments;
  }

  // Nothing, where the model refuses the size.
  std::optional<Result> with(const Adjustments& adjustments, Detail detail = Detail::Needs) {
    return with_only(completed(adjustments), detail);
  }

  std::optional<Result> with_only(const Adjustments& adjustments, Detail detail = Detail::Needs) {
    if (std::ranges::count(advice_.remedies, Verdict::Fits, &Remedy::verdict) >= enough_) return std::nullopt;
    const Request changed = changed_by(adjustments);
    try {
      if (changed.size != session_->size()) session_->resize(changed.size);
      if (const Script* script = session_->script();
          script != nullptr && !why_not_on(changed.devices.front(), *script).empty())
        return std::nullopt;
      return analyze(*session_, scenarios_of(changed).front(), detail);
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  [[nodiscard]] Strings code_for(const Adjustments& adjustments, const Result& result) const {
    if (library_ == Library::Transformers)
      return trainer_recipe(result.scenario, result.batch.value_or(1), result.tokens);
    const bool changes_session = std::ranges::count(adjustments, setting::kSession, &Adjustment::setting) > 0;
    if (runs_in_onnxruntime() && (library_ == Library::None || device().cpu || changes_session))
      return onnxruntime_code(advice_.result, adjustments);
    return library_ == Library::Keras ? keras_code(adjustments, device()) : Strings();
  }

  // Lists a change if it improves the verdict, and says whether it fits for certain.
  bool offer(const Adjustments& adjustments, const std::string& description, std::string cost) {
    Adjustments typed = completed(adjustments);
    const std::optional<Result> result = with_only(typed);
    if (!result) return false;
    const DeviceResult& fit = result->devices.front();
    const bool lacks_more =
        !fit.lacks.empty() && (fit.lacks != advice_.result.devices.front().lacks || fit.device.id != device().id);
    if (fit.verdict >= advice_.result.devices.front().verdict || lacks_more) return false;
    if (result->remat.plan != advice_.result.remat.plan) cost += (cost.empty() ? "" : "; ") + cost_of(*result);
    if (cost.empty()) return false;  // a plan that recomputes nothing is no change
    Remedy remedy{.description = description,
                  .cost = std::move(cost),
                  .code = code_for(typed, *result),
                  .peak = result->peak(),
                  .required = fit.need.central,
                  .verdict = fit.verdict,
                  .effect = consequence_of(typed, recipe().trains())};
    if (const auto before = seconds_per_sample(advice_.result), after = seconds_per_sample(*result); before && after)
      remedy.time_ratio = *after / *before;
    // The measurement was of the job before the change, so only its correction is carried over.
    if (const auto& measured = request().measurement) typed.push_back(to(*measured));
    remedy.adjustments = std::move(typed);
    advice_.remedies.push_back(std::move(remedy));
    return fit.verdict == Verdict::Fits;
  }

  // The largest batch that fits after other changes, or 0.
  std::int64_t safe_batch(const Adjustments& adjustments) {
    if (!may_change(Lever::Batch)) return 0;
    const std::optional<Result> result =
        completed(adjustments).empty() ? advice_.result : with(adjustments, Detail::SafeBatches);
    return result ? std::min(result->devices.front().safe_batch.value_or(0), batch_ - 1) : 0;
  }

  bool accumulate(const Adjustments& adjustments, const std::string& also) {
    const std::int64_t most = safe_batch(adjustments);
    if (most <= 0) return false;
    const std::int64_t steps = ceil_div(batch_, most);
    // Equal parts keep the effective batch, so they come first. Gradients that outlive a step take room too, so the
    // next smaller batch may be needed.
    std::int64_t equal_parts = steps;
    while (equal_parts < 2 * steps && batch_ % equal_parts != 0) ++equal_parts;
    for (const std::int64_t count : {batch_ % equal_parts == 0 ? equal_parts : steps, steps, steps + 1}) {
      Adjustments tried = adjustments;
      tried.insert(tried.end(), {to_batch(ceil_div(batch_, count)), to_accumulate(count * request().accumulate)});
      const std::optional<Result> result = with(tried);
      if (!result || result->devices.front().verdict != Verdict::Fits) continue;
      return offer(
          tried, also + "a smaller batch, accumulated",
          has_batch_statistics(recovered()) ? "BatchNorm sees smaller batches" : "more passes for each update");
    }
    return false;
  }

  // Changes that leave the result and the speed as they are.
  void without_cost() {
    Adjustments both;
    if (library_ == Library::Transformers) {
      if (!completed({}).empty() && offer({}, "transformers' Trainer, set up as shown", "no other change")) return;
    } else if (advice_.result.details.late_zero_grad > 0) {
      both.push_back(to(ZeroGrad::Early));
      if (offer(both, "zero_grad() before the forward pass", "one line moves; transformers' Trainer does so already"))
        return;
    }
    const Scenario& scenario = advice_.result.scenario;
    const auto expands = [](const Runtime* runtime) { return runtime->capabilities().expands_segments; };
    if (request().environment.expandable_segments ||
        (!expands(scenario.runtime) && std::ranges::none_of(scenario.judges, expands)))
      return;
    const std::string how = "set PYTORCH_ALLOC_CONF=expandable_segments:True";
    if (offer({to_expand_segments()}, "expandable segments", how) || both.empty()) return;
    both.push_back(to_expand_segments());
    offer(both, "zero_grad() before the forward pass, and expandable segments", how);
  }

  // Only its batch is an option. All else is a change to its code.
  void for_script(const ScriptReport& script) {
    const DeviceResult& fit = advice_.result.devices.front();
    for (const ScriptReport::Change& change : script.changes) {
      const Verdict verdict = change.need.verdict(device().capacity);
      if (verdict >= fit.verdict) continue;
      advice_.remedies.push_back({.description = finding_of(change),
                                  .cost = change.remedy,
                                  .peak = fit.peak - change.saves,
                                  .required = change.need.central,
                                  .verdict = verdict});
    }
    if (const std::int64_t batch = safe_batch({}); batch > 0)
      offer({to_batch(batch)}, "a smaller batch", "more steps, or accumulate gradients");
  }

  void for_training() {
    const bool may_mix = may_change(Lever::Types) && is_unreduced(recipe().precision);
    const bool may_remat = may_change(Lever::Plans) && recipe().remat == Remat::None;
    const Adjustment amp = to(Precision::Amp);
    const bool mixes = may_mix && offer({amp}, "mixed precision", "16-bit arithmetic");
    // A smaller batch comes first, since it is easier to apply than a plan.
    bool splits = may_mix && !mixes && accumulate({amp}, "mixed precision and ");
    if (may_mix && may_remat && !mixes)
      offer({amp, to(Remat::Auto)}, "mixed precision and a remat plan", "16-bit arithmetic");
    splits = accumulate({}, "") || splits;
    if (may_remat) offer({to(Remat::Auto)}, "a remat plan", "");
    if (may_remat && !splits)
      accumulate(may_mix ? Adjustments{amp, to(Remat::Blocks)} : Adjustments{to(Remat::Blocks)},
                 "checkpointed blocks and ");
    if (may_change(Lever::State) && is_adam(recipe().training.step.optimizer)) {
      if (library_ == Library::Keras ||
          !offer({to(Optimizer::Adam8Bit)}, "8-bit optimizer state", "needs bitsandbytes"))
        offer({to(Optimizer::Sgd)}, "an optimizer without state", "needs tuning again");
    }
    if (may_mix && !mixes && !splits)
      offer({to(Precision::Bf16)}, "bfloat16 weights and state", "small updates are rounded away");
    if (may_change(Lever::Freeze) && recipe().training.groups.empty()) train_only_the_head();
  }

  // Adds savings one by one until the job fits. Sharding is offered in place of those that alter the result.
  void for_transformers() {
    const Training& training = recipe().training;
    const Pretrained* model = request().pretrained.get();
    Adjustments kept;
    const auto add_saving = [&](bool may, Adjustment saving, const std::string& description, const std::string& cost) {
      if (may) kept.push_back(std::move(saving));
      return may && offer(kept, description, cost);
    };
    const bool has_adapters = training.adapters.rank > 0 || (model != nullptr && model->has_adapters);
    const bool may_adapt = may_change(Lever::Adapters) && !has_adapters && advice_.result.tokens;
    const bool may_mix = may_change(Lever::Types) && is_unreduced(recipe().precision);
    const bool is_float32 = request().native == Precision::Fp32 || recipe().precision == Precision::Fp32;
    bool fits = add_saving(may_mix && is_float32, to(Precision::Amp), "mixed precision", "16-bit arithmetic");
    if (!fits && !kept.empty()) accumulate(kept, "mixed precision and ");
    accumulate({}, "");
    const bool may_remat =
        may_change(Lever::Plans) && recipe().remat == Remat::None && (model == nullptr || model->takes_checkpoints);
    fits = fits || add_saving(may_remat, to(Remat::Blocks), "checkpointed layers", "");
    const Adjustments checkpointed = kept;
    const bool may_shorten = may_change(Lever::Tokens) && !fits;
    // Beside a 16-bit base, autocast spares each adapter a float32 copy of its input.
    if (!fits && may_mix && !is_float32 && (may_adapt || has_adapters)) kept.push_back(to(Precision::Amp));
    fits = fits || add_saving(may_adapt, to_adapters(kUsualRank), "LoRA", "only small adapters learn");
    const bool may_quantize = (may_adapt || has_adapters) && may_change(Lever::Types) && recipe().base != Base::Nf4 &&
                              !recipe().packs_as_config;
    fits = fits || add_saving(may_quantize, to(Base::Nf4), "QLoRA", "4-bit frozen weights; slower");
    fits = fits || add_saving(may_change(Lever::State) && is_adam(training.step.optimizer), to(Optimizer::Adam8Bit),
                              "8-bit optimizer state", "needs bitsandbytes");
    const bool may_chunk = !fits && model != nullptr && model->takes_liger && training.loss_chunks == 1;
    fits = fits || add_saving(may_chunk && logits_hold_peak(kept), to_loss_chunks(kLossChunks), "a loss in chunks",
                              "needs liger-kernel");
    if (!fits) accumulate(kept, "all of these and ");
    if (const auto tokens = may_shorten ? most_tokens(checkpointed) : std::nullopt; tokens >= kShortestContext) {
      Adjustments shorter = checkpointed;
      shorter.push_back(to_tokens(tokens.value_or(0)));
      offer(shorter, "a shorter context", "longer texts are cut");
    }
    if (may_change(Lever::Sharding) && training.parallel.shard == Shard::None) shard(checkpointed);
  }

  bool logits_hold_peak(const Adjustments& adjustments) {
    const std::optional<Result> result = with(adjustments);
    if (!result) return false;
    const auto is_activation = [](const TensorRow& row) {
      return row.role != Role::Weight && row.role != Role::Optimizer;
    };
    const auto largest = std::ranges::find_if(result->peak_tensors, is_activation);
    return largest != result->peak_tensors.end() && largest->type.rank() > 1 &&
           largest->type.shape.back() >= kSmallestVocabulary;
  }

  // Over the devices that there are, or else over the fewest that fit.
  void shard(Adjustments adjustments) {
    adjustments.push_back(to(Shard::Fsdp));
    if (device().replicas > 1 && offer(adjustments, "sharding", "more traffic between the devices")) return;
    for (std::int64_t count = 2 * device().replicas; count <= kMostReplicas; count *= 2) {
      Adjustments tried = adjustments;
      tried.push_back(to_replicas(count));
      const std::optional<Result> result = with(tried);
      if (!result || result->devices.front().verdict != Verdict::Fits) continue;
      offer(tried, fmt::format("sharding over {} devices", count), "more traffic between them");
      return;
    }
  }

  // The longest context that fits for certain after other changes.
  std::optional<std::int64_t> most_tokens(const Adjustments& adjustments) {
    if (!advice_.result.tokens) return std::nullopt;
    const std::int64_t tokens = largest_within(kTokens, device().capacity, [&](std::int64_t length) {
      Adjustments tried = adjustments;
      tried.push_back(to_tokens(length));
      const std::optional<Result> result = adjustments.empty() ? with_only(tried) : with(tried);
      return result ? std::optional(result->devices.front().need.sure_on(device().capacity)) : std::nullopt;
    });
    return tokens > 0 ? std::optional(tokens) : std::nullopt;
  }

  void train_only_the_head() {
    const Graph& graph = recovered();
    if (const auto head = classifier_head(graph))
      offer({to_train_only(graph.module(*head).path)}, "a frozen backbone", "only the last layer learns");
  }

  bool offer_first_that_fits(const Ladder& ladder) {
    return std::ranges::any_of(
        ladder, [&](const Change& change) { return offer(change.adjustments, change.description, change.cost); });
  }

  void smaller_batch() {
    if (const std::int64_t batch = safe_batch({}); batch > 0) offer({to_batch(batch)}, "a smaller batch", "more runs");
  }

  void for_inference() {
    if (runs_in_onnxruntime()) {
      for (const Ladder& ladder : session_changes(advice_.result)) offer_first_that_fits(ladder);
    }
    if (device().cpu) {
      smaller_batch();
      if (may_change(Lever::Types)) offer_first_that_fits(host_quantizations(advice_.result));
      return;
    }
    const Precision precision = recipe().precision;
    const bool halves =
        may_change(Lever::Types) && is_unreduced(precision) &&
        offer({to(device().tpu ? Precision::Bf16 : Precision::Fp16)}, "half precision", "16-bit arithmetic");
    smaller_batch();
    if (!may_change(Lever::Types) || halves || is_quantized(precision)) return;
    if (!offer({to(Precision::Int8)}, "8-bit quantization", "some accuracy"))
      offer({to(Precision::Int4)}, "4-bit weights", "some accuracy");
  }

  void larger_device() {
    if (device().cpu) return;
    std::vector<Device> larger = latitude_->other_devices;
    const Bytes needed = std::max(device().capacity, advice_.result.devices.front().need.high);
    std::erase_if(larger, [&](const Device& other) {
      return other.tpu != device().tpu || other.shared || !other.like.empty() || other.capacity <= needed;
    });
    std::ranges::stable_sort(
        larger, {}, [&](const Device& other) { return std::pair(other.vendor != device().vendor, other.capacity); });
    for (const Device& other : larger) {
      if (offer({to(other)}, "a larger device", format_bytes(other.capacity) + " usable")) return;
    }
  }

  // At the requested aspect ratio.
  std::optional<Resolution> largest_resolution() {
    const auto asked = advice_.result.resolution;
    if (!asked) return std::nullopt;
    const auto at = [&](std::int64_t side) {
      const double scale = ratio(side, std::max(asked->height, asked->width));
      const auto rounded = [&](std::int64_t extent) {
        return std::max<std::int64_t>(std::llround(scale * ratio(extent, kLongerSide.step)), 1) * kLongerSide.step;
      };
      // A volume keeps its depth.
      return Resolution{rounded(asked->height), rounded(asked->width), asked->depth};
    };
    const std::int64_t side = largest_within(kLongerSide, device().capacity, [&](std::int64_t tried) {
      const std::optional<Result> result = with_only({to(at(tried))});
      return result ? std::optional(result->devices.front().need.sure_on(device().capacity)) : std::nullopt;
    });
    return side > 0 ? std::optional(at(side)) : std::nullopt;
  }

  Session* session_;
  const Latitude* latitude_;
  SizeRequest size_;
  std::int64_t batch_;
  Library library_ = Library::None;
  std::int64_t enough_ = INT64_MAX;  // changes that fit, after which no more are tried
  Advice advice_;
};

}  // namespace

bool Advice::can_fit() const { return fits() || (!remedies.empty() && remedies.front().verdict == Verdict::Fits); }

Advice advise(Session& session, Request request, const Latitude& latitude) {
  if (!request.devices_chosen || request.devices.size() != 1)
    throw Error("fit needs one device", fmt::format("add {0} ID, such as {0} t4", setting::kDevice));
  if (!request.mode) {
    const bool trains =
        !is_quantized(request.precision.value_or(Precision::Native)) &&
        why_untrainable(session.recovered(session.batch(), request.recipe.recovery), request.recipe.training).empty() &&
        !request.recipe.serves && !request.devices.front().cpu && request.recipe.deployment == Deployment();
    request.mode = trains ? Mode::Train : Mode::Inference;
  }
  Adviser adviser(session, analyze(session, scenarios_of(request).front(), Detail::Batches), latitude);
  adviser.find_largest_sizes();
  return adviser.run();
}

Advice first_changes(Session& session, Result result, const Latitude& latitude, std::int64_t count) {
  result.devices.resize(1);
  result.scenario.devices = result.scenario.request.devices = {result.devices.front().device};
  result.scenario.request.devices_chosen = true;
  Adviser adviser(session, std::move(result), latitude);
  adviser.stop_after(count);
  return adviser.run();
}

std::int64_t batch_within(Session& session, const Result& result, Bytes limit) {
  const SizeRequest asked = session.size();
  const std::int64_t batch =
      largest_within({.ceiling = result.batch.value_or(1) - 1}, limit, [&](std::int64_t tried) -> std::optional<Bytes> {
        SizeRequest size = asked;
        size.batch = tried;
        try {
          session.resize(size);
          return analyze(session, result.scenario, Detail::Needs).highest_peak();
        } catch (const Error&) {
          return std::nullopt;
        }
      });
  session.resize(asked);
  return batch;
}

}  // namespace onnx_mem
