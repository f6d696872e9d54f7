#pragma once

#include <set>

#include "app/engine/adjustments.h"
#include "app/engine/result.h"

namespace onnx_mem {

// What advice may change.
enum class Lever : std::uint8_t { Batch, ImageSize, Types, Plans, State, Freeze, Hardware, Tokens, Adapters, Sharding };
template <>
inline constexpr auto kWords<Lever> = std::to_array<Word<Lever>>({{Lever::Batch, "batch"},
                                                                  {Lever::ImageSize, "resolution"},
                                                                  {Lever::Types, "precision"},
                                                                  {Lever::Plans, "remat"},
                                                                  {Lever::State, "optimizer"},
                                                                  {Lever::Freeze, "freeze"},
                                                                  {Lever::Hardware, "device"},
                                                                  {Lever::Tokens, "tokens"},
                                                                  {Lever::Adapters, "lora"},
                                                                  {Lever::Sharding, "shard"}});

// What a change does besides saving memory and costing time.
enum class Consequence : std::uint8_t { SameResult, OtherResult, OtherHardware };
template <>
inline constexpr auto kWords<Consequence> =
    std::to_array<Word<Consequence>>({{Consequence::SameResult, "same result"},
                                      {Consequence::OtherResult, "other result"},
                                      {Consequence::OtherHardware, "other hardware"}});

struct Remedy {
  Adjustments adjustments;
  std::string description;
  std::string cost;
  Strings code;  // the same in the user's framework
  Bytes peak = 0;
  Bytes required = 0;
  Verdict verdict = Verdict::No;
  Consequence effect = Consequence::SameResult;
  std::optional<double> time_ratio;  // for each sample, over the time of the job as it was asked
};

struct Advice {
  Result result;                             // as asked
  std::optional<Resolution> max_resolution;  // with the verdict "fits", at this batch
  std::optional<std::int64_t> max_tokens;
  std::vector<Remedy> remedies;  // those that fit, then those that are tight; by their effect, and the quickest first

  [[nodiscard]] bool fits() const { return result.devices.front().verdict == Verdict::Fits; }
  [[nodiscard]] bool can_fit() const {
    return fits() || (!remedies.empty() && remedies.front().verdict == Verdict::Fits);
  }
};

struct Latitude {
  std::set<Lever> held;
  std::vector<Device> other_devices;
};

}  // namespace onnx_mem
