// From a step's buffers to what a device must have. docs/devices.md gives the source of each constant.
#include "devices/requirement.h"

#include <algorithm>
#include <array>
#include <bit>

#include "analyzer/memory/arena.h"

namespace onnx_mem {
namespace {

struct Range {
  Bytes low = 0;
  Bytes central = 0;
  Bytes high = 0;
};

// The CUDA context with lazy kernel loading, as seen on several cards, and with eager loading.
constexpr Range kContext{274 * kMiB, 512 * kMiB, 942 * kMiB};
// What torch.distributed adds to it.
constexpr Range kCollectives{kGiB, 1485 * kMiB, 2 * kGiB};
// The share by which the order of allocations, and code that the export does not show, may move the peak.
constexpr double kUnseen = 0.05;
// cuDNN falls back to a leaner algorithm when memory is short, so its workspace only widens the range.
constexpr double kMostWorkspace = 0.08;
// XLA's choice of layouts and fusions can be worse than the best one, which the central figure assumes.
constexpr double kXlaChoices = 1.2;
// The widest that the compiler's own recomputation is trusted to make the range.
constexpr double kWidestXlaRange = 4;
constexpr double kCalibratedSpread = 0.03;

Range context_of(const Device& device, const Environment& environment, bool training) {
  if (environment.context) return {*environment.context, *environment.context, *environment.context};
  if (device.tpu) return {};  // the runtime's reserve is already out of the capacity
  if (device.replicas == 1 || !training) return kContext;
  return {kContext.low + kCollectives.low, kContext.central + kCollectives.central, kContext.high + kCollectives.high};
}

Bytes resident_bytes(const Workload& workload) {
  Bytes total = 0;
  for (const Buffer& buffer : workload.buffers) total += buffer.resident ? buffer.bytes : 0;
  return total;
}

Bytes with_workspace(Bytes need, const Workload& workload) {
  return scaled(need, 1 + kUnseen) + std::min(workload.largest_convolution, scaled(need, kMostWorkspace));
}

Requirement under_graph(const Workload& workload, Bytes live) {
  const Bytes need = resident_bytes(workload) + pack(workload.buffers, 0).size;
  return {live, need, with_workspace(need, workload), need};
}

Requirement under_pytorch(const Workload& workload, Bytes live, Bytes limit, const Environment& environment) {
  const std::vector<Event> events = events_of(workload.buffers);
  const Replay replay = environment.expandable_segments
                            ? replay_expandable(workload.buffers, events, workload.optimizer_step)
                            : replay_pytorch(workload.buffers, events, workload.optimizer_step, limit);
  Bytes need = replay.pinned;
  // With room to spare, small tensors settle in large cached segments. A smaller card would have released those.
  if (need <= limit && !environment.expandable_segments && need > scaled(live, 1.02)) {
    need = std::min(need, replay_pytorch(workload.buffers, events, workload.optimizer_step, 0).pinned);
  }
  return {std::max(live, scaled(need, 1 - kMostWorkspace)), need, with_workspace(need, workload),
          std::max(replay.reserved, need)};
}

Requirement under_onnxruntime(const Workload& workload, Bytes live) {
  Bytes outside = resident_bytes(workload);
  for (const Buffer& input : std::span(workload.buffers).first(workload.input_count)) outside += input.bytes;
  const Bytes need = outside + onnxruntime_arena(workload).reserved;
  // From the second run on, it asks for all activations as one block, which needs a new region beside the old ones.
  const Bytes second_run =
      need + static_cast<Bytes>(std::bit_ceil(static_cast<std::uint64_t>(pack(workload.buffers, 0).size)));
  return {live, need, with_workspace(second_run, workload), need};
}

Requirement under_xla(const Workload& workload, Bytes live) {
  const Bytes high = scaled(live, kXlaChoices);
  const Bytes least = workload.rematerialized_peak > 0 ? workload.rematerialized_peak : scaled(live, 1 / kXlaChoices);
  return {std::clamp(least, scaled(high, 1 / kWidestXlaRange) + 1, std::max<Bytes>(live, 1)), live, high, live};
}

}  // namespace

Replay onnxruntime_arena(const Workload& workload) {
  const auto own = std::span(workload.buffers).subspan(workload.input_count);
  return replay_onnxruntime(own, events_of(own));
}

Verdict Requirement::verdict(Bytes capacity) const {
  if (high <= capacity) return Verdict::Fits;
  return low > capacity ? Verdict::No : Verdict::Tight;
}

Requirement requirement_of(const Workload& workload, const Device& device, const Environment& environment) {
  const bool training = workload.optimizer_step != INT32_MAX;
  Range fixed = context_of(device, environment, training);
  // The backward pass runs on a thread of its own, which has its own cuBLAS workspace.
  const Bytes blas = device.tpu ? 0 : device.blas_workspace * (training ? 2 : 1);
  fixed = {fixed.low + blas, fixed.central + blas, fixed.high + blas};
  const Bytes live = timeline_of(workload.buffers).peak();
  Requirement need;
  switch (workload.runtime) {
    case Runtime::Graph:
      need = under_graph(workload, live);
      break;
    case Runtime::OnnxRuntime:
      need = under_onnxruntime(workload, live);
      break;
    case Runtime::PyTorch:
      need = under_pytorch(workload, live, device.capacity - fixed.central, environment);
      break;
    case Runtime::Xla:
      need = under_xla(workload, live);
      break;
  }
  if (environment.calibration) {
    const Bytes central = std::max(scaled(need.central, *environment.calibration), need.low);
    need = {scaled(central, 1 - kCalibratedSpread), central, scaled(central, 1 + kCalibratedSpread),
            scaled(need.reserved, *environment.calibration)};
    fixed.low = fixed.high = fixed.central;
  }
  return {need.low + fixed.low, need.central + fixed.central, need.high + fixed.high, need.reserved + fixed.central,
          fixed.central};
}

std::string_view name_of(Runtime runtime) {
  return std::array{"graph", "onnxruntime", "pytorch", "xla"}[static_cast<std::size_t>(runtime)];
}
std::string_view name_of(Verdict verdict) {
  return std::array{"fits", "tight", "no"}[static_cast<std::size_t>(verdict)];
}

std::string_view evidence_for(Runtime runtime) {
  return std::array{
      "an ideal planner's arena plus the context; a real runtime may need more",
      "checked against ONNX Runtime's CPU arena, not against a GPU",
      "tensors checked against PyTorch on the CPU, verdicts against published GPU runs",
      "an estimate from XLA's padding rules and a few published TPU runs",
  }[static_cast<std::size_t>(runtime)];
}

}  // namespace onnx_mem
