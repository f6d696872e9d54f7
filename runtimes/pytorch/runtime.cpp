// Eager PyTorch on CUDA, with its caching allocator.
#include "runtimes/runtime.h"

#include <fmt/format.h>

#include <algorithm>

#include "runtimes/pytorch/allocator.h"
#include "runtimes/pytorch/attention.h"
#include "runtimes/pytorch/eager.h"
#include "runtimes/pytorch/launches.h"

namespace onnx_mem {
namespace {

// Judged: a replay that wastes less than this share is not tried again without room.
constexpr double kNegligibleWaste = 0.02;

// Judged from CPU Inductor's allocations and published GPU runs: how far a compiled step may pass the eager one.
double excess_of(std::optional<Compiled> compiled) {
  if (compiled == Compiled::CudaGraphs) return 0.45;
  return compiled == Compiled::Default ? 0.15 : 0;
}

class PyTorchDemand : public Demand {
 public:
  using Demand::Demand;

  Details details(const Graph& /*graph*/, int /*peak_step*/) override {
    const auto is_carried = [](const Buffer& buffer) {
      return buffer.role == Role::Gradient && buffer.begin == 0 && !buffer.resident;
    };
    const auto possible = std::ranges::find_if(workload().possible, is_carried);
    if (workload().is_whole_program) return {};
    if (possible != workload().possible.end()) return {.late_zero_grad = workload().peak_with({*possible}) - live()};
    Buffers early = workload().buffers;
    if (std::erase_if(early, is_carried) > 0) return {.late_zero_grad = live() - peak_of(early)};
    return {};
  }

 private:
  Requirement held(Bytes limit, const Environment& environment) override {
    Replay replay;
    if (environment.expandable_segments) {
      replay = replay_expandable(blocks(), workload().optimizer_step);
    } else if (with_room_ && with_room_->reserved <= limit) {
      replay = *with_room_;
    } else {
      replay = replay_pytorch(calls(), limit);
      if (!replay.met_limit) with_room_ = replay;
    }
    Bytes need = replay.pinned;
    // With room to spare, small tensors are placed in large cached segments. A smaller card would have released those.
    const bool wastes = need > scaled(live(), 1 + kNegligibleWaste);
    if (need <= limit && wastes && !environment.expandable_segments && !environment.takes_upper_bound) {
      if (!without_room_) without_room_ = replay_pytorch(calls(), 0).pinned;
      need = std::min(need, *without_room_);
    }
    const Bytes high = environment.expandable_segments ? with_margin(need) : with_bad_luck(need);
    return {least(), need, scaled(high, 1 + excess_of(environment.compiled)), std::max(replay.reserved, need)};
  }

  // cuDNN falls back to an algorithm without a workspace, so only tensors and scratch cannot be avoided.
  Bytes least() {
    if (!least_) least_ = workload().scratch.empty() ? live() : peak_of(blocks());
    return *least_;
  }

  // A small block that lives long, such as cuBLAS's workspace, can be placed in a large cached segment. That segment is
  // then never released, and is too small for the block that it was made for. It may have been a tensor's, or that of
  // a workspace, which cuDNN takes whenever there is room.
  Bytes with_bad_luck(Bytes need) {
    int steps = 0;
    for (const Buffer& buffer : blocks()) steps = std::max(steps, buffer.end);
    Bytes largest_freed = 0;
    for (const Buffer& buffer : blocks()) {
      // What a program is projected to keep stands for many small tensors.
      const bool is_freed = workload().is_whole_program ? buffer.end < steps && buffer.purpose != Purpose::Returned
                                                        : buffer.end - buffer.begin < steps;
      if (is_freed) largest_freed = std::max(largest_freed, buffer.bytes);
    }
    // Inference has few tensors at a time, and a workspace's segment still holds one of the two that it was made for.
    const Bytes workspace = workload().largest_workspace() / (workload().trains() ? 1 : 2);
    return std::max({with_margin(need), need + workspace, least() + largest_freed});
  }

  // All that the allocator is asked for.
  const Buffers& blocks() {
    if (workload().scratch.empty()) return workload().buffers;
    if (with_scratch_.empty()) {
      with_scratch_ = workload().buffers;
      with_scratch_.insert(with_scratch_.end(), workload().scratch.begin(), workload().scratch.end());
    }
    return with_scratch_;
  }

  const AllocatorCalls& calls() {
    if (!calls_) calls_ = allocator_calls(blocks(), workload().optimizer_step);
    calls_->repeats = !workload().is_whole_program;
    return *calls_;
  }

  Buffers with_scratch_;
  std::optional<AllocatorCalls> calls_;
  std::optional<Replay> with_room_;  // a replay that never met its limit
  std::optional<Bytes> without_room_;
  std::optional<Bytes> least_;
};

// The types that a call's operands may have once the recipe has been applied.
ShortList<DType> possible_types(const Graph& recovered, const Node& call, const Recipe& recipe) {
  const Precision precision = recipe.precision;
  ShortList<DType> types{DType::Float32, recipe.as_float16 ? DType::Float16 : recovered[call.inputs[0]].dtype};
  if (!is_unreduced(precision)) types.push_back(precision == Precision::Bf16 ? DType::BFloat16 : DType::Float16);
  if (call.hints && call.hints->region) types.push_back(*call.hints->region);
  return types;
}

Pass note_old_card(const Device& device) {
  const std::string statement = fmt::format(
      "current PyTorch does not run on {}: it needs compute capability {:.1f}, and the card has {:.1f}. The verdict is "
      "on memory alone, for an older build",
      device.id, kOldestCapabilityOfPyTorch, device.capability.value_or(0));
  return {"old-card", "any graph", "a fact, that current PyTorch does not run on the device",
          [statement](Graph& graph) { graph.facts.record(Basis::Evidence, statement); }};
}

class PyTorchRuntime : public Runtime {
 public:
  [[nodiscard]] const Capabilities& capabilities() const override {
    static constexpr Capabilities kCan{
        .name = "pytorch",
        .evidence = "tensors checked against PyTorch on the CPU, verdicts against published GPU runs",
        .runs_framework = true,
        .fragments = true,
        .judges_inference = true,
        .runs_large_models = true,
        .expands_segments = true,
        .is_timed = true};
    return kCan;
  }

  [[nodiscard]] Recipe adapted(Recipe recipe) const override {
    StepOptions& step = recipe.training.step;
    if (step.loop == Loop::Trainer && step.optimizer == Optimizer::AdamW) step.optimizer = Optimizer::FusedAdamW;
    return recipe;
  }

  [[nodiscard]] Passes pipeline(const Recipe& recipe, const Device& device,
                                const Environment& /*environment*/) const override {
    Passes passes = eager_passes(recipe, Cuda(device, recipe));
    if (device.predates_pytorch()) passes.insert(passes.begin(), note_old_card(device));
    return passes;
  }

  [[nodiscard]] bool treats_alike(const Graph& recovered, const Recipe& recipe, const Device& one,
                                  const Device& other) const override {
    // An old card's graph has a fact that names it.
    if (one.predates_pytorch() || other.predates_pytorch()) return one.id == other.id;
    if (one.fused_attention != other.fused_attention) return false;
    const Cuda first(one, recipe);
    const Cuda second(other, recipe);
    return std::ranges::all_of(recovered.nodes, [&](const Node& call) {
      return call.op != OpId::Attention ||
             std::ranges::all_of(possible_types(recovered, call, recipe), [&](DType dtype) {
               return choose_kernel(recovered, call, dtype, first).kernel ==
                      choose_kernel(recovered, call, dtype, second).kernel;
             });
    });
  }

  [[nodiscard]] std::optional<ShareOfTensor> scratch_of(const Graph& graph, const Node& node) const override {
    // The backward kernel first multiplies the gradient by the saved output (ATen/native/cuda/SoftMax.cu).
    if (node.op == OpId::Gradient && node.underlying == OpId::Softmax) return ShareOfTensor{node.inputs.back()};
    if (node.op == OpId::Softmax && node.attributes.integer(kFindsMaskedRows) != 0)
      return ShareOfTensor{node.outputs[0], ratio(bits_of(DType::Bool), bits_of(graph[node.outputs[0]].dtype))};
    return std::nullopt;
  }

  [[nodiscard]] std::optional<Launch> launch_of(const Graph& graph, const Node& node) const override {
    return eager_launch(graph, node);
  }

  [[nodiscard]] Fact caveat(const Recipe& /*recipe*/, const Environment& environment) const override {
    if (excess_of(environment.compiled) == 0) return {};
    return {Basis::Guess, fmt::format("torch.compile{} is not modelled: the figures are those of eager mode, and the "
                                      "high end is raised by {:.0f}%",
                                      environment.compiled == Compiled::CudaGraphs ? " with CUDA graphs" : "",
                                      100 * excess_of(environment.compiled))};
  }

  [[nodiscard]] std::unique_ptr<Demand> demand(Workload workload) const override {
    return std::make_unique<PyTorchDemand>(std::move(workload));
  }
};

// A recorded program is already what PyTorch ran, so only the allocator is left.
class ScriptRuntime : public PyTorchRuntime {
 public:
  [[nodiscard]] const Capabilities& capabilities() const override {
    static constexpr Capabilities kCan{
        .name = "pytorch",
        .evidence = "tensors checked against real runs of scripts on the CPU; none ran on a GPU",
        .runs_framework = true,
        .fragments = true,
        .expands_segments = true};
    return kCan;
  }

  [[nodiscard]] Passes pipeline(const Recipe& /*recipe*/, const Device& device,
                                const Environment& /*environment*/) const override {
    return device.predates_pytorch() ? Passes{note_old_card(device)} : Passes();
  }
};

}  // namespace

const Runtime& script_runtime() {
  static const ScriptRuntime kRuntime;
  return kRuntime;
}

const Runtime& pytorch_runtime() {
  static const PyTorchRuntime kRuntime;
  return kRuntime;
}

}  // namespace onnx_mem
