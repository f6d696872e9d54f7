#include "app/analysis/advice.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"

namespace onnx_mem {
namespace {

// Most architectures take any multiple of 32, and few take anything finer.
constexpr std::int64_t kResolutionStep = 32;
constexpr std::int64_t kLargestSide = 32'768;

class Adviser {
 public:
  Adviser(Session& session, const Settings& settings)
      : session_(&session), settings_(settings), size_(session.size()), batch_(session.batch()) {}

  Advice run() {
    const Scenario scenario = scenarios_of(settings_, resolve_devices(settings_)).front();
    advice_.result = analyze(*session_, scenario, Detail::Batches);
    advice_.max_resolution = largest_resolution();
    if (!advice_.fits()) {
      if (scenario.trains()) {
        for_training();
      } else {
        for_inference();
      }
      if (const auto size = advice_.max_resolution; size && may_change("resolution")) {
        offer({{"resolution", fmt::format("{}x{}", size->height, size->width)}}, "a lower resolution", "less detail");
      }
      larger_device();
    }
    std::ranges::stable_sort(advice_.remedies, {}, &Remedy::verdict);
    session_->resize(size_);
    return std::move(advice_);
  }

 private:
  [[nodiscard]] bool may_change(const std::string& setting) const { return !settings_.held.contains(setting); }
  [[nodiscard]] const Device& device() const { return advice_.result.devices.front().device; }

  // Nothing, where the model refuses the size.
  std::optional<Result> with(const OptionValues& changes, Detail detail = Detail::Verdicts) {
    Settings settings = advice_.result.scenario.settings;
    for (const auto& [name, value] : changes) {
      if (name == "device") settings.devices.clear();
      apply_option(settings, name, value);
    }
    try {
      const bool same_size =
          settings.size.batch == session_->size().batch && !settings.size.resolution && !session_->size().resolution;
      if (!same_size) session_->resize(settings.size);
      return analyze(*session_, scenarios_of(settings, resolve_devices(settings)).front(), detail);
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  // Lists a change if it improves the verdict, and says whether it fits for certain.
  bool offer(const OptionValues& changes, const std::string& description, std::string cost) {
    const std::optional<Result> result = with(changes);
    if (!result || result->devices.front().verdict >= advice_.result.devices.front().verdict ||
        !result->devices.front().lacks.empty())
      return false;
    if (result->remat.recompute_fraction > 0)
      cost = fmt::format("{}{}{:.0f}% of the forward pass runs twice", cost, cost.empty() ? "" : "; ",
                         100 * result->remat.recompute_fraction);
    if (cost.empty()) return false;  // a plan that recomputes nothing is no change
    Remedy remedy{
        {}, description, cost, result->peak(), result->devices.front().need.central, result->devices.front().verdict};
    for (const auto& [name, value] : changes) {
      remedy.flags.push_back("--" + name);
      if (value != "true") remedy.flags.push_back(value);
    }
    advice_.remedies.push_back(remedy);
    return remedy.verdict == Verdict::Fits;
  }

  // The largest batch that fits after other changes, or 0.
  std::int64_t safe_batch(const OptionValues& changes) {
    const std::optional<Result> result = with(changes, Detail::Batches);
    return result ? std::min(result->devices.front().safe_batch.value_or(0), batch_ - 1) : 0;
  }

  bool accumulate(const OptionValues& changes, const std::string& also) {
    const std::int64_t most = may_change("batch") ? safe_batch(changes) : 0;
    if (most == 0) return false;
    const std::int64_t steps = ceil_div(batch_, most);
    // Gradients that outlive a step take room too, so the next smaller batch may be needed.
    for (const std::int64_t count : {steps, steps + 1}) {
      OptionValues tried = changes;
      tried.insert(tried.end(), {{"batch", std::to_string(ceil_div(batch_, count))},
                                 {"accumulate", std::to_string(count * settings_.accumulate)}});
      const std::optional<Result> result = with(tried);
      if (!result || result->devices.front().verdict != Verdict::Fits) continue;
      return offer(tried, also + "a smaller batch, accumulated", "slower steps; BatchNorm sees smaller batches");
    }
    return false;
  }

  void for_training() {
    const bool may_mix = may_change("precision") && advice_.result.scenario.precision <= Precision::Fp32;
    const bool may_remat = may_change("remat") && settings_.remat == Remat::None;
    const std::pair<std::string, std::string> amp{"precision", "amp"};
    const std::pair<std::string, std::string> remat{"remat", "auto"};
    if (advice_.result.scenario.runtime == Runtime::PyTorch && !settings_.environment.expandable_segments) {
      offer({{"expandable-segments", "true"}}, "expandable segments",
            "set PYTORCH_ALLOC_CONF=expandable_segments:True");
    }
    const bool mixes = may_mix && offer({amp}, "mixed precision", "16-bit arithmetic; usually faster");
    if (may_mix && may_remat && !mixes) offer({amp, remat}, "mixed precision and a remat plan", "16-bit arithmetic");
    if (may_remat) offer({remat}, "a remat plan", "");
    bool splits = accumulate({}, "");
    if (may_mix && !mixes) splits = accumulate({amp}, "mixed precision and ") || splits;
    if (may_remat && !splits)
      accumulate(may_mix ? OptionValues{amp, {"remat", "blocks"}} : OptionValues{{"remat", "blocks"}},
                 "checkpointed blocks and ");
    if (may_change("optimizer") && settings_.optimizer <= Optimizer::Adam) {
      if (!offer({{"optimizer", "adam8bit"}}, "8-bit optimizer state", "needs bitsandbytes"))
        offer({{"optimizer", "sgd"}}, "an optimizer without state", "needs tuning again");
    }
    if (may_mix && !mixes && !splits)
      offer({{"precision", "bf16"}}, "bfloat16 weights and state", "small updates are rounded away");
    if (may_change("freeze") && settings_.frozen.empty() && settings_.trainable.empty()) train_only_the_head();
  }

  void train_only_the_head() {
    session_->resize(size_);
    const Graph& graph = session_->recovered(batch_, advice_.result.scenario.recovery());
    const auto last = std::find_if(graph.nodes.rbegin(), graph.nodes.rend(), [&](const Node& node) {
      return std::ranges::any_of(node.inputs,
                                 [&](TensorId id) { return id != TensorId::None && graph[id].requires_grad; });
    });
    if (last == graph.nodes.rend() || last->module == ModuleId::Root) return;
    offer({{"trainable", graph.module(last->module).path}}, "a frozen backbone", "only the last layer learns");
  }

  void for_inference() {
    const Precision precision = advice_.result.scenario.precision;
    const bool halves = may_change("precision") && precision <= Precision::Fp32 &&
                        offer({{"precision", device().tpu ? "bf16" : "fp16"}}, "half precision", "16-bit arithmetic");
    if (const std::int64_t batch = may_change("batch") ? safe_batch({}) : 0; batch > 0)
      offer({{"batch", std::to_string(batch)}}, "a smaller batch", "more runs");
    if (may_change("precision") && !halves && precision < Precision::Fp8) {
      if (!offer({{"precision", "int8"}}, "8-bit quantization", "some accuracy"))
        offer({{"precision", "int4"}}, "4-bit weights", "some accuracy");
    }
  }

  void larger_device() {
    std::vector<Device> larger = catalogue_of(settings_).devices();
    std::erase_if(larger, [&](const Device& other) {
      return other.tpu != device().tpu || other.shared || !other.like.empty() ||
             other.capacity <= std::max(device().capacity, advice_.result.devices.front().need.high);
    });
    std::ranges::stable_sort(larger, {}, &Device::capacity);
    for (const Device& other : may_change("device") ? larger : std::vector<Device>()) {
      if (offer({{"device", other.id}}, fmt::format("a larger device ({} usable)", format_bytes(other.capacity)),
                "money"))
        return;
    }
  }

  // By bisection over multiples of 32, at the requested aspect ratio. A size that the model refuses yields to the next.
  std::optional<Resolution> largest_resolution() {
    const auto asked = advice_.result.resolution;
    if (!asked) return std::nullopt;
    const auto at = [&](std::int64_t steps) {
      const std::int64_t side = steps * kResolutionStep;
      const double scale = ratio(side, std::max(asked->height, asked->width));
      const auto other = [&](std::int64_t extent) {
        return std::max<std::int64_t>(std::llround(scale * ratio(extent, kResolutionStep)), 1) * kResolutionStep;
      };
      return Resolution{other(asked->height), other(asked->width)};
    };
    std::optional<Resolution> best;
    for (std::int64_t fits = 0, fails = (kLargestSide / kResolutionStep) + 1; fails - fits > 1;) {
      const std::int64_t middle = (fits + fails) / 2;
      std::optional<Result> result;
      std::int64_t steps = middle;
      for (; steps < std::min(fails, middle + 8); ++steps) {
        result = with({{"resolution", fmt::format("{}x{}", at(steps).height, at(steps).width)}});
        if (result) break;
      }
      const bool holds = result && result->devices.front().verdict == Verdict::Fits;
      if (holds) best = at(steps);
      (holds ? fits : fails) = holds ? steps : middle;
    }
    return best;
  }

  Session* session_;
  Settings settings_;
  SizeRequest size_;
  std::int64_t batch_;
  Advice advice_;
};

}  // namespace

bool Advice::can_fit() const { return fits() || (!remedies.empty() && remedies.front().verdict == Verdict::Fits); }

Advice advise(Session& session, Settings settings) {
  if (settings.devices.size() != 1) throw Error("fit needs one device", "add --device ID, such as --device t4");
  if (!settings.mode)
    settings.mode = why_untrainable(session.recovered(session.batch(), settings.recovery)).empty() &&
                            settings.precision <= Precision::Amp
                        ? Mode::Train
                        : Mode::Inference;
  return Adviser(session, settings).run();
}

}  // namespace onnx_mem
