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

Requirement of_arena(Bytes need, const Workload& workload, Bytes live) {
  return {live, need, with_workspace(need, workload), need};
}

Requirement under_xla(const Workload& workload, Bytes live) {
  const Bytes high = scaled(live, kXlaChoices);
  const Bytes least = workload.rematerialized_peak > 0 ? workload.rematerialized_peak : scaled(live, 1 / kXlaChoices);
  return {std::clamp(least, scaled(high, 1 / kWidestXlaRange) + 1, std::max<Bytes>(live, 1)), live, high, live};
}

// What the device holds besides the workload.
Range overhead_of(const Workload& workload, const Device& device, const Environment& environment) {
  const bool training = workload.optimizer_step != INT32_MAX;
  const Range context = context_of(device, environment, training);
  // The backward pass runs on a thread of its own, which has its own cuBLAS workspace.
  const Bytes blas = device.tpu ? 0 : device.blas_workspace * (training ? 2 : 1);
  return {context.low + blas, context.central + blas, context.high + blas};
}

Requirement in_all(Requirement need, Range overhead, const Environment& environment) {
  if (environment.calibration) {
    const Bytes central = std::max(scaled(need.central, *environment.calibration), need.low);
    need = {scaled(central, 1 - kCalibratedSpread), central, scaled(central, 1 + kCalibratedSpread),
            scaled(need.reserved, *environment.calibration)};
    overhead.low = overhead.high = overhead.central;
  }
  return {need.low + overhead.low, need.central + overhead.central, need.high + overhead.high,
          need.reserved + overhead.central, overhead.central};
}

}  // namespace

Verdict Requirement::verdict(Bytes capacity) const {
  if (high <= capacity) return Verdict::Fits;
  return low > capacity ? Verdict::No : Verdict::Tight;
}

Bytes Demand::packed() {
  if (!packed_) packed_ = pack(workload_.buffers, 0).size;
  return *packed_;
}

const Replay& Demand::onnxruntime_arena() {
  const auto own = std::span(workload_.buffers).subspan(workload_.input_count);
  if (!onnxruntime_arena_) onnxruntime_arena_ = replay_onnxruntime(own, events_of(own));
  return *onnxruntime_arena_;
}

Requirement Demand::under_onnxruntime() {
  Bytes outside = resident_bytes(workload_);
  for (const Buffer& input : std::span(workload_.buffers).first(workload_.input_count)) outside += input.bytes;
  const Bytes need = outside + onnxruntime_arena().reserved;
  // From the second run on, it asks for all activations as one block, which needs a new region beside the old ones.
  const Bytes second_run = need + static_cast<Bytes>(std::bit_ceil(static_cast<std::uint64_t>(packed())));
  return {live_, need, with_workspace(second_run, workload_), need};
}

Requirement Demand::under_pytorch(Bytes limit, bool expandable_segments) {
  const Buffers& buffers = workload_.buffers;
  const std::vector<Event> events = events_of(buffers);
  Replay replay;
  if (expandable_segments) {
    replay = replay_expandable(buffers, events, workload_.optimizer_step);
  } else if (with_room_ && with_room_->reserved <= limit) {
    replay = *with_room_;
  } else {
    replay = replay_pytorch(buffers, events, workload_.optimizer_step, limit);
    if (!replay.met_limit) with_room_ = replay;
  }
  Bytes need = replay.pinned;
  // With room to spare, small tensors settle in large cached segments. A smaller card would have released those.
  if (need <= limit && !expandable_segments && need > scaled(live_, 1.02)) {
    if (!without_room_) without_room_ = replay_pytorch(buffers, events, workload_.optimizer_step, 0).pinned;
    need = std::min(need, *without_room_);
  }
  return {std::max(live_, scaled(need, 1 - kMostWorkspace)), need, with_workspace(need, workload_),
          std::max(replay.reserved, need)};
}

Requirement Demand::on(const Device& device, const Environment& environment) {
  const Range overhead = overhead_of(workload_, device, environment);
  Requirement need;
  switch (workload_.runtime) {
    case Runtime::Graph:
      need = of_arena(resident_bytes(workload_) + packed(), workload_, live_);
      break;
    case Runtime::OnnxRuntime:
      need = under_onnxruntime();
      break;
    case Runtime::PyTorch:
      need = under_pytorch(device.capacity - overhead.central, environment.expandable_segments);
      break;
    case Runtime::Xla:
      need = under_xla(workload_, live_);
      break;
  }
  return in_all(need, overhead, environment);
}

Requirement Demand::at_least(const Device& device, const Environment& environment) const {
  return in_all(workload_.runtime == Runtime::Xla ? under_xla(workload_, live_) : of_arena(live_, workload_, live_),
                overhead_of(workload_, device, environment), environment);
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
