#include "app/check/baseline.h"

#include <fmt/ranges.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "app/check/version1.h"
#include "app/report/table.h"

namespace onnx_mem {
namespace {

using Json = nlohmann::json;

constexpr int kBaselineVersion = 2;

std::string dump(const Json& json) { return json.dump(2, ' ', true, Json::error_handler_t::replace) + "\n"; }

Strings spelled(const OptionValues& options) {
  Strings texts;
  for (const auto& [name, value] : options) texts.push_back(fmt::format("{}={}", name, value));
  return texts;
}

OptionValues options_from(const Strings& texts) {
  OptionValues options;
  for (const std::string& text : texts)
    options.emplace_back(text.substr(0, text.find('=')), text.substr(text.find('=') + 1));
  return options;
}

// All that the user asked for, and nothing of the model: a model that changes stays comparable with itself.
struct Subject {
  SizeRequest size;
  std::string_view runtime;
  Recipe recipe;
  std::optional<Bytes> goal;  // the capacity that a plan is made for
  bool operator==(const Subject&) const = default;
};

Subject subject_of(const Scenario& scenario) {
  Subject subject{scenario.request.size, scenario.runtime->capabilities().name, scenario.recipe};
  subject.size.strict = false;                      // it refuses sizes, and changes none
  subject.recipe.training.step.notebook_cards = 0;  // it follows from the device, which is not recorded
  if (scenario.recipe.remat == Remat::Auto && !scenario.recipe.budget) subject.goal = scenario.devices.front().capacity;
  return subject;
}

// The options that decide the subject. Those that the device implied are spelled out, as devices are not recorded.
OptionValues deciding_options(OptionValues options, const Scenario& scenario) {
  std::erase_if(options, [](const auto& option) {
    const std::string_view group = std::ranges::find(all_options(), option.first, &Option::name)->group;
    return !one_of(group, {"Size", "Scenario", "Training"}) || one_of(option.first, {"mode", "runtime"});
  });
  options.emplace(options.begin(), "runtime", scenario.runtime->capabilities().name);
  options.emplace(options.begin(), "mode", word_of(scenario.recipe.mode));
  if (scenario.recipe.training.step.data_parallel) options.emplace_back("replicas", "2");
  if (const auto count = scenario.recipe.training.parallel.replicas; count > 1)
    options.emplace_back("replicas", std::to_string(count));
  if (const auto goal = subject_of(scenario).goal) options.emplace_back("device", fmt::format("{}B", *goal));
  return options;
}

bool is_about(const Records::value_type& entry, const Scenario& scenario) {
  const auto& [name, recorded] = entry;
  if (!recorded.options) {
    // Version 1 counted a file from Keras as PyTorch's, unless it was told otherwise.
    Request earlier = scenario.request;
    earlier.from_keras = false;
    earlier.pretrained.reset();
    return name == version1_name(scenario_on(earlier, scenario.devices.front()));
  }
  const Request request = request_of(settings_from(*recorded.options));
  return subject_of(scenario_on(request, request.devices.front())) == subject_of(scenario.as_asked());
}

}  // namespace

const Recorded* find_record(const Records& records, const Scenario& scenario) {
  const auto found = std::ranges::find_if(records, [&](const auto& entry) { return is_about(entry, scenario); });
  return found != records.end() ? &found->second : nullptr;
}

void add_record(Records& records, const OptionValues& options, const Result& result) {
  std::erase_if(records, [&](const auto& entry) { return is_about(entry, result.scenario); });
  const OptionValues deciding = deciding_options(options, result.scenario.as_asked());

  records[printable(fmt::format("{}", fmt::join(spelled(deciding), " ")))] = {result.peak(), modules_of(result),
                                                                              deciding};
}

std::map<std::string, Bytes> modules_of(const Result& result) {
  std::map<std::string, Bytes> by_module;
  for (const Share& share : result.by_module) by_module[printable(share.name)] += share.bytes;
  return by_module;
}

std::optional<Baseline> read_baseline(const std::filesystem::path& file) {
  std::error_code ignored;
  if (!std::filesystem::exists(file, ignored)) return std::nullopt;
  try {
    const Json json = Json::parse(std::ifstream(file));
    if (json.at("version") != kBaselineVersion && json.at("version") != 1)
      throw Error(
          fmt::format("{} has version {}, which this onnx-mem cannot read", file.string(), json.at("version").dump()),
          "upgrade onnx-mem");
    Baseline baseline;
    for (const auto& [model, scenarios] : json.at("models").items()) {
      for (const auto& [key, entry] : scenarios.items()) {
        baseline[model][key] = {entry.at("peak_bytes").get<Bytes>(),
                                entry.at("by_module").get<std::map<std::string, Bytes>>()};
        if (entry.contains("options")) baseline[model][key].options = options_from(entry["options"].get<Strings>());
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
    for (const auto& [key, recorded] : scenarios) {
      models[model][key] = {{"peak_bytes", recorded.peak}, {"by_module", recorded.by_module}};
      if (recorded.options) models[model][key]["options"] = spelled(*recorded.options);
    }
  }
  return dump({{"version", kBaselineVersion}, {"models", models}});
}

}  // namespace onnx_mem
