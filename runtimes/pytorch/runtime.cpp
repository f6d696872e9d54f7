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

// The groups that have a block which is freed during the step.
struct FreedGroups {
  explicit FreedGroups(const Schedule& schedule) : is_freed(schedule.allocations().groups.size()) {
    const Allocations& all = schedule.allocations();
    int steps = 0;
    for (const Allocations::Block& block : all.blocks) steps = std::max(steps, is_allocated(block.use) ? block.end : 0);
    for (const Allocations::Block& block : all.blocks) {
      // What a program is projected to keep stands for many small tensors.
      const bool dies = all.is_whole_program ? block.end < steps && block.purpose != Purpose::Returned
                                             : block.end - block.begin < steps;
      if (dies && is_allocated(block.use)) is_freed[block.group] = true;
    }
  }

  std::vector<bool> is_freed;
};

class PyTorchDemand : public Demand {
 public:
  using Demand::Demand;

  Details details(const Graph& /*graph*/, int /*peak_step*/) override {
    const auto is_carried = [](const Buffer& buffer) {
      return buffer.role == Role::Gradient && buffer.begin == 0 && !buffer.resident;
    };
    if (workload().allocations().is_whole_program || !workload().allocations().trains()) return {};
    Buffers buffers = workload().buffers();
    const Buffers possible = workload().buffers(Use::Possible);
    if (const auto late = std::ranges::find_if(possible, is_carried); late != possible.end()) {
      buffers.push_back(*late);
      return {.late_zero_grad = peak_of(buffers) - live()};
    }
    if (std::erase_if(buffers, is_carried) > 0) return {.late_zero_grad = live() - peak_of(buffers)};
    return {};
  }

 private:
  Requirement held(const Device& /*device*/, Bytes limit, const Environment& environment) override {
    const Replay replay = environment.expandable_segments ? expandable() : under(limit);
    Bytes need = replay.pinned;
    // With room to spare, small tensors are placed in large cached segments. A smaller card would have released those.
    const bool wastes = need > scaled(live(), 1 + kNegligibleWaste);
    if (need <= limit && wastes && !environment.expandable_segments && !environment.takes_upper_bound) {
      if (!without_room_) without_room_ = replay_pytorch(workload(), 0).pinned;
      need = std::min(need, *without_room_);
    }
    return {least(), need, high_end(need, environment), std::max(replay.reserved, need)};
  }

  [[nodiscard]] Requirement least_held(const Environment& environment) const override {
    return {live(), live(), high_end(least(), environment), live()};
  }

  Replay expandable() {
    if (!expandable_) expandable_ = replay_expandable(workload());
    return *expandable_;
  }

  Replay under(Bytes limit) {
    if (with_room_ && with_room_->reserved <= limit) return *with_room_;
    if (!last_ || last_->first != limit) last_ = {limit, replay_pytorch(workload(), limit)};
    if (!last_->second.met_limit) with_room_ = last_->second;
    return last_->second;
  }

  // cuDNN falls back to an algorithm without a workspace, so only tensors and scratch cannot be avoided.
  [[nodiscard]] Bytes least() const { return workload().peaks.with_scratch; }

  [[nodiscard]] Bytes high_end(Bytes need, const Environment& environment) const {
    const Bytes eager = environment.expandable_segments ? with_margin(need) : with_bad_luck(need);
    return scaled(eager, 1 + excess_of(environment.compiled));
  }

  // A small block that lives long, such as cuBLAS's workspace, can be placed in a large cached segment. That segment is
  // then never released, and is too small for the block that it was made for. It may have been a tensor's, or that of
  // a workspace, which cuDNN takes whenever there is room.
  [[nodiscard]] Bytes with_bad_luck(Bytes need) const {
    const std::vector<bool>& is_freed = workload().schedule->as<FreedGroups>().is_freed;
    Bytes largest_freed = 0;
    for (std::size_t group = 0; group < is_freed.size(); ++group) {
      if (is_freed[group]) largest_freed = std::max(largest_freed, workload().sizes[group]);
    }
    // Inference has few tensors at a time, and a workspace's segment still holds one of the two that it was made for.
    const Bytes workspace = workload().peaks.largest_workspace / (workload().allocations().trains() ? 1 : 2);
    return std::max({with_margin(need), need + workspace, least() + largest_freed});
  }

  std::optional<Replay> expandable_;
  std::optional<std::pair<Bytes, Replay>> last_;  // with its limit
  std::optional<Replay> with_room_;               // a replay that never met its limit
  std::optional<Bytes> without_room_;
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
