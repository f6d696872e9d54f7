#include "app/options/settings.h"

#include <fmt/ranges.h>

#include <algorithm>

#include <map>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "app/options/values.h"
#include "runtimes/registry.h"

namespace onnx_mem {
namespace {

using S = Settings;
using V = const std::string&;
using enum Arity;

constexpr Bytes kLeastOfMachine = 16 * kMiB;
constexpr double kLeastShare = 0.02;  // a smaller one is a fraction that was meant as 75% or the like
constexpr std::int64_t kMostAuxHeads = 100;

// The index of the word that the user means.
std::size_t index_among(const Strings& words, V text) {
  static const std::map<std::string, std::string> kSynonyms{{"training", "train"},
                                                            {"infer", "inference"},
                                                            {"float32", "fp32"},
                                                            {"float16", "fp16"},
                                                            {"half", "fp16"},
                                                            {"4bit", "nf4"},
                                                            {"8bit", "int8"},
                                                            {"fsdp2", "fsdp"},
                                                            {"zero-1", "zero1"},
                                                            {"zero-2", "zero2"},
                                                            {"zero-3", "zero3"},
                                                            {"bfloat16", "bf16"},
                                                            {"mixed", "amp"},
                                                            {"torch", "pytorch"},
                                                            {"ort", "onnxruntime"},
                                                            {"md", "markdown"},
                                                            {"cross_entropy", "cross-entropy"},
                                                            {"ce", "cross-entropy"},
                                                            {"dice_ce", "dice-ce"},
                                                            {"dicece", "dice-ce"}};
  std::string word = lowercase(trimmed(text));
  if (kSynonyms.contains(word)) word = kSynonyms.at(word);

  const auto found = std::ranges::find(words, word);
  if (found == words.end())
    throw Error(fmt::format("`{}` is not one of its values", text),
                fmt::format("{}use {}", suggestion(word, words), listing(words)));
  return static_cast<std::size_t>(found - words.begin());
}

template <typename Enum>
Strings words() {
  Strings texts;
  for (const Word<Enum>& word : kWords<Enum>) texts.emplace_back(word.text);
  return texts;
}

template <typename Enum>
Enum chosen(V text) {
  return kWords<Enum>[index_among(words<Enum>(), text)].value;
}

Strings runtime_names() {
  Strings names;
  for (const Runtime* runtime : all_runtimes()) names.emplace_back(runtime->capabilities().name);
  return names;
}

std::string barred(const Strings& words) { return fmt::format("{}", fmt::join(words, "|")); }

template <typename Enum>
std::string any() {
  return barred(words<Enum>());
}

// A bare number is in bytes.
bool lacks_unit(V text, Bytes least) {
  return all_digits(trimmed(text)) && parse_size(text) > 0 && parse_size(text) < least;
}

Bytes size(S& s, V text) {
  s.has_decimal_sizes = s.has_decimal_sizes || is_decimal_size(text);
  const Bytes bytes = parse_size(text);
  if (lacks_unit(text, kMiB))
    s.facts.record(Basis::Guess,
                   fmt::format("{0} has no unit, and was read as bytes; write {0}MiB if that was meant", bytes));
  return bytes;
}

// For what no machine has so little of.
Bytes machine_size(S& s, V text) {
  if (lacks_unit(text, kLeastOfMachine))
    throw Error(fmt::format("{} bytes is too little", trimmed(text)),
                fmt::format("give a unit, as in {0}MiB or {0}GiB", trimmed(text)));
  return size(s, text);
}

bool on(V text) {
  if (!one_of(lowercase(text), {"true", "false"})) throw Error(fmt::format("`{}` is neither true nor false", text));
  return lowercase(text) == "true";
}

InputPipeline& pipeline(S& s) { return s.host ? *s.host : s.host.emplace(); }

void set_batches(S& s, V text) {
  s.batches.clear();
  for (V item : sweep_items(text, false)) s.batches.push_back(parse_count(item));
  s.size.batch = s.batches.front();
}

void set_tokens(S& s, V text) {
  s.lengths.clear();
  for (V item : sweep_items(text, true)) s.lengths.push_back(parse_tokens(item));
  s.size.tokens = s.lengths.front();
}

void set_serving(S& s, V text) {
  s.recipe.serves = true;
  s.size.decodes = index_among({"prefill", "decode"}, text) == 1;
}

void set_context(S& s, V text) {
  s.environment.context = size(s, text);
  if (lacks_unit(text, kLeastOfMachine)) {
    throw Error(fmt::format("{} bytes is too little for the driver's share of a device", trimmed(text)),
                fmt::format("for a context length use {0} {1}; otherwise give a unit, as in {1}MiB", setting::kTokens,
                            trimmed(text)));
  }
}

void set_resolutions(S& s, V text) {
  s.resolutions.clear();
  for (V item : sweep_items(text, true)) s.resolutions.push_back(parse_resolution(item));
  s.size.resolution = s.resolutions.front();
}

void set_measurement(S& s, V text) {
  const Strings parts = split(text, '@');
  Measurement& measured = s.measurement.emplace();
  if (trimmed(parts.front()).ends_with('%')) {
    measured.correction = parse_percent(parts.front());
  } else {
    measured.peak = machine_size(s, parts.front());
  }
  if (parts.size() > 1) measured.batch = parse_count(text.substr(text.find('@') + 1));
}

std::int64_t parse_aux_heads(V text) {
  if (lowercase(trimmed(text)) == "listed") return Training::kListedHeads;
  const std::int64_t count = parse_count(text, 0);
  if (count > kMostAuxHeads) throw Error(fmt::format("{} is over the limit of {}", count, kMostAuxHeads));
  return count;
}

void set_memory_share(S& s, V text) {
  s.environment.memory_share = parse_percent(text);
  if (s.environment.memory_share < kLeastShare || s.environment.memory_share > 1)
    throw Error(fmt::format("`{}` is not a share of a device", text), "write from 2% to 100%");
}

void add_dropout(S& s, V text) {
  const std::string word = lowercase(trimmed(text));
  if (one_of(word, {"usual", "none"})) {
    s.recipe.training.usual_dropout = word == "usual" ? UsualDropout::Yes : UsualDropout::No;
  } else {
    s.recipe.recovery.dropout.push_back(text);
  }
}

void set_adapter_dropout(S& s, V text) {
  const Values share = parse_values(text);
  if (share.size() != 1 || share.front() < 0 || share.front() >= 1)
    throw Error(fmt::format("`{}` is not a probability", text), "write a number from 0 to below 1, such as 0.05");
  s.recipe.training.adapter_dropout = share.front();
}

// python/onnx_mem/_transformers/heads.py has the class of each.
const Strings kTasks{"causal-lm",
                     "masked-lm",
                     "seq2seq-lm",
                     "text-classification",
                     "token-classification",
                     "question-answering",
                     "multiple-choice",
                     "image-classification",
                     "image-segmentation",
                     "audio-classification",
                     "ctc",
                     "embedding"};

const Strings kSessionWords{"external-data", "exact-arena", "no-arena", "no-pattern", "no-prepacking", "avx512"};

void set_session(S& s, V text) {
  Deployment& deployment = s.recipe.deployment;
  for (V item : split(text, ',')) {
    const std::string& word = kSessionWords[index_among(kSessionWords, item)];
    if (word == "external-data") deployment.external_data = true;
    if (word == "exact-arena") deployment.arena = Deployment::Arena::Exact;
    if (word == "no-arena") deployment.arena = Deployment::Arena::Off;
    if (word == "no-pattern") deployment.memory_pattern = false;
    if (word == "no-prepacking") deployment.prepacking = false;
    if (word == "avx512") deployment.avx512 = true;
  }
}

void hold(S& s, V text) {
  for (V item : split(text, ',')) s.held.insert(chosen<Lever>(item));
}

// clang-format off
const std::vector<Option> kOptions{
    {"input", "Size", Many, "[NAME:]SHAPE", "An input's shape, such as 1x3x1024x1024",
     [](S& s, V v) { s.size.inputs.push_back(parse_named_shape(v)); }},
    {"batch", "Size", One, "N[,N]", "The batch on each device; a list makes a sweep", set_batches},
    {"resolution", "Size", One, "N|HxW|DxHxW[,...]", "The size of an image or a volume; a list makes a sweep", set_resolutions},
    {"tokens", "Size", One, "N[,N]", "The length of each sequence; a list makes a sweep", set_tokens},
    {"dim", "Size", Many, "NAME=N", "The value of a named dimension",
     [](S& s, V v) { s.size.dims[parse_assignment(v).first] = parse_count(parse_assignment(v).second, 0); }},
    {"value", "Size", Many, "NAME=V", "The value of a small input that decides shapes or branches",
     [](S& s, V v) { s.size.values[parse_assignment(v).first] = parse_values(parse_assignment(v).second); }},
    {"bound", "Size", Many, "NAME=N", "The most results or trips of a data-dependent node or operator",
     [](S& s, V v) { s.size.bounds[parse_assignment(v).first] = parse_count(parse_assignment(v).second, 0); }},
    {"shape", "Size", Many, "TENSOR:SHAPE[:TYPE]", "The result of an unknown operator",
     [](S& s, V v) { s.size.output_shapes.push_back(parse_named_shape(v)); }},
    {"task", "Size", One, barred(kTasks), "The head of a pretrained model; default: the one that its config names",
     [](S& s, V v) { s.size.task = kTasks[index_among(kTasks, v)]; }},
    {"strict", "Size", Flag, "", "Refuse a size that the file's constants cannot take",
     [](S& s, V v) { s.size.strict = on(v); }},

    {"mode", "Scenario", One, any<Mode>(), "Answer for inference or for training, in place of the overview of both",
     [](S& s, V v) { s.mode = chosen<Mode>(v); }},
    {"runtime", "Scenario", One, barred(runtime_names()), "Whose rules apply; xla is the default for Keras, and for any TPU",
     [](S& s, V v) { s.runtime = all_runtimes()[index_among(runtime_names(), v)]; }},
    {"precision", "Scenario", One, any<Precision>(), "amp is mixed precision; native is the model's own type",
     [](S& s, V v) { s.precision = chosen<Precision>(v); }},
    {"base", "Scenario", One, any<Base>(), "How frozen weights are stored; nf4 with --lora is QLoRA", [](S& s, V v) { s.recipe.base = chosen<Base>(v); }},
    {"serve", "Scenario", One, "prefill|decode", "Inference that keeps a cache of keys and values", set_serving},
    {"batches", "Scenario", One, any<Batches>(), "Whether a pretrained model's sequences are padded, or all have full length",
     [](S& s, V v) { s.recipe.batches = chosen<Batches>(v); }},
    {"session", "Scenario", Many, barred(kSessionWords), "How ONNX Runtime loads and runs the model", set_session},
    {"compiled", "Scenario", One, any<Compiled>(), "torch.compile runs the model, which raises the high end",
     [](S& s, V v) { s.environment.compiled = chosen<Compiled>(v); }},
    {"no-reuse", "Scenario", Flag, "", "With the graph runtime: no views and nothing in place",
     [](S& s, V v) { s.recipe.reuse = !on(v); }},
    {"reorder", "Scenario", Flag, "", "With the graph runtime: look for an order with a lower peak",
     [](S& s, V v) { s.recipe.reorder = on(v); }},
    {"remat", "Scenario", One, any<Remat>(), "Checkpoint each block, or plan checkpoints for --budget or the first --device",
     [](S& s, V v) { s.recipe.remat = chosen<Remat>(v); }},
    {"budget", "Scenario", One, "SIZE", "The peak that --remat auto must meet",
     [](S& s, V v) { s.recipe.budget = size(s, v); }},

    {"optimizer", "Training", One, any<Optimizer>(), "Default: adamw",
     [](S& s, V v) { s.recipe.training.step.optimizer = chosen<Optimizer>(v); }},
    {"loss", "Training", One, any<Loss>(), "Default: the file's own, or else cross-entropy",
     [](S& s, V v) { s.recipe.training.loss = chosen<Loss>(v); }},
    {"lora", "Training", One, "RANK", "Train only LoRA adapters of this rank",
     [](S& s, V v) { s.recipe.training.adapters.rank = parse_count(v); }},
    {"lora-targets", "Training", Many, "GLOB[,GLOB]", "The linear layers to adapt; default: all but the output head",
     [](S& s, V v) { for (V item : split(v, ',')) s.recipe.training.adapters.targets.emplace_back(trimmed(item)); }},
    {"lora-dropout", "Training", One, "P", "The adapters' dropout", set_adapter_dropout},
    {"kbit", "Training", One, any<Kbit>(), "Whether peft's prepare_model_for_kbit_training is called on a quantized base",
     [](S& s, V v) { s.recipe.training.kbit = chosen<Kbit>(v); }},
    {"loop", "Training", One, any<Loop>(), "Whether transformers' Trainer runs the step, which needs a little less",
     [](S& s, V v) { s.recipe.training.step.loop = chosen<Loop>(v); }},
    {"shard", "Training", One, any<Shard>(), "Divide the state among the --replicas",
     [](S& s, V v) { s.recipe.training.parallel.shard = chosen<Shard>(v); }},
    {"offload-optimizer", "Training", Flag, "", "Keep the optimizer's state in the host's RAM",
     [](S& s, V v) { s.recipe.training.parallel.offloads_optimizer = on(v); }},
    {"loss-chunks", "Training", One, "N", "Compute the logits and their loss in so many parts",
     [](S& s, V v) { s.recipe.training.loss_chunks = parse_count(v); }},
    {"aux-heads", "Training", One, "N|listed", "Outputs like the first that only training makes; exports drop them",
     [](S& s, V v) { s.recipe.training.aux_heads = parse_aux_heads(v); }},
    {"no-weight-decay", "Training", Flag, "", "SGD has no weight decay, and so copies no gradients",
     [](S& s, V v) { s.recipe.training.step.weight_decay = !on(v); }},
    {"pytorch", "Training", One, any<Release>(), "The release to follow where they differ",
     [](S& s, V v) { s.recipe.release = chosen<Release>(v); }},
    {"accumulate", "Training", One, "N", "Batches whose gradients are summed before a step",
     [](S& s, V v) { s.accumulate = parse_count(v); }},
    {"zero-grad", "Training", One, any<ZeroGrad>(), "Whether the loop clears gradients before or after the forward pass",
     [](S& s, V v) { s.recipe.training.step.zero_grad = chosen<ZeroGrad>(v); }},
    {"boxes", "Training", One, "N", "The most boxes in one image, for a detector's label assignment",
     [](S& s, V v) { s.recipe.training.boxes = parse_count(v, 0); }},
    {"ema", "Training", Flag, "", "Keep a moving average of the weights", [](S& s, V v) { s.recipe.training.step.ema = on(v); }},
    {"freeze", "Training", Many, "GLOB", "Modules that do not train", [](S& s, V v) { s.recipe.add_group({v, false}); }},
    {"trainable", "Training", Many, "GLOB", "The only modules that train", [](S& s, V v) { s.recipe.add_group({v, true}); }},
    {"buffers", "Training", One, any<BufferChoice>(), "Whether weights that are named like buffers train",
     [](S& s, V v) { s.recipe.training.buffers = chosen<BufferChoice>(v); }},
    {"dropout", "Training", Many, "GLOB|usual|none", "Modules, or an operator, that a Dropout follows; or a transformer's usual places", add_dropout},
    {"attention", "Training", One, any<AttentionKind>(), "Force a kernel, write attention out, or build the masks that stand for is_causal",
     [](S& s, V v) { s.recipe.recovery.attention = chosen<AttentionKind>(v); }},
    {"batchnorm", "Training", One, any<BatchNormChoice>(), "Whether convolutions had a BatchNorm folded into them",
     [](S& s, V v) { s.recipe.recovery.batchnorm = chosen<BatchNormChoice>(v); }},
    {"activations", "Training", One, any<ActivationChoice>(), "Whether LeakyReLU and ELU work in place",
     [](S& s, V v) { s.recipe.recovery.activations = chosen<ActivationChoice>(v); }},

    {"device", "Devices", Many, "ID[,ID]", "A card such as t4 or \"RTX 4090\", a size such as 12GiB, or a host as cpu:2GiB",
     [](S& s, V v) { for (V id : split(v, ',')) { s.device_names.emplace_back(trimmed(id)); s.has_decimal_sizes |= is_decimal_size(id); } }},
    {"device-file", "Devices", Many, "FILE", "A TOML file of your own devices", [](S& s, V v) { s.device_files.push_back(v); }},
    {"replicas", "Devices", One, "N", "Data-parallel copies", [](S& s, V v) { s.replicas = parse_count(v); }},
    {"context", "Devices", One, "SIZE", "The driver's own share of each device", set_context},
    {"memory-share", "Devices", One, "N%", "The share of each device that the runtime may use", set_memory_share},
    {"expandable-segments", "Devices", Flag, "", "PyTorch's allocator runs with expandable_segments:True",
     [](S& s, V v) { s.environment.expandable_segments = on(v); }},
    {"calibrate", "Devices", One, "SIZE[@BATCH]", "A peak that you read off the first device, to narrow the range", set_measurement},

    {"host-ram", "Host", One, "SIZE", "The host's memory", [](S& s, V v) { pipeline(s).ram = machine_size(s, v); }},
    {"shuffle-buffer", "Host", One, "N", "Decoded samples in the shuffle buffer",
     [](S& s, V v) { pipeline(s).shuffle_buffer = parse_count(v, 0); }},
    {"workers", "Host", One, "N", "Loader processes", [](S& s, V v) { pipeline(s).workers = parse_count(v, 0); }},
    {"prefetch", "Host", One, "N", "Batches that each worker keeps ready; default: 2",
     [](S& s, V v) { pipeline(s).prefetch = parse_count(v, 0); }},
    {"dataset", "Host", One, "SIZE", "The data set's size on disk", [](S& s, V v) { pipeline(s).dataset_bytes = size(s, v); }},
    {"dataset-samples", "Host", One, "N", "Its number of samples",
     [](S& s, V v) { pipeline(s).dataset_samples = parse_count(v); }},
    {"cache", "Host", One, any<Cache>(), "How it is cached; default: show every way",
     [](S& s, V v) { pipeline(s).cache = chosen<Cache>(v); }},

    {"hold", "Fit", Many, any<Lever>(), "What must not change", hold},

    {"limit", "Check", One, "SIZE", "The most that the peak may be", [](S& s, V v) { s.limit = size(s, v); }},
    {"tolerance", "Check", One, "N%", "Growth over the baseline that still passes; default: 1%",
     [](S& s, V v) { s.tolerance = parse_percent(v); }},
    {"allow-tight", "Check", Flag, "", "Pass a verdict of tight", [](S& s, V v) { s.allow_tight = on(v); }},
    {"allow-inexact", "Check", Flag, "", "Pass a peak that is an upper bound", [](S& s, V v) { s.allow_inexact = on(v); }},
    {"update-baseline", "Check run", Flag, "", "Record the peaks in onnx-mem-baseline.json",
     [](S& s, V v) { s.update_baseline = on(v); }},
    {"config", "Check run", One, "FILE", "The config to use, in place of the nearest", [](S& s, V v) { s.config = v; }},

    {"trust-remote-code", "Pretrained", Flag, "", "Run the code in a pretrained model's own repository",
     [](S& s, V v) { s.trusts_remote_code = on(v); }},

    {"save", "Run", One, "FILE", "Keep the recording, which every other command reads", [](S& s, V v) { s.save = v; }},

    {"threads", "Debugging", One, "N", "The most threads to use; it changes no answer",
     [](S& s, V v) { s.threads = static_cast<std::size_t>(std::min<std::int64_t>(parse_count(v), INT32_MAX)); }},
    {"dump-after", "Debugging", One, "PASS", "Print the graph after a pass, in place of the report",
     [](S& s, V v) { s.dump_after = v; }},

    {"format", "Output", One, any<Format>(), "Default: text, or what --output's ending says",
     [](S& s, V v) { s.format = chosen<Format>(v); }},
    {"details", "Output", Flag, "", "Show all that the text report has, and not only one screen",
     [](S& s, V v) { s.shows_details = on(v); }},
    {"output", "Output", One, "FILE", "Write here, not to standard output", [](S& s, V v) { s.output = v; }},
};
// clang-format on

}  // namespace

std::span<const Option> all_options() { return kOptions; }

bool accepts(Command command, const Option& option) {
  if (command == Command::Completion) return false;
  if (option.group == "Debugging") return command == Command::Report;
  if (option.name == "details") return command == Command::Report || command == Command::Fit || command == Command::Run;
  if (option.group == "Output") return command != Command::Init;
  // A config must not be able to grant this, as it comes with the repository.
  if (option.group == "Pretrained") return command <= Command::Check;
  if (option.group == "Run") return command == Command::Run;
  switch (command) {
    case Command::Run:
      return option.group == "Devices" || one_of(option.name, {"batch", "resolution", "tokens"});
    case Command::Completion:
    case Command::Devices:
      return option.name == "device-file";
    case Command::Tensors:
      return one_of(option.group, {"Size", "Scenario", "Training"}) || option.name == "replicas";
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
  const auto option = std::ranges::find(kOptions, name, &Option::name);
  if (option == kOptions.end()) throw Error(fmt::format("`{}` is not an option", name), "upgrade onnx-mem");
  try {
    option->apply(settings, value);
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
  if (settings.recipe.serves && !settings.mode) settings.mode = Mode::Inference;
  if (settings.recipe.budget && !given("remat")) settings.recipe.remat = Remat::Auto;
  for (const auto& [ending, format] :
       {std::pair{".json", Format::Json}, {".md", Format::Markdown}, {".csv", Format::Csv}, {".html", Format::Html}}) {
    if (!given("format") && lowercase(settings.output).ends_with(ending)) settings.format = format;
  }
  return settings;
}

bool is_sweep(const Settings& settings) {
  return settings.batches.size() > 1 || settings.resolutions.size() > 1 || settings.lengths.size() > 1;
}

Settings single_size_settings(const OptionValues& options) {
  Settings settings = settings_from(options);
  if (is_sweep(settings))
    throw Error("this command takes one batch, one resolution and one length",
                "write a resolution as HEIGHTxWIDTH; lists are for `onnx-mem compare`");
  return settings;
}

}  // namespace onnx_mem
