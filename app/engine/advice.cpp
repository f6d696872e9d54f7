#include "app/engine/advice.h"

#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "app/engine/axis.h"
#include "app/engine/deployment_advice.h"
#include "app/engine/trials.h"

namespace onnx_mem {
namespace {

constexpr std::int64_t kShortestContext = 512;  // that is worth advising
constexpr std::int64_t kLossChunks = 8;
constexpr std::int64_t kMostReplicas = 64;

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
  Adviser(Trials& trials, const Latitude& latitude) : trials_(&trials), latitude_(&latitude) {}

  // Changes are tried from the least harmful to the most, and the usually quicker ones first.
  void run(std::optional<Resolution> max_resolution) {
    if (fit().verdict == Verdict::Fits) return;
    without_cost();
    if (asked().script) {
      for_script(*asked().script);
    } else if (trials_->library() == Library::Transformers) {
      for_transformers();
    } else if (recipe().trains()) {
      for_training();
    } else {
      for_inference();
    }
    if (max_resolution && may_change(Lever::ImageSize))
      offer({to(*max_resolution)}, "a lower resolution", "less detail");
    if (may_change(Lever::Hardware)) larger_device();
  }

 private:
  [[nodiscard]] bool may_change(Lever lever) const { return !latitude_->held.contains(lever); }
  [[nodiscard]] const Result& asked() const { return trials_->asked(); }
  [[nodiscard]] const DeviceResult& fit() const { return asked().devices.front(); }
  [[nodiscard]] const Device& device() const { return fit().device; }
  [[nodiscard]] const Request& request() const { return asked().scenario.request; }
  [[nodiscard]] const Recipe& recipe() const { return asked().scenario.recipe; }

  bool offer(const Adjustments& adjustments, const std::string& description, const std::string& cost) {
    return trials_->offer(adjustments, description, cost);
  }
  std::int64_t safe_batch(const Adjustments& adjustments) {
    return may_change(Lever::Batch) ? trials_->safe_batch(adjustments) : 0;
  }

  bool accumulate(const Adjustments& adjustments, const std::string& also) {
    const std::int64_t most = safe_batch(adjustments);
    if (most <= 0) return false;
    const std::int64_t batch = asked().batch.value_or(1);
    const std::int64_t steps = ceil_div(batch, most);
    // Equal parts keep the effective batch, so they come first. Gradients that outlive a step take room too, so the
    // next smaller batch may be needed.
    std::int64_t equal_parts = steps;
    while (equal_parts < 2 * steps && batch % equal_parts != 0) ++equal_parts;
    for (const std::int64_t count : {batch % equal_parts == 0 ? equal_parts : steps, steps, steps + 1}) {
      Adjustments tried = adjustments;
      tried.insert(tried.end(), {to_batch(ceil_div(batch, count)), to_accumulate(count * request().accumulate)});
      if (!trials_->fits_with(tried)) continue;
      return offer(tried, also + "a smaller batch, accumulated",
                   has_batch_statistics(trials_->recovered()) ? "BatchNorm sees smaller batches"
                                                              : "more passes for each update");
    }
    return false;
  }

  // Changes that leave the result and the speed as they are.
  void without_cost() {
    Adjustments both;
    if (trials_->library() == Library::Transformers) {
      if (!trials_->completed({}).empty() && offer({}, "transformers' Trainer, set up as shown", "no other change"))
        return;
    } else if (asked().details.late_zero_grad > 0) {
      both.push_back(to(ZeroGrad::Early));
      if (offer(both, "zero_grad() before the forward pass", "one line moves; transformers' Trainer does so already"))
        return;
    }
    const Scenario& scenario = asked().scenario;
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
    for (const ScriptReport::Change& change : script.changes) {
      const Verdict verdict = change.need.verdict(device().capacity);
      if (verdict >= fit().verdict) continue;
      trials_->record({.description = finding_of(change),
                       .cost = change.remedy,
                       .peak = fit().peak - change.saves,
                       .required = change.need.central,
                       .verdict = verdict});
    }
    if (const std::int64_t batch = safe_batch({}); batch > 0)
      offer({to_batch(batch)}, "a smaller batch", "more steps, or accumulate gradients");
  }

  // Whether the verdict could improve with no optimizer at all.
  [[nodiscard]] bool optimizer_matters() const {
    Bytes most = 0;
    for (const BytesByRole& step : asked().timeline.by_role) most = std::max(most, bytes_of(step, Role::Optimizer));
    // The low end falls with the peak. Twice the share leaves room for what is not in proportion to it.
    const double share = ratio(most, std::max<Bytes>(asked().peak(), 1));
    return scaled(fit().need.low, 1 - (2 * share)) <= device().capacity;
  }

  void for_training() {
    const bool may_mix = may_change(Lever::Types) && is_unreduced(recipe().precision);
    const bool may_remat = may_change(Lever::Plans) && recipe().remat == Remat::None;
    const Adjustment amp = to(Precision::Amp);
    if (may_remat) trials_->start({to(Remat::Auto)});
    const bool mixes = may_mix && offer({amp}, "mixed precision", "16-bit arithmetic");
    if (may_mix && may_remat && !mixes) trials_->start({amp, to(Remat::Auto)});
    // A smaller batch comes first, since it is easier to apply than a plan.
    bool splits = may_mix && !mixes && accumulate({amp}, "mixed precision and ");
    if (may_mix && may_remat && !mixes)
      offer({amp, to(Remat::Auto)}, "mixed precision and a remat plan", "16-bit arithmetic");
    splits = accumulate({}, "") || splits;
    if (may_remat) offer({to(Remat::Auto)}, "a remat plan", "");
    if (may_remat && !splits)
      accumulate(may_mix ? Adjustments{amp, to(Remat::Blocks)} : Adjustments{to(Remat::Blocks)},
                 "checkpointed blocks and ");
    if (may_change(Lever::State) && is_adam(recipe().training.step.optimizer) && optimizer_matters()) {
      if (trials_->library() == Library::Keras ||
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
    const bool may_adapt = may_change(Lever::Adapters) && !has_adapters && asked().tokens;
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
    if (const auto tokens = may_shorten ? trials_->most_tokens(checkpointed) : std::nullopt;
        tokens >= kShortestContext) {
      Adjustments shorter = checkpointed;
      shorter.push_back(to_tokens(tokens.value_or(0)));
      offer(shorter, "a shorter context", "longer texts are cut");
    }
    if (may_change(Lever::Sharding) && training.parallel.shard == Shard::None) shard(checkpointed);
  }

  bool logits_hold_peak(const Adjustments& adjustments) {
    const std::optional<Result> result = trials_->with(adjustments);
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
      if (!trials_->fits_with(tried)) continue;
      offer(tried, fmt::format("sharding over {} devices", count), "more traffic between them");
      return;
    }
  }

  void train_only_the_head() {
    const Graph& graph = trials_->recovered();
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
    if (trials_->runs_in_onnxruntime()) {
      for (const Ladder& ladder : session_changes(asked())) offer_first_that_fits(ladder);
    }
    if (device().cpu) {
      smaller_batch();
      if (may_change(Lever::Types)) offer_first_that_fits(host_quantizations(asked()));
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
    const Bytes needed = std::max(device().capacity, fit().need.high);
    std::erase_if(larger, [&](const Device& other) {
      return other.tpu != device().tpu || other.shared || !other.like.empty() || other.capacity <= needed;
    });
    std::ranges::stable_sort(
        larger, {}, [&](const Device& other) { return std::pair(other.vendor != device().vendor, other.capacity); });
    for (const Device& other : larger) {
      if (offer({to(other)}, "a larger device", format_bytes(other.capacity) + " usable")) return;
    }
  }

  Trials* trials_;
  const Latitude* latitude_;
};

}  // namespace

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
  Trials trials(session, analyze(session, scenarios_of(request).front(), Detail::Batches), latitude);
  const std::optional<Resolution> max_resolution = trials.largest_resolution();
  const std::optional<std::int64_t> max_tokens = trials.most_tokens({});
  Adviser(trials, latitude).run(max_resolution);
  Advice advice = trials.finish();
  advice.max_resolution = max_resolution;
  advice.max_tokens = max_tokens;
  return advice;
}

Advice first_changes(Session& session, Result result, const Latitude& latitude, std::int64_t count) {
  result.devices.resize(1);
  result.scenario.devices = result.scenario.request.devices = {result.devices.front().device};
  result.scenario.request.devices_chosen = true;
  Trials trials(session, std::move(result), latitude, count);
  Adviser(trials, latitude).run(std::nullopt);
  return trials.finish();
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
