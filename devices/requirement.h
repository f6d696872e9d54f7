#pragma once

#include <optional>
#include <string_view>

#include "devices/allocators.h"
#include "devices/catalogue.h"

namespace onnx_mem {

enum class Runtime : std::uint8_t { Graph, OnnxRuntime, PyTorch, Xla };
enum class Verdict : std::uint8_t { Fits, Tight, No };

// One step at one batch size.
struct Workload {
  Runtime runtime = Runtime::Graph;
  Buffers buffers;
  std::size_t input_count = 0;     // the first buffers are the graph's inputs
  int optimizer_step = INT32_MAX;  // none in inference
  Bytes largest_convolution = 0;   // its input and its output
  Bytes rematerialized_peak = 0;   // XLA: the peak if its compiler recomputes all that it can
};

struct Environment {
  std::optional<Bytes> context;
  bool expandable_segments = false;
  std::optional<double> calibration;  // a measured peak over the predicted one, both without the context
};

struct Requirement {
  Bytes low = 0;
  Bytes central = 0;
  Bytes high = 0;
  Bytes reserved = 0;  // what the whole device would read, caches included
  Bytes context = 0;

  [[nodiscard]] Verdict verdict(Bytes capacity) const;
};

Requirement requirement_of(const Workload& workload, const Device& device, const Environment& environment);
Replay onnxruntime_arena(const Workload& workload);

std::string_view name_of(Runtime runtime);
std::string_view name_of(Verdict verdict);
std::string_view evidence_for(Runtime runtime);

}  // namespace onnx_mem
