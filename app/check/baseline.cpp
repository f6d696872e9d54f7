#include "app/check/baseline.h"

#include <fmt/ranges.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "analyzer/ir/error.h"
#include "app/report/table.h"

namespace onnx_mem {
namespace {

using Json = nlohmann::json;

constexpr int kBaselineVersion = 1;

std::string dump(const Json& json) { return json.dump(2, ' ', true, Json::error_handler_t::replace) + "\n"; }

}  // namespace

std::string scenario_key(const Scenario& scenario) {
  const Settings& settings = scenario.settings;
  Strings parts{word_of("mode", scenario.mode), word_of("runtime", scenario.runtime),
                word_of("precision", scenario.precision)};
  const auto add = [&](bool given, const std::string& text) {
    if (given) parts.push_back(text);
  };
  const SizeRequest& size = settings.size;
  for (const NamedShape& input : size.inputs)
    add(true, fmt::format("input={}{}", input.name.empty() ? "" : input.name + ":", to_text(input.shape)));
  for (const auto& [name, extent] : size.dims) add(true, fmt::format("{}={}", name, extent));
  for (const auto& [name, values] : size.values) add(true, fmt::format("{}={}", name, fmt::join(values, ",")));
  for (const auto& [name, bound] : size.bounds) add(true, fmt::format("{}<={}", name, bound));
  add(size.batch.has_value(), fmt::format("batch={}", size.batch.value_or(0)));
  if (size.resolution) add(true, fmt::format("resolution={}x{}", size.resolution->height, size.resolution->width));
  add(!settings.reuse, "no-reuse");
  add(settings.reorder, "reorder");
  add(settings.remat != Remat::None, "remat=" + word_of("remat", settings.remat));
  add(settings.budget.has_value(), fmt::format("budget={}", settings.budget.value_or(0)));
  if (scenario.trains()) {
    parts.insert(parts.end(), {word_of("optimizer", settings.optimizer), word_of("loss", settings.loss)});
    add(settings.accumulate > 1, "accumulate");
    add(settings.ema, "ema");
    add(scenario.step_options().data_parallel, "data-parallel");
    for (const auto& [name, patterns] : {std::pair{"freeze", &settings.frozen},
                                         {"trainable", &settings.trainable},
                                         {"dropout", &settings.recovery.dropout}}) {
      add(!patterns->empty(), fmt::format("{}={}", name, fmt::join(*patterns, ",")));
    }
  }
  add(settings.recovery.attention != AttentionKind::Auto,
      "attention=" + word_of("attention", settings.recovery.attention));
  add(settings.recovery.batchnorm != BatchNormChoice::Auto,
      "batchnorm=" + word_of("batchnorm", settings.recovery.batchnorm));
  add(settings.recovery.activations != ActivationChoice::Auto,
      "activations=" + word_of("activations", settings.recovery.activations));
  return printable(fmt::format("{}", fmt::join(parts, " ")));
}

Recorded record_of(const Result& result) {
  Recorded recorded{result.peak()};
  for (const Share& share : result.by_module) recorded.by_module[printable(share.name)] += share.bytes;
  return recorded;
}

std::optional<Baseline> read_baseline(const std::filesystem::path& file) {
  std::error_code ignored;
  if (!std::filesystem::exists(file, ignored)) return std::nullopt;
  try {
    const Json json = Json::parse(std::ifstream(file));
    if (json.at("version") != kBaselineVersion)
      throw Error(
          fmt::format("{} has version {}, which this onnx-mem cannot read", file.string(), json.at("version").dump()),
          "upgrade onnx-mem");
    Baseline baseline;
    for (const auto& [model, scenarios] : json.at("models").items()) {
      for (const auto& [key, entry] : scenarios.items()) {
        baseline[model][key] = {entry.at("peak_bytes").get<Bytes>(),
                                entry.at("by_module").get<std::map<std::string, Bytes>>()};
      }
    }
    return baseline;
  } catch (const Json::exception& error) {
    throw Error(fmt::format("{} is damaged: {}", file.string(), error.what()),
                "restore it from version control, or delete it and run `onnx-mem check --update-baseline`");
  }
}

std::string baseline_json(const Baseline& baseline) {
  Json models = Json::object();
  for (const auto& [model, scenarios] : baseline) {
    for (const auto& [key, recorded] : scenarios)
      models[model][key] = {{"peak_bytes", recorded.peak}, {"by_module", recorded.by_module}};
  }
  return dump({{"version", kBaselineVersion}, {"models", models}});
}

}  // namespace onnx_mem
