#include "app/engine/adjustments.h"

#include <fmt/format.h>

#include <algorithm>

#include "app/engine/calibration.h"

namespace onnx_mem {
namespace {

bool has_bfloat16(const Device& device) { return std::ranges::count(device.lacks, "bf16") == 0; }

std::string keras_line(Setting changed, const std::string& value, const Device& device) {
  if (changed == setting::kPrecision) {
    const char* policy = value == "amp" ? "mixed_" : "";
    const bool is_bfloat16 = value == "bf16" || (value == "amp" && has_bfloat16(device));
    return fmt::format("keras.mixed_precision.set_global_policy(\"{}{}\")", policy,
                       is_bfloat16 ? "bfloat16" : "float16");
  }
  if (changed == setting::kBatch)
    return fmt::format("batch_size={}  # over all replicas", std::stoll(value) * device.replicas);
  if (changed == setting::kAccumulate)
    return fmt::format("keras.optimizers.Adam(gradient_accumulation_steps={})", value);
  if (changed == setting::kRemat) return "keras.remat(block)  # for the layers of each segment";
  if (changed == setting::kTrainable) return "layer.trainable = False  # for every layer but the last";
  return changed == setting::kOptimizer && value == "sgd" ? "keras.optimizers.SGD()" : "";
}

}  // namespace

Strings keras_code(const Adjustments& adjustments, const Device& device) {
  Strings lines;
  for (const auto& [changed, value, apply] : adjustments) lines.push_back(keras_line(changed, value, device));
  std::erase(lines, "");
  return lines;
}

Adjustment to(Precision precision) {
  return {setting::kPrecision, std::string(word_of(precision)),
          [=](Request& request) { request.precision = precision; }};
}
Adjustment to(Remat remat) {
  return {setting::kRemat, std::string(word_of(remat)), [=](Request& request) { request.recipe.remat = remat; }};
}
Adjustment to(Optimizer optimizer) {
  return {setting::kOptimizer, std::string(word_of(optimizer)),
          [=](Request& request) { request.recipe.training.step.optimizer = optimizer; }};
}
Adjustment to(Resolution size) {
  return {setting::kResolution, to_text(size.sides()), [=](Request& request) { request.size.resolution = size; }};
}
Adjustment to(const Device& device) {
  return {setting::kDevice, device.id, [=](Request& request) { request.devices = {device}; }};
}
Adjustment to_batch(std::int64_t batch) {
  return {setting::kBatch, std::to_string(batch), [=](Request& request) { request.size.batch = batch; }};
}
Adjustment to_accumulate(std::int64_t count) {
  return {setting::kAccumulate, std::to_string(count), [=](Request& request) { request.accumulate = count; }};
}
Adjustment to_train_only(const std::string& path) {
  return {setting::kTrainable, path, [=](Request& request) { request.recipe.add_group({path, true}); }};
}
Adjustment to_expand_segments() {
  return {setting::kExpandableSegments, "", [](Request& request) { request.environment.expandable_segments = true; }};
}

Adjustment to(ZeroGrad zero_grad) {
  return {setting::kZeroGrad, std::string(word_of(zero_grad)),
          [=](Request& request) { request.recipe.training.step.zero_grad = zero_grad; }};
}
Adjustment to(const Measurement& measurement) {
  return {setting::kCalibrate, to_text(measurement), [=](Request& request) { request.measurement = measurement; }};
}
Adjustment to(Base base) {
  return {setting::kBase, std::string(word_of(base)), [=](Request& request) { request.recipe.base = base; }};
}
Adjustment to(Shard shard) {
  return {setting::kShard, std::string(word_of(shard)),
          [=](Request& request) { request.recipe.training.parallel.shard = shard; }};
}
Adjustment to_tokens(std::int64_t tokens) {
  return {setting::kTokens, std::to_string(tokens), [=](Request& request) { request.size.tokens = tokens; }};
}
Adjustment to_adapters(std::int64_t rank) {
  return {setting::kLora, std::to_string(rank),
          [=](Request& request) { request.recipe.training.adapters.rank = rank; }};
}
Adjustment to_loss_chunks(std::int64_t count) {
  return {setting::kLossChunks, std::to_string(count),
          [=](Request& request) { request.recipe.training.loss_chunks = count; }};
}
Adjustment to_replicas(std::int64_t count) {
  return {setting::kReplicas, std::to_string(count),
          [=](Request& request) { request.devices.front().replicas = count; }};
}

}  // namespace onnx_mem
