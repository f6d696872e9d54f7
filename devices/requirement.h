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

// What a workload needs of any device. The replays and packings that do not depend on the device are done once.
class Demand {
 public:
  explicit Demand(Workload workload) : workload_(std::move(workload)), live_(peak_of(workload_.buffers)) {}

  [[nodiscard]] const Workload& workload() const { return workload_; }
  [[nodiscard]] Bytes live() const { return live_; }  // the most bytes alive at once
  const Replay& onnxruntime_arena();

  Requirement on(const Device& device, const Environment& environment);
  // The same for an allocator that wastes nothing. It is quick, and its central and high end are never above those of
  // on().
  [[nodiscard]] Requirement at_least(const Device& device, const Environment& environment) const;

 private:
  Bytes packed();
  Requirement under_onnxruntime();
  Requirement under_pytorch(Bytes limit, bool expandable_segments);

  Workload workload_;
  Bytes live_;
  std::optional<Bytes> packed_;
  std::optional<Replay> onnxruntime_arena_;
  std::optional<Replay> with_room_;  // PyTorch's allocator, where it never met its limit
  std::optional<Bytes> without_room_;
};

std::string_view name_of(Runtime runtime);
std::string_view name_of(Verdict verdict);
std::string_view evidence_for(Runtime runtime);

}  // namespace onnx_mem
