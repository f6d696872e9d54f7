#include "app/options/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <map>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "app/options/values.h"

namespace onnx_mem {
namespace {

using S = Settings;
using V = const std::string&;
using enum Arity;

const Option& option_named(std::string_view name) { return *std::ranges::find(all_options(), name, &Option::name); }

// An option's words stand in the order of its enumerators.
template <typename Enum>
Enum chosen(std::string_view option, V text) {
  static const std::map<std::string, std::string> kSynonyms{{"training", "train"},
                                                            {"infer", "inference"},
                                                            {"float32", "fp32"},
                                                            {"float16", "fp16"},
                                                            {"half", "fp16"},
                                                            {"bfloat16", "bf16"},
                                                            {"mixed", "amp"},
                                                            {"torch", "pytorch"},
                                                            {"ort", "onnxruntime"},
                                                            {"md", "markdown"},
                                                            {"cross_entropy", "cross-entropy"}};
  std::string word = lowercase(trimmed(text));
  if (kSynonyms.contains(word)) word = kSynonyms.at(word);
  const Strings words = split(option_named(option).value, '|');
  const auto found = std::ranges::find(words, word);
  if (found == words.end())
    throw Error(fmt::format("`{}` is not one of its values", text),
                fmt::format("{}use {}", suggestion(word, words), listing(words)));
  return static_cast<Enum>(found - words.begin());
}

Bytes size(S& s, V text) {
  s.has_decimal_sizes = s.has_decimal_sizes || is_decimal_size(text);
  return parse_size(text);
}

bool on(V text) {
  if (!one_of(lowercase(text), {"true", "false"})) throw Error(fmt::format("`{}` is neither true nor false", text));
  return lowercase(text) == "true";
}

Pipeline& pipeline(S& s) { return s.pipeline ? *s.pipeline : s.pipeline.emplace(); }

void set_batches(S& s, V text) {
  s.batches.clear();
  for (V item : split(text, ',')) s.batches.push_back(parse_count(item));
  s.size.batch = s.batches.front();
}

void set_resolutions(S& s, V text) {
  s.resolutions.clear();
  for (V item : split(text, ',')) s.resolutions.push_back(parse_resolution(item));
  s.size.resolution = s.resolutions.front();
}

void set_measurement(S& s, V text) {
  const Strings parts = split(text, '@');
  s.measured_peak = size(s, parts.front());
  if (parts.size() > 1) s.measured_batch = parse_count(text.substr(text.find('@') + 1));
}

void hold(S& s, V text) {
  for (V item : split(text, ',')) s.held.insert(word_at("hold", chosen<std::size_t>("hold", item)));
}

// clang-format off
const std::initializer_list<Option> kOptions{
    {"input", "Size", Many, "[NAME:]SHAPE", "An input's shape, such as 1x3x1024x1024",
     [](S& s, V v) { s.size.inputs.push_back(parse_named_shape(v)); }},
    {"batch", "Size", One, "N[,N]", "The batch on each device; a list makes a sweep", set_batches},
    {"resolution", "Size", One, "N|HxW[,...]", "The image size; a list makes a sweep", set_resolutions},
    {"dim", "Size", Many, "NAME=N", "The value of a named dimension",
     [](S& s, V v) { s.size.dims[parse_assignment(v).first] = parse_count(parse_assignment(v).second, 0); }},
    {"value", "Size", Many, "NAME=V", "The value of a small input that decides shapes or branches",
     [](S& s, V v) { s.size.values[parse_assignment(v).first] = parse_values(parse_assignment(v).second); }},
    {"bound", "Size", Many, "NAME=N", "The most results or trips of a data-dependent node or operator",
     [](S& s, V v) { s.size.bounds[parse_assignment(v).first] = parse_count(parse_assignment(v).second, 0); }},
    {"shape", "Size", Many, "TENSOR:SHAPE[:TYPE]", "The result of an unknown operator",
     [](S& s, V v) { s.size.output_shapes.push_back(parse_named_shape(v)); }},
    {"strict", "Size", Flag, "", "Refuse a size that the file's constants cannot take",
     [](S& s, V v) { s.size.strict = on(v); }},

    {"mode", "Scenario", One, "inference|train", "One scenario in detail, in place of the overview",
     [](S& s, V v) { s.mode = chosen<Mode>("mode", v); }},
    {"runtime", "Scenario", One, "graph|onnxruntime|pytorch|xla", "Whose rules apply; a TPU always uses xla",
     [](S& s, V v) { s.runtime = chosen<Runtime>("runtime", v); }},
    {"precision", "Scenario", One, "native|fp32|fp16|bf16|amp|fp8|int8|int4", "native is the file's own",
     [](S& s, V v) { s.precision = chosen<Precision>("precision", v); }},
    {"no-reuse", "Scenario", Flag, "", "With the graph runtime: no views and nothing in place",
     [](S& s, V v) { s.reuse = !on(v); }},
    {"reorder", "Scenario", Flag, "", "With the graph runtime: look for an order with a lower peak",
     [](S& s, V v) { s.reorder = on(v); }},
    {"remat", "Scenario", One, "none|blocks|auto|min", "Recompute activations; auto meets --budget or the first --device",
     [](S& s, V v) { s.remat = chosen<Remat>("remat", v); }},
    {"budget", "Scenario", One, "SIZE", "The peak that --remat auto must meet",
     [](S& s, V v) { s.budget = size(s, v); }},

    {"optimizer", "Training", One, "adamw|adam|momentum|sgd|rmsprop|adafactor|adam8bit", "Default: adamw",
     [](S& s, V v) { s.optimizer = chosen<Optimizer>("optimizer", v); }},
    {"loss", "Training", One, "cross-entropy|mse|none", "Default: cross-entropy",
     [](S& s, V v) { s.loss = chosen<Loss>("loss", v); }},
    {"accumulate", "Training", One, "N", "Batches whose gradients are summed before a step",
     [](S& s, V v) { s.accumulate = parse_count(v); }},
    {"ema", "Training", Flag, "", "Keep a moving average of the weights", [](S& s, V v) { s.ema = on(v); }},
    {"freeze", "Training", Many, "GLOB", "Modules that do not train", [](S& s, V v) { s.frozen.push_back(v); }},
    {"trainable", "Training", Many, "GLOB", "The only modules that train", [](S& s, V v) { s.trainable.push_back(v); }},
    {"dropout", "Training", Many, "GLOB", "Modules, or an operator, that a Dropout follows; exports drop it",
     [](S& s, V v) { s.recovery.dropout.push_back(v); }},
    {"attention", "Training", One, "auto|fused|math", "Whether attention keeps its scores (math) or not",
     [](S& s, V v) { s.recovery.attention = chosen<AttentionKind>("attention", v); }},
    {"batchnorm", "Training", One, "auto|restore|keep", "Whether convolutions had a BatchNorm folded into them",
     [](S& s, V v) { s.recovery.batchnorm = chosen<BatchNormChoice>("batchnorm", v); }},
    {"activations", "Training", One, "auto|inplace|copy", "Whether LeakyReLU and ELU work in place",
     [](S& s, V v) { s.recovery.activations = chosen<ActivationChoice>("activations", v); }},

    {"device", "Devices", Many, "ID[,ID]", "Ids from `onnx-mem devices`, or usable sizes such as 12GiB",
     [](S& s, V v) { for (V id : split(v, ',')) { s.devices.emplace_back(trimmed(id)); s.has_decimal_sizes |= is_decimal_size(id); } }},
    {"device-file", "Devices", Many, "FILE", "A TOML file of your own devices", [](S& s, V v) { s.device_files.push_back(v); }},
    {"replicas", "Devices", One, "N", "Data-parallel copies", [](S& s, V v) { s.replicas = parse_count(v); }},
    {"context", "Devices", One, "SIZE", "The driver's own share of each device",
     [](S& s, V v) { s.environment.context = size(s, v); }},
    {"expandable-segments", "Devices", Flag, "", "PyTorch's allocator runs with expandable_segments:True",
     [](S& s, V v) { s.environment.expandable_segments = on(v); }},
    {"calibrate", "Devices", One, "SIZE[@BATCH]", "A peak that you read off the first device, to narrow the range", set_measurement},

    {"host-ram", "Host", One, "SIZE", "The host's memory", [](S& s, V v) { pipeline(s).ram = size(s, v); }},
    {"shuffle-buffer", "Host", One, "N", "Decoded samples in the shuffle buffer",
     [](S& s, V v) { pipeline(s).shuffle_buffer = parse_count(v, 0); }},
    {"workers", "Host", One, "N", "Loader processes", [](S& s, V v) { pipeline(s).workers = parse_count(v, 0); }},
    {"prefetch", "Host", One, "N", "Batches that each worker keeps ready; default: 2",
     [](S& s, V v) { pipeline(s).prefetch = parse_count(v, 0); }},
    {"dataset", "Host", One, "SIZE", "The data set's size on disk", [](S& s, V v) { pipeline(s).dataset_bytes = size(s, v); }},
    {"dataset-samples", "Host", One, "N", "Its number of samples",
     [](S& s, V v) { pipeline(s).dataset_samples = parse_count(v); }},
    {"cache", "Host", One, "none|encoded|decoded", "How it is cached; default: show every way",
     [](S& s, V v) { pipeline(s).cache = chosen<Cache>("cache", v); }},

    {"hold", "Fit", Many, "batch|resolution|precision|remat|optimizer|freeze|device", "What must not change", hold},

    {"limit", "Check", One, "SIZE", "The most that the peak may be", [](S& s, V v) { s.limit = size(s, v); }},
    {"tolerance", "Check", One, "N%", "Growth over the baseline that still passes; default: 1%",
     [](S& s, V v) { s.tolerance = parse_percent(v); }},
    {"allow-tight", "Check", Flag, "", "Pass a verdict of tight", [](S& s, V v) { s.allow_tight = on(v); }},
    {"allow-inexact", "Check", Flag, "", "Pass a peak that is an upper bound", [](S& s, V v) { s.allow_inexact = on(v); }},
    {"update-baseline", "Check run", Flag, "", "Record the peaks in onnx-mem-baseline.json",
     [](S& s, V v) { s.update_baseline = on(v); }},
    {"config", "Check run", One, "FILE", "The config to use, in place of the nearest", [](S& s, V v) { s.config = v; }},

    {"format", "Output", One, "text|json|markdown|csv|html|github", "Default: text, or what --output's ending says",
     [](S& s, V v) { s.format = chosen<Format>("format", v); }},
    {"output", "Output", One, "FILE", "Write here, not to standard output", [](S& s, V v) { s.output = v; }},
};
// clang-format on

}  // namespace

std::span<const Option> all_options() { return kOptions; }

bool accepts(Command command, const Option& option) {
  if (option.group == "Output") return command != Command::Init;
  switch (command) {
    case Command::Devices:
      return option.name == "device-file";
    case Command::Tensors:
      return one_of(option.group, {"Size", "Scenario", "Training"});
    case Command::Init:
      return one_of(option.group, {"Size", "Scenario", "Training", "Devices", "Check"});
    case Command::Check:
      return !one_of(option.group, {"Host", "Fit"});
    case Command::Fit:
      return !option.group.starts_with("Check");
    case Command::Report:
      return !option.group.starts_with("Check") && option.group != "Fit";
    case Command::Compare:
      return one_of(option.group, {"Size", "Scenario", "Training", "Devices"});
  }
  return false;
}

void apply_option(Settings& settings, std::string_view name, const std::string& value) {
  try {
    option_named(name).apply(settings, value);
  } catch (const Error& error) {
    throw Error(fmt::format("--{}: {}", name, error.what()), error.help());
  }
}

Settings settings_from(const OptionValues& values) {
  Settings settings;
  const auto given = [&](std::string_view name) {
    return std::ranges::any_of(values, [&](const auto& value) { return value.first == name; });
  };
  for (const auto& [name, value] : values) apply_option(settings, name, value);
  if (settings.budget && !given("remat")) settings.remat = Remat::Auto;
  for (const auto& [ending, format] :
       {std::pair{".json", Format::Json}, {".md", Format::Markdown}, {".csv", Format::Csv}, {".html", Format::Html}}) {
    if (!given("format") && lowercase(settings.output).ends_with(ending)) settings.format = format;
  }
  return settings;
}

bool is_sweep(const Settings& settings) { return settings.batches.size() > 1 || settings.resolutions.size() > 1; }

Settings single_size_settings(const OptionValues& options) {
  Settings settings = settings_from(options);
  if (is_sweep(settings))
    throw Error("this command takes one batch and one resolution",
                "write a resolution as HEIGHTxWIDTH; lists are for `onnx-mem compare`");
  return settings;
}

std::string word_at(std::string_view option, std::size_t index) {
  return split(option_named(option).value, '|').at(index);
}

Catalogue catalogue_of(const Settings& settings) {
  Catalogue catalogue;
  for (const std::string& file : settings.device_files) catalogue.add_file(file);
  return catalogue;
}

std::vector<Device> resolve_devices(const Settings& settings) {
  const Catalogue catalogue = catalogue_of(settings);
  Strings ids = settings.devices;
  if (ids.empty() && settings.runtime != Runtime::Xla) ids = {"t4", "p100", "l4", "a100-40", "h100"};
  if (settings.devices.empty() && settings.runtime.value_or(Runtime::Xla) == Runtime::Xla)
    ids.insert(ids.end(), {"tpu-v3", "tpu-v5e"});
  std::vector<Device> devices;
  for (const std::string& id : ids) {
    if (const Device* known = catalogue.find(id)) {
      devices.push_back(*known);
    } else if (!id.empty() && std::isdigit(static_cast<unsigned char>(id.front())) != 0 &&
               !(all_digits(id) && id.size() < 7)) {
      devices.push_back({.id = format_bytes(parse_size(id)),
                         .name = "a device of your size",
                         .tpu = settings.runtime == Runtime::Xla,
                         .capacity = parse_size(id)});
    } else {
      Strings names;
      for (const Device& device : catalogue.devices()) names.push_back(device.id);
      throw Error(fmt::format("no device is called `{}`", id),
                  fmt::format("{}see `onnx-mem devices`, or give a size such as 12GiB",
                              suggestion(all_digits(id) ? "rtx" + id : id, names)));
    }
    devices.back().replicas = settings.replicas.value_or(devices.back().replicas);
  }
  return devices;
}

}  // namespace onnx_mem
