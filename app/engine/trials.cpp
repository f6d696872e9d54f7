#include "app/engine/trials.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "app/engine/axis.h"
#include "app/engine/deployment_advice.h"
#include "app/engine/script_request.h"
#include "app/engine/trainer_recipe.h"
#include "app/platform.h"

namespace onnx_mem {
namespace {

// Most architectures take any multiple of 32, and few take anything finer. Some take only every seventh of those.
constexpr Axis kLongerSide{.step = 32, .ceiling = 32'768, .tries_when_refused = 8};

constexpr Axis kTokens{.step = 64, .ceiling = std::int64_t{1} << 21};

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

bool is_same(const Adjustment& one, const Adjustment& other) {
  return one.setting == other.setting && one.value == other.value;
}

// Nothing, where the model refuses the change.
std::optional<Result> tried(Session& session, const Request& changed, Detail detail) {
  try {
    if (const Script* script = session.script();
        script != nullptr && !why_not_on(changed.devices.front(), *script).empty())
      return std::nullopt;
    return analyze(session, scenarios_of(changed).front(), detail);
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::optional<Bytes> sure_need(const std::optional<Result>& result) {
  if (!result) return std::nullopt;
  const DeviceResult& fit = result->devices.front();
  return fit.need.sure_on(fit.device.capacity);
}

// Searches from the result at the size `given`, where activations grow with about this power of the size.
std::int64_t largest_from(const Result& asked, std::int64_t given, Axis axis, double power, const NeedAt& need_at) {
  const DeviceResult& fit = asked.devices.front();
  if (fit.verdict != Verdict::Fits) axis.ceiling = std::min(axis.ceiling, given);
  const Bytes fixed = fit.need.context + asked.at_peak(Role::Weight) + asked.at_peak(Role::Optimizer);
  const double room = ratio(std::max<Bytes>(fit.device.capacity - fixed, 0), std::max<Bytes>(fit.need.high - fixed, 1));
  return largest_within(axis, fit.device.capacity, need_at,
                        Slope{fixed, static_cast<double>(given) * std::pow(room, 1 / power), power});
}

}  // namespace

Trials::Trials(Session& session, Result result, const Latitude& latitude, std::int64_t enough)
    : session_(&session),
      may_change_types_(!latitude.held.contains(Lever::Types)),
      enough_(enough),
      advice_{std::move(result)} {
  const Capabilities& can = asked().scenario.runtime->capabilities();
  if (request().from_keras && can.runs_keras) library_ = Library::Keras;
  const bool is_of_transformers =
      request().pretrained ? !request().pretrained->loader.empty() : session.is_language_model();
  if (can.runs_large_models && recipe().trains() && is_of_transformers) library_ = Library::Transformers;
}

const Graph& Trials::recovered() { return session_->recovered(session_->batch(), recipe().recovery); }

Session& Trials::session_at(const SizeRequest& size) {
  if (size == session_->size()) return *session_;
  if (!resized_) resized_.emplace(*session_);
  if (resized_->size() != size) resized_->resize(size);
  return *resized_;
}

Request Trials::changed_by(const Adjustments& adjustments) const {
  Request changed = request();
  for (const Adjustment& adjustment : adjustments) adjustment.apply(changed);
  return changed;
}

Adjustments Trials::completed(Adjustments adjustments) const {
  const auto sets = [&](Setting name) { return std::ranges::count(adjustments, name, &Adjustment::setting) > 0; };
  if (fit().lacks == "bf16" && may_change_types_ && !asked().script && !sets(setting::kPrecision) &&
      !sets(setting::kDevice))
    adjustments.push_back(to(recipe().trains() ? Precision::Amp : Precision::Fp16));
  if (library_ != Library::Transformers) return adjustments;
  const Request changed = changed_by(adjustments);
  std::ranges::move(settled_by_recipe(scenario_on(changed, changed.devices.front())), std::back_inserter(adjustments));
  return adjustments;
}

std::optional<Result> Trials::with(const Adjustments& adjustments, Detail detail) {
  return with_only(completed(adjustments), detail);
}

std::optional<Result> Trials::with_only(const Adjustments& adjustments, Detail detail) {
  if (std::ranges::count(advice_.remedies, Verdict::Fits, &Remedy::verdict) >= enough_) return std::nullopt;
  const auto started = std::ranges::find_if(started_, [&](const Started& each) {
    return detail == Detail::Needs && std::ranges::equal(each.adjustments, adjustments, is_same);
  });
  if (started != started_.end()) return started->result.get();
  const Request changed = changed_by(adjustments);
  try {
    return tried(session_at(changed.size), changed, detail);
  } catch (const Error&) {
    resized_.reset();  // it refused the size
    return std::nullopt;
  }
}

bool Trials::fits_with(const Adjustments& adjustments) {
  std::optional<Result> result = with(adjustments);
  if (!result || result->devices.front().verdict != Verdict::Fits) return false;
  // It is offered next.
  std::promise<std::optional<Result>> known;
  known.set_value(std::move(result));
  started_.push_back({completed(adjustments), known.get_future()});
  return true;
}

void Trials::start(const Adjustments& adjustments) {
  if (enough_ != INT64_MAX || (request().threads == 0 ? platform::thread_count() : request().threads) == 1) return;
  Adjustments typed = completed(adjustments);
  // Each holds several graphs, so they run one after another.
  auto work = [session = *session_, changed = changed_by(typed), earlier = last_started_]() mutable {
    if (earlier.valid()) earlier.wait();
    Session own = std::move(session);  // which is freed when this returns
    return tried(own, changed, Detail::Needs);
  };
  last_started_ = std::async(std::launch::async | std::launch::deferred, std::move(work));
  started_.push_back({std::move(typed), last_started_});
}

Strings Trials::code_for(const Adjustments& adjustments, const Result& result) const {
  if (library_ == Library::Transformers)
    return trainer_recipe(result.scenario, result.batch.value_or(1), result.tokens);
  const bool changes_session = std::ranges::count(adjustments, setting::kSession, &Adjustment::setting) > 0;
  if (runs_in_onnxruntime() && (library_ == Library::None || device().cpu || changes_session))
    return onnxruntime_code(asked(), adjustments);
  return library_ == Library::Keras ? keras_code(adjustments, device()) : Strings();
}

bool Trials::offer(const Adjustments& adjustments, const std::string& description, std::string cost) {
  Adjustments typed = completed(adjustments);
  const std::optional<Result> result = with_only(typed);
  if (!result) return false;
  const DeviceResult& changed = result->devices.front();
  const bool lacks_more = !changed.lacks.empty() && (changed.lacks != fit().lacks || changed.device.id != device().id);
  if (changed.verdict >= fit().verdict || lacks_more) return false;
  if (result->remat.plan != asked().remat.plan) cost += (cost.empty() ? "" : "; ") + cost_of(*result);
  if (cost.empty()) return false;  // a plan that recomputes nothing is no change
  Remedy remedy{.description = description,
                .cost = std::move(cost),
                .code = code_for(typed, *result),
                .peak = result->peak(),
                .required = changed.need.central,
                .verdict = changed.verdict,
                .effect = consequence_of(typed, recipe().trains())};
  if (const auto before = seconds_per_sample(asked()), after = seconds_per_sample(*result); before && after)
    remedy.time_ratio = *after / *before;
  // The measurement was of the job before the change, so only its correction is carried over.
  if (const auto& measured = request().measurement) typed.push_back(to(*measured));
  remedy.adjustments = std::move(typed);
  advice_.remedies.push_back(std::move(remedy));
  return changed.verdict == Verdict::Fits;
}

std::int64_t Trials::safe_batch(const Adjustments& adjustments) {
  const std::optional<Result> result =
      completed(adjustments).empty() ? asked() : with(adjustments, Detail::SafeBatches);
  return result ? std::min(result->devices.front().safe_batch.value_or(0), session_->batch() - 1) : 0;
}

std::optional<std::int64_t> Trials::most_tokens(const Adjustments& adjustments) {
  if (!asked().tokens) return std::nullopt;
  const auto need_at = [&](std::int64_t length) {
    Adjustments longer = adjustments;
    longer.push_back(to_tokens(length));
    return sure_need(adjustments.empty() ? with_only(longer) : with(longer));
  };
  const std::int64_t tokens = adjustments.empty() ? largest_from(asked(), *asked().tokens, kTokens, 1, need_at)
                                                  : largest_within(kTokens, device().capacity, need_at);
  return tokens > 0 ? std::optional(tokens) : std::nullopt;
}

std::optional<Resolution> Trials::largest_resolution() {
  const auto given = asked().resolution;
  if (!given) return std::nullopt;
  const auto at = [&](std::int64_t side) {
    const double scale = ratio(side, std::max(given->height, given->width));
    const auto rounded = [&](std::int64_t extent) {
      return std::max<std::int64_t>(std::llround(scale * ratio(extent, kLongerSide.step)), 1) * kLongerSide.step;
    };
    // A volume keeps its depth.
    return Resolution{rounded(given->height), rounded(given->width), given->depth};
  };
  const auto need_at = [&](std::int64_t longer) { return sure_need(with_only({to(at(longer))})); };
  const std::int64_t side = largest_from(asked(), std::max(given->height, given->width), kLongerSide, 2, need_at);
  return side > 0 ? std::optional(at(side)) : std::nullopt;
}

Advice Trials::finish() {
  std::ranges::stable_sort(advice_.remedies, {}, [](const Remedy& remedy) {
    const double time = remedy.effect == Consequence::SameResult ? remedy.time_ratio.value_or(HUGE_VAL) : 0;
    return std::tuple(remedy.verdict, remedy.effect, time);
  });
  return std::move(advice_);
}

}  // namespace onnx_mem
