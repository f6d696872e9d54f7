#include <fmt/ranges.h>

#include <algorithm>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "app/check/config.h"
#include "app/commands/commands.h"
#include "app/commands/model_names.h"
#include "app/commands/output.h"
#include "app/engine/result.h"

namespace onnx_mem {
namespace {

// Judged: room for a model to grow before its first limit fails.
constexpr double kHeadroom = 1.25;

std::string options_as_toml(const OptionValues& options) {
  std::string text;
  for (const Option& option : all_options()) {
    Strings values;
    for (const auto& [name, value] : options) {
      if (name == option.name) values.push_back(option.arity == Arity::Flag ? value : toml_string(value));
    }
    if (values.empty()) continue;
    text += fmt::format("{} = {}\n", option.name,
                        option.arity == Arity::Many && values.size() > 1 ? fmt::format("[{}]", fmt::join(values, ", "))
                                                                         : values.back());
  }
  return text;
}

// A folder that is no pretrained model stands for the ONNX files below it.
Strings models_in(const Strings& names) {
  Strings models;
  for (const std::string& name : names) {
    const bool is_searched = std::filesystem::is_directory(name) && (name == "." || !names_pretrained_model(name));
    std::ranges::move(is_searched ? find_models(name) : Strings{name}, std::back_inserter(models));
  }
  return models;
}

}  // namespace

Exit run_init(const Invocation& invocation) {
  const Settings settings = single_size_settings(invocation.options);
  const Config config{std::filesystem::current_path() / kConfigName};
  if (const auto found = find_config("."); found && found->folder() == config.folder()) {
    throw Error(fmt::format("{} already holds a config", found->file.filename().string()),
                "edit it, or remove it first");
  }
  const Strings models = models_in(invocation.models.empty() ? Strings{"."} : invocation.models);
  if (models.empty())
    throw Error("there is no .onnx file below this folder", "run this where the models are, or name them");
  std::string text =
      "# Budgets for `onnx-mem check`. An entry takes any option of `onnx-mem init --help-all` as a key.\nversion = "
      "1\n";
  for (const std::string& model : models) {
    text += fmt::format("\n[[model]]\npath = {}\n{}", toml_string(is_hub_id(model) ? model : config.relative(model)),
                        options_as_toml(invocation.options));
    try {
      Session session = open_models({model}, settings);
      const Result result = analyze(session, first_scenario(session.adapted(request_of(settings))), Detail::Verdicts);
      if (!result.exact && !settings.allow_inexact) text += "allow-inexact = true  # some sizes depend on the data\n";
      if (settings.limit || !settings.device_names.empty()) continue;
      text += fmt::format("limit = \"{}MiB\"  # a quarter above its peak of {}\n",
                          ceil_div(scaled(result.peak(), kHeadroom), kMiB), format_bytes(result.peak()));
    } catch (const Error& error) {
      throw Error(contains(error.what(), model) ? error.what() : fmt::format("{}: {}", model, error.what()),
                  error.help());
    }
  }
  write_atomically(config.file, text);
  deliver(settings,
          fmt::format("wrote {} with {}; run `onnx-mem check`\n", kConfigName, counted(std::ssize(models), "model")));
  return Exit::Done;
}

}  // namespace onnx_mem
