#include "app/engine/trainer_recipe.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "analyzer/ir/text.h"
#include "passes/base.h"

namespace onnx_mem {
namespace {

// That leaves room for the indent of a report.
constexpr std::size_t kLineWidth = 88;

void add_call(Strings& lines, const std::string& opening, const Strings& arguments, std::string_view closing = ")") {
  lines.push_back(opening);
  for (const std::string& argument : arguments) {
    const bool is_first = &argument == &arguments.front();
    const std::string piece = fmt::format("{}{}", argument, &argument == &arguments.back() ? closing : ",");
    if (lines.back().size() + 1 + piece.size() > kLineWidth) {
      lines.push_back("    " + piece);
    } else {
      lines.back() += (is_first ? "" : " ") + piece;
    }
  }
}

bool trains_adapters(const Scenario& scenario) {
  const auto& model = scenario.request.pretrained;
  return scenario.recipe.training.adapters.rank > 0 || (model && model->has_adapters);
}

// The type that from_pretrained is given.
Precision loaded_type(const Scenario& scenario) {
  const Recipe& recipe = scenario.recipe;
  const Precision asked = precision_beside(recipe.base, recipe.precision);
  if (asked != Precision::Native && asked != Precision::Amp) return asked;
  if (asked == Precision::Amp && !trains_adapters(scenario)) return Precision::Fp32;
  if (const Precision base = precision_beside(recipe.base, Precision::Native); base != Precision::Native) return base;
  return recipe.as_float16 ? Precision::Fp16 : scenario.request.native;
}

// Autocast computes in the type of a 16-bit base, since any other would need a copy of it.
bool computes_in_bfloat16(const Scenario& scenario) {
  const Precision loaded = loaded_type(scenario);
  return loaded == Precision::Bf16 ||
         (loaded != Precision::Fp16 && std::ranges::count(scenario.devices.front().lacks, "bf16") == 0);
}

std::string_view dtype_name(Precision precision) {
  if (precision == Precision::Bf16) return "bfloat16";
  return precision == Precision::Fp16 ? "float16" : "float32";
}

std::string loader_of(const Scenario& scenario) {
  return scenario.request.pretrained ? scenario.request.pretrained->loader : "AutoModelForCausalLM";
}

void load_model(const Scenario& scenario, Strings& lines) {
  const Recipe& recipe = scenario.recipe;
  const auto& model = scenario.request.pretrained;
  const std::string_view loaded = dtype_name(loaded_type(scenario));
  Strings arguments{"name", fmt::format(R"(dtype="{}")", loaded)};
  if (recipe.base == Base::Nf4) {
    const std::string_view half = computes_in_bfloat16(scenario) ? "bfloat16" : "float16";
    Strings packing{"load_in_4bit=True", R"(bnb_4bit_quant_type="nf4")",
                    fmt::format(R"(bnb_4bit_compute_dtype="{}")", recipe.precision == Precision::Amp ? half : loaded)};
    // FSDP shards only floating-point tensors.
    if (recipe.training.parallel.shard == Shard::Fsdp)
      packing.push_back(fmt::format(R"(bnb_4bit_quant_storage="{}")", loaded));
    add_call(lines, "packed = BitsAndBytesConfig(", packing);
  }
  if (recipe.base == Base::Int8) lines.emplace_back("packed = BitsAndBytesConfig(load_in_8bit=True)");
  if (recipe.base == Base::Nf4 || recipe.base == Base::Int8) arguments.emplace_back("quantization_config=packed");
  if (model && model->has_adapters) arguments.emplace_back("is_trainable=True");
  add_call(lines, fmt::format("model = {}.from_pretrained(", loader_of(scenario)), arguments);
  if (!recipe.has_packed_base()) return;
  lines.emplace_back(recipe.training.kbit == Kbit::Prepared
                         ? "model = prepare_model_for_kbit_training(model)"
                         : "# Do not call prepare_model_for_kbit_training: it makes the embeddings float32.");
}

void choose_trained(const Training& training, Strings& lines) {
  if (training.adapters.rank > 0) {
    const Strings& targets = training.adapters.targets;
    // fmt's escapes are valid in Python's string literals too.
    add_call(lines, "model = get_peft_model(model, LoraConfig(",
             {fmt::format("r={}", training.adapters.rank),
              fmt::format("lora_dropout={}",
                          training.adapter_dropout > 0 ? fmt::to_string(training.adapter_dropout.value_or(0)) : "0.0"),
              "target_modules=" + (targets.empty() ? R"("all-linear")" : fmt::format("{}", targets))},
             "))");
  }
  if (!training.groups.empty()) lines.emplace_back("# Freeze the same parameters as before.");
}

// For the names that `code` calls.
Strings imports_of(const Strings& code, const std::string& loader) {
  const std::string text = fmt::format("{}", fmt::join(code, "\n"));
  Strings of_peft{"LoraConfig", "get_peft_model", "prepare_model_for_kbit_training"};
  Strings of_transformers{"BitsAndBytesConfig", "TrainingArguments"};
  Strings lines;
  for (const auto& [library, names] : {std::pair{"peft", &of_peft}, {"transformers", &of_transformers}}) {
    std::erase_if(*names, [&](const std::string& name) { return !contains(text, name + "("); });
    if (loader.starts_with("AutoPeft") == (names == &of_peft)) names->insert(names->begin(), loader);
    if (!names->empty()) lines.push_back(fmt::format("from {} import {}", library, fmt::join(*names, ", ")));
  }
  return lines;
}

std::string_view optimizer_name(Optimizer optimizer) {
  if (optimizer == Optimizer::Adam8Bit || optimizer == Optimizer::Adam8BitAll) return "adamw_bnb_8bit";
  if (optimizer == Optimizer::Sgd || optimizer == Optimizer::Momentum) return "sgd";
  if (optimizer == Optimizer::RmsProp) return "rmsprop";
  if (optimizer == Optimizer::Adafactor) return "adafactor";
  return optimizer == Optimizer::Adam ? "adamw_torch" : "";
}

Strings training_arguments(const Scenario& scenario, std::int64_t batch) {
  const Recipe& recipe = scenario.recipe;
  // Evaluation's batch is 8 unless it is set, whatever the training batch is.
  Strings arguments{fmt::format("per_device_train_batch_size={}", batch),
                    fmt::format("per_device_eval_batch_size={}", batch)};
  if (scenario.request.accumulate > 1)
    arguments.push_back(fmt::format("gradient_accumulation_steps={}", scenario.request.accumulate));
  if (recipe.remat != Remat::None) arguments.emplace_back("gradient_checkpointing=True");
  if (recipe.precision == Precision::Amp)
    arguments.emplace_back(computes_in_bfloat16(scenario) ? "bf16=True" : "fp16=True");
  if (const std::string_view name = optimizer_name(recipe.training.step.optimizer); !name.empty())
    arguments.push_back(fmt::format(R"(optim="{}")", name));
  if (recipe.training.loss_chunks > 1 && scenario.request.pretrained && scenario.request.pretrained->takes_liger)
    arguments.emplace_back("use_liger_kernel=True");
  return arguments;
}

}  // namespace

Adjustments settled_by_recipe(const Scenario& scenario) {
  const Training& training = scenario.recipe.training;
  Adjustments settled;
  if (training.adapters.rank > 0 && !training.adapter_dropout) {
    settled.push_back(
        {setting::kLoraDropout, "0", [](Request& request) { request.recipe.training.adapter_dropout = 0; }});
  }
  if (scenario.recipe.has_packed_base() && training.kbit == Kbit::Auto)
    settled.push_back({setting::kKbit, "plain", [](Request& request) { request.recipe.training.kbit = Kbit::Plain; }});
  if (training.step.loop != Loop::Trainer) {
    settled.push_back(
        {setting::kLoop, "trainer", [](Request& request) { request.recipe.training.step.loop = Loop::Trainer; }});
  }
  return settled;
}

Strings trainer_recipe(const Scenario& scenario, std::int64_t batch, std::optional<std::int64_t> tokens) {
  const Training& training = scenario.recipe.training;
  Strings lines;
  load_model(scenario, lines);
  choose_trained(training, lines);
  add_call(lines, "args = TrainingArguments(", training_arguments(scenario, batch));
  if (tokens) lines.push_back(fmt::format("max_length = {}  # truncate to this when you tokenize", *tokens));
  Strings head = imports_of(lines, loader_of(scenario));
  if (training.parallel.shard == Shard::Fsdp) {
    // Without the policy, the whole model is one unit and is gathered at once.
    head.insert(head.begin(),
                {fmt::format("# Start with: accelerate launch --num_processes {} --use_fsdp --fsdp_version 2 \\",
                             training.parallel.replicas),
                 "#     --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP train.py"});
  }
  lines.insert(lines.begin(), head.begin(), head.end());
  return lines;
}

}  // namespace onnx_mem
