#include "app/engine/loading.h"

#include <fmt/format.h>

#include <algorithm>

namespace onnx_mem {
namespace {

bool runs_in_pytorch(const Request& request, const Device& device) {
  return !device.tpu && !device.cpu && request.recipe.deployment == Deployment() &&
         (request.runtime == nullptr || request.runtime->capabilities().runs_large_models);
}

// Why the weights are not kept as the config has packed them, or nothing if they are.
std::string why_unpacked(const Pretrained::Quantization& stored, const Recipe& recipe, const Request& request,
                         const Device& device) {
  if (recipe.base != Base::Native) return fmt::format("{} replaces it", setting::kBase);
  if (is_quantized(recipe.precision)) return fmt::format("{} replaces it", setting::kPrecision);
  if (!runs_in_pytorch(request, device)) return "only PyTorch on a GPU loads it";
  if (recipe.trains() && !stored.trains) return "transformers trains such a model only unpacked";
  if (device.capability.value_or(0) < stored.least_capability)
    return fmt::format("transformers unpacks it below compute capability {:.1f}", stored.least_capability);
  return "";
}

bool trains_every_weight(const Recipe& recipe, const Pretrained& model) {
  return recipe.trains() && recipe.training.adapters.rank == 0 && !model.has_adapters;
}

}  // namespace

Recipe as_loaded(Recipe recipe, const Request& request, const Device& device) {
  if (!request.pretrained) return recipe;
  const Pretrained& model = *request.pretrained;
  if (model.quantization && why_unpacked(*model.quantization, recipe, request, device).empty()) {
    recipe.packs_as_config = true;
    if (trains_every_weight(recipe, model)) recipe.training.adapters.rank = kUsualRank;
  }
  if (!runs_in_pytorch(request, device)) return recipe;
  const bool is_type_open = !request.precision || request.precision == Precision::Amp;
  recipe.as_float16 = is_type_open && request.native == Precision::Bf16 && recipe.base != Base::Bf16 &&
                      std::ranges::count(device.lacks, "bf16") > 0;
  // Updates of float16 weights underflow, so nobody trains them directly.
  const bool is_float16 = recipe.as_float16 || request.native == Precision::Fp16;
  if (is_float16 && !request.precision && trains_every_weight(recipe, model) && recipe.base == Base::Native)
    recipe.precision = Precision::Amp;
  return recipe;
}

void record_loading(const Scenario& scenario, Facts& facts) {
  const Request& request = scenario.request;
  const Recipe& recipe = scenario.recipe;
  if (!request.pretrained) return;
  if (recipe.as_float16) facts.record(Basis::Guess, "on a card without bfloat16, the model is loaded in float16");
  if (recipe.precision == Precision::Amp && !request.precision) {
    facts.record(Basis::Guess, fmt::format("a float16 model trains with float32 weights under autocast; {} fp16 if not",
                                           setting::kPrecision));
  }
  if (recipe.training.adapters.rank != request.recipe.training.adapters.rank && recipe.trains()) {
    facts.record(Basis::Guess,
                 fmt::format("a quantized model trains only with adapters; {} sets their rank", setting::kLora));
  }
  if (const auto& stored = request.pretrained->quantization; stored && !recipe.packs_as_config) {
    facts.record(Basis::Evidence, fmt::format("the config's quantization ({}) is not applied: {}", stored->method,
                                              why_unpacked(*stored, recipe, request, scenario.devices.front())));
  }
}

}  // namespace onnx_mem
