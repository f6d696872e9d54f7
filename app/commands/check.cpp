#include "app/check/check.h"

#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "app/check/config.h"
#include "app/commands/commands.h"
#include "app/commands/model_names.h"
#include "app/commands/output.h"
#include "app/options/unused.h"
#include "app/report/table.h"

namespace onnx_mem {
namespace {

namespace fs = std::filesystem;

// The default is inference, which would pass a budget that was meant for training.
void require_mode(const OptionValues& options) {
  if (settings_from(options).mode) return;
  for (const auto& [name, value] : options) {
    if (std::ranges::find(all_options(), name, &Option::name)->group == "Training") {
      throw Error(fmt::format("`{}` is about training, but no mode is given", name),
                  "add mode = \"train\", or --mode train");
    }
  }
}

class Checker {
 public:
  explicit Checker(const Invocation& invocation)
      : flags_(invocation.options), settings_(single_size_settings(flags_)) {}

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] const std::vector<Outcome>& outcomes() const { return outcomes_; }

  void check_everything() {
    const std::optional<Config> config = config_for(".");
    if (!config)
      throw Error("no model is given, and no config was found",
                  "run `onnx-mem init`, or name models with --device or --limit");
    Strings models = find_models(config->folder());
    Strings on_hub;
    for (const ConfigEntry& entry : config->entries) {
      const auto matches = [&](const std::string& model) {
        return path_glob_matches(entry.pattern, config->relative(model));
      };
      if (std::ranges::any_of(models, matches) || std::ranges::count(on_hub, entry.pattern) > 0) continue;
      // A pretrained model is not searched for, so its entry names it in full.
      const fs::path place = (config->folder() / entry.pattern).lexically_proximate(fs::current_path());
      std::error_code ignored;
      if (fs::exists(place, ignored)) {
        models.push_back(place.string());
      } else if (is_hub_id(entry.pattern)) {
        on_hub.push_back(entry.pattern);
      } else {
        outcomes_.push_back(
            {.model = entry.pattern,
             .status = Status::Error,
             .lines = {"this path in the config matches no model", "help: correct or remove its entry"}});
      }
    }
    for (const std::string& model : models) check(model);
    for (const std::string& model : on_hub) check(model);
    // Models that are gone leave the baseline.
    std::erase_if(baseline_in(config->folder()).entries, [&](const auto& entry) {
      return std::ranges::count(on_hub, entry.first) == 0 &&
             std::ranges::none_of(
                 models, [&](const std::string& model) { return printable(config->relative(model)) == entry.first; });
    });
  }

  void check(const std::string& model) {
    const std::optional<Config> config = config_for(fs::absolute(model).parent_path());
    const Config place = config.value_or(Config{fs::current_path() / kConfigName});
    const std::string path = is_hub_id(model) ? model : place.relative(model);
    if (place.excludes(path)) return;
    Stored& stored = baseline_in(place.folder());
    std::vector<OptionValues> entries;
    for (const ConfigEntry& entry : place.entries) {
      if (path_glob_matches(entry.pattern, path)) entries.push_back(under_flags(entry.options));
    }
    const bool has_own_budget = settings_.limit || !settings_.device_names.empty();
    if (entries.empty() && has_own_budget) entries.push_back(flags_);
    if (entries.empty()) {
      outcomes_.push_back(
          {.model = model,
           .status = Status::Error,
           .lines = {config ? "no entry of the config covers this model" : "no config was found",
                     "help: add a [[model]] entry or an `exclude`, run `onnx-mem init`, or give --device or --limit"}});
      return;
    }
    // Flags make scenarios of their own, which the baseline need not hold.
    const bool ad_hoc = std::ranges::any_of(flags_, [](const auto& flag) {
      return accepts(Command::Init, *std::ranges::find(all_options(), flag.first, &Option::name));
    });
    Records records = ad_hoc && settings_.update_baseline ? stored.entries[printable(path)] : Records();
    for (const OptionValues& options : entries) {
      try {
        require_mode(options);
        check_entry(model, options,
                    stored.exists && !settings_.update_baseline ? &stored.entries[printable(path)] : nullptr, ad_hoc,
                    records);
      } catch (const Error& error) {
        outcomes_.push_back({.model = model, .status = Status::Error, .lines = {error.what()}});
        if (!error.help().empty()) outcomes_.back().lines.push_back("help: " + error.help());
      }
    }
    if (!settings_.update_baseline) return;

    stored.entries[printable(path)] = std::move(records);
  }

  void write_baselines() const {
    for (const auto& [folder, stored] : baselines_)
      write_atomically(folder / kBaselineName, baseline_json(stored.entries));
  }

 private:
  struct Stored {
    bool exists = false;
    Baseline entries;
  };

  [[nodiscard]] std::optional<Config> config_for(const fs::path& folder) const {
    return settings_.config.empty() ? find_config(folder) : read_config(settings_.config);
  }

  Stored& baseline_in(const fs::path& folder) {
    if (!baselines_.contains(folder)) {
      const std::optional<Baseline> read = read_baseline(folder / kBaselineName);
      baselines_[folder] = {read.has_value(), read.value_or(Baseline())};
    }
    return baselines_[folder];
  }

  [[nodiscard]] OptionValues under_flags(OptionValues options) const {
    for (const auto& flag : flags_) {
      // A whole shape replaces every part of one.
      std::erase_if(options, [&](const auto& option) {
        return option.first == flag.first ||
               (flag.first == "input" && one_of(option.first, {"batch", "resolution", "tokens", "dim"}));
      });
    }
    options.insert(options.end(), flags_.begin(), flags_.end());
    return options;
  }

  void check_entry(const std::string& model, const OptionValues& options, const Records* known, bool ad_hoc,
                   Records& records) {
    const Settings settings = single_size_settings(options);
    const bool has_budget = settings.limit || !settings.device_names.empty();
    if (!has_budget && known == nullptr && !settings.update_baseline) {
      throw Error("its entry has nothing to check",
                  "add a `device` or a `limit`, or record a baseline with `onnx-mem check --update-baseline`");
    }
    Request request = request_of(settings);
    if (!request.devices_chosen) request.devices.resize(1);
    // An automatic plan is made for the first device, and has to hold on all.
    if (request.recipe.remat == Remat::Auto) std::ranges::stable_sort(request.devices, {}, &Device::capacity);
    Session session = open_models({model}, settings);
    std::vector<Result> results;
    for (const Scenario& scenario : scenarios_of(session.adapted(request))) {
      const Result& result = results.emplace_back(analyze(session, scenario, Detail::Verdicts));
      const Recorded* recorded = known != nullptr ? find_record(*known, scenario) : nullptr;
      Outcome& outcome = outcomes_.emplace_back(judge_budget(session, settings, result, recorded));
      add_record(records, options, result);
      if (known == nullptr || recorded != nullptr || (ad_hoc && has_budget)) continue;
      outcome.status = Status::Fail;
      outcome.lines.emplace_back("the baseline has no record of it; run `onnx-mem check --update-baseline`");
    }
    for (const std::string& note : unused_options(options, results)) outcomes_.back().lines.push_back("note: " + note);
  }

  OptionValues flags_;
  Settings settings_;
  std::vector<Outcome> outcomes_;
  std::map<fs::path, Stored> baselines_;
};

}  // namespace

Exit run_check(const Invocation& invocation) {
  Checker checker(invocation);
  const Settings& settings = checker.settings();
  require_format(settings, {Format::Text, Format::Json, Format::Markdown, Format::Github});
  if (invocation.models.empty()) checker.check_everything();
  for (const std::string& model : invocation.models) checker.check(model);
  Status worst = Status::Pass;
  for (const Outcome& outcome : checker.outcomes()) worst = std::max(worst, outcome.status);
  if (settings.update_baseline && worst != Status::Error) checker.write_baselines();
  deliver(settings, outcomes_text(checker.outcomes(), settings.format, wants_colour(settings)));
  if (worst == Status::Error)
    print_error(settings.update_baseline ? "not every model could be checked, so the baseline is unchanged"
                                         : "not every model could be checked",
                "");
  return static_cast<Exit>(worst);
}

}  // namespace onnx_mem
