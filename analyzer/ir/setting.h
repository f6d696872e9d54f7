#pragma once

#include <string>
#include <string_view>

namespace onnx_mem {

// A part of a request that a remedy or an assumption points to. Messages take these as arguments, so that only
// format_as() knows how a user types one.
struct Setting {
  std::string_view name;
  bool operator==(const Setting&) const = default;
};

inline std::string format_as(Setting setting) { return "--" + std::string(setting.name); }

namespace setting {

constexpr Setting kAccumulate{"accumulate"};
constexpr Setting kActivations{"activations"};
constexpr Setting kAttention{"attention"};
constexpr Setting kAuxHeads{"aux-heads"};
constexpr Setting kBase{"base"};
constexpr Setting kBatch{"batch"};
constexpr Setting kBatches{"batches"};
constexpr Setting kBatchnorm{"batchnorm"};
constexpr Setting kBound{"bound"};
constexpr Setting kBoxes{"boxes"};
constexpr Setting kBudget{"budget"};
constexpr Setting kBuffers{"buffers"};
constexpr Setting kCache{"cache"};
constexpr Setting kCalibrate{"calibrate"};
constexpr Setting kCompiled{"compiled"};
constexpr Setting kContext{"context"};
constexpr Setting kDataset{"dataset"};
constexpr Setting kDatasetSamples{"dataset-samples"};
constexpr Setting kDevice{"device"};
constexpr Setting kDim{"dim"};
constexpr Setting kDropout{"dropout"};
constexpr Setting kExpandableSegments{"expandable-segments"};
constexpr Setting kFreeze{"freeze"};
constexpr Setting kInput{"input"};
constexpr Setting kKbit{"kbit"};
constexpr Setting kLoop{"loop"};
constexpr Setting kLora{"lora"};
constexpr Setting kLoraDropout{"lora-dropout"};
constexpr Setting kLoraTargets{"lora-targets"};
constexpr Setting kLoss{"loss"};
constexpr Setting kLossChunks{"loss-chunks"};
constexpr Setting kMemoryShare{"memory-share"};
constexpr Setting kMode{"mode"};
constexpr Setting kNoReuse{"no-reuse"};
constexpr Setting kNoWeightDecay{"no-weight-decay"};
constexpr Setting kOptimizer{"optimizer"};
constexpr Setting kPrecision{"precision"};
constexpr Setting kPyTorch{"pytorch"};
constexpr Setting kRemat{"remat"};
constexpr Setting kReorder{"reorder"};
constexpr Setting kReplicas{"replicas"};
constexpr Setting kResolution{"resolution"};
constexpr Setting kRuntime{"runtime"};
constexpr Setting kSave{"save"};
constexpr Setting kSession{"session"};
constexpr Setting kShape{"shape"};
constexpr Setting kShard{"shard"};
constexpr Setting kStrict{"strict"};
constexpr Setting kTask{"task"};
constexpr Setting kTokens{"tokens"};
constexpr Setting kTrainable{"trainable"};
constexpr Setting kValue{"value"};
constexpr Setting kZeroGrad{"zero-grad"};

}  // namespace setting
}  // namespace onnx_mem
