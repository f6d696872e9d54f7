#pragma once

#include <filesystem>
#include <map>

#include "app/analysis/result.h"

namespace onnx_mem {

struct Recorded {
  Bytes peak = 0;
  std::map<std::string, Bytes> by_module;
};

// The peaks that were last accepted: by model path, then by scenario.
using Baseline = std::map<std::string, std::map<std::string, Recorded>>;

constexpr std::string_view kBaselineName = "onnx-mem-baseline.json";

// All that the user asked for, and nothing of the model: a model that changes stays comparable with itself.
std::string scenario_key(const Scenario& scenario);
Recorded record_of(const Result& result);
std::optional<Baseline> read_baseline(const std::filesystem::path& file);  // nothing if there is no such file
std::string baseline_json(const Baseline& baseline);

}  // namespace onnx_mem
