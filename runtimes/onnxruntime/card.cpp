// CUDA's provider has the arena and the memory pattern of the CPU's, which were measured. The rest follows its source.
#include <algorithm>

#include "runtimes/onnxruntime/arena.h"
#include "runtimes/onnxruntime/demands.h"
#include "runtimes/onnxruntime/session.h"

namespace onnx_mem::ort {
namespace {

constexpr std::int64_t kMostIndexed = INT32_MAX;  // CUDA_LONG
// Judged: what cuDNN takes beside the tensors where it has no layouts to convert.
constexpr double kPlainWorkspace = 0.08;

// The calls of a run with no more than its tensors, or with the blocks of one other use.
template <Use Added>
struct CardCalls : RunCalls {
  explicit CardCalls(const Schedule& schedule) : RunCalls(blocks_of(schedule.allocations())) {
    const Allocations& allocations = schedule.allocations();
    const std::span blocks(allocations.blocks);
    for (const Allocations::Block& block : blocks.subspan(allocations.input_count)) {
      if (block.resident) kept.push_back(block.group);
    }
    for (const Allocations::Block& input : blocks.first(allocations.input_count)) kept.push_back(input.group);
  }

  static std::vector<Allocations::Block> blocks_of(const Allocations& allocations) {
    const std::vector<bool>& precedes_result = session_of(allocations.particulars).precedes_result;
    std::vector<Allocations::Block> early;
    std::vector<Allocations::Block> others;
    std::size_t scratch_count = 0;
    for (Allocations::Block block : std::span(allocations.blocks).subspan(allocations.input_count)) {
      if (block.resident || (block.use != Use::Certain && block.use != Added)) continue;
      if (block.use != Use::Certain) block.purpose = Purpose::Scratch;
      (block.use == Use::Scratch && precedes_result[scratch_count++] ? early : others).push_back(block);
    }
    others.insert(others.begin(), early.begin(), early.end());
    return others;
  }

  std::vector<int> kept;  // the group of each weight and input. These are taken before the first run
};

// One way in which a session's memory may come to lie in the arena.
class Placement {
 public:
  // The `kept` blocks lie in the arena, or else outside it.
  Placement(const RunCalls& calls, std::span<const int> kept, bool holds_kept, const Workload& workload,
            std::optional<Bytes> pattern)
      : calls_(&calls),
        loaded_(holds_kept ? kept : std::span<const int>()),
        sizes_(&workload.sizes),
        pattern_(pattern),
        grows_exactly_(session_of(workload.allocations().particulars).deployment.arena == Deployment::Arena::Exact) {
    for (const int group : kept.subspan(loaded_.size())) outside_ += workload.sizes[group];
    BfcArena arena(grows_exactly_);
    Runs runs(calls, *sizes_, pattern_);
    load(arena);
    runs.first(arena);
    first_run_ = {arena.most_in_use(), arena.reserved(), arena.reserved()};
    least_ = outside_ + arena.least_limit();
    after_first_ = std::make_unique<const BfcArena>(arena);
    runs.next(arena);
    unlimited_ = outside_ + arena.reserved();
  }

  [[nodiscard]] const Replay& first_run() const { return first_run_; }
  [[nodiscard]] Bytes unlimited() const { return unlimited_; }

  void drop_arena() { after_first_.reset(); }  // which only saves time, and is large

  // What the runs need. It is above the limit if they fail there, as they may when the pattern takes the last room.
  [[nodiscard]] Bytes need_under(Bytes limit) const {
    if (unlimited_ <= limit || outside_ >= limit) return least_;
    // A first run that stays under the limit does not feel it.
    const bool is_known = after_first_ && after_first_->reserved() <= limit - outside_;
    BfcArena arena = is_known ? *after_first_ : BfcArena(grows_exactly_);
    arena.set_limit(limit - outside_);
    Runs runs(*calls_, *sizes_, pattern_);
    if (!is_known && (!load(arena) || !runs.first(arena))) return std::max(least_, limit + 1);
    // A smaller last region may send tensors to earlier ones, which then hold more than they do without a limit.
    const Bytes need = std::min(least_, outside_ + arena.least_limit());
    return runs.next(arena) ? need : std::max(least_, limit + 1);
  }

 private:
  bool load(BfcArena& arena) const {
    return std::ranges::all_of(loaded_, [&](int group) { return arena.take((*sizes_)[group]).has_value(); });
  }

  const RunCalls* calls_;
  std::span<const int> loaded_;
  const Sizes* sizes_;
  std::optional<Bytes> pattern_;
  bool grows_exactly_;
  Bytes outside_ = 0;
  std::unique_ptr<const BfcArena> after_first_;
  Replay first_run_;
  Bytes least_ = 0;
  Bytes unlimited_ = 0;
};

class CardDemand : public Demand {
 public:
  explicit CardDemand(Workload given)
      : Demand(std::move(given)), session_(&session_of(workload().allocations().particulars)) {}

  Details details(const Graph& /*graph*/, int /*peak_step*/) override { return {.arena = made(usual_).first_run()}; }
  [[nodiscard]] bool can_index() const override { return workload().most_elements <= kMostIndexed; }

 private:
  [[nodiscard]] Requirement least_held(const Environment& /*environment*/) const override {
    return {live(), live(), with_margin(live()), live()};
  }

  Requirement held(const Device& device, Bytes limit, const Environment& /*environment*/) override {
    const Bytes need = made(usual_).need_under(limit);
    // Weights and inputs lie in the arena unless a session is told otherwise. The order of the weights is that of a
    // hash table, so the usual figure leaves out how they fit, and the range tries the file's order.
    const Placement& shared = made(shared_, true);
    // For the tensor cores, cuDNN copies a convolution's tensors into another layout. ONNX Runtime builds one plan for
    // a convolution, and has no leaner one to fall back on.
    const bool has_copies = (provider_of(device) == Provider::CudaSinceAmpere || session_->has_half_convolutions) &&
                            workload().schedule->has(Use::Workspace);
    const auto workspace_beside = [&](Bytes size) {
      const Bytes share = scaled(std::max<Bytes>(size - workload().peaks.resident, 0), kPlainWorkspace);
      return has_copies ? 0 : std::min(workload().peaks.largest_workspace, share);
    };
    // The runs must succeed with all of the limit, and with what the margin and the workspace leave of it.
    const Bytes room = scaled(limit, ratio(limit, with_margin(limit))) - workspace_beside(limit);
    const auto sure_need = [&](const Placement& placement, Bytes with_all) {
      return with_all > room && with_all <= limit ? placement.need_under(room) : with_all;
    };
    Bytes most = sure_need(made(usual_), need);
    const auto cover = [&](const Placement& placement) {
      most = std::max(most, sure_need(placement, placement.need_under(limit)));
    };
    cover(shared);
    if (workload().schedule->has(Use::Scratch)) cover(made<Use::Scratch>(with_scratch_));
    if (has_copies) cover(made<Use::Workspace>(with_workspaces_));
    most = std::max(with_margin(most + workspace_beside(most)), need);
    for (std::optional<Placement>* placement : {&usual_, &shared_, &with_scratch_, &with_workspaces_}) {
      if (*placement) (*placement)->drop_arena();
    }
    return {live(), need, most, std::clamp(shared.unlimited(), need, std::max(limit, need))};
  }

  template <Use Added = Use::Certain>
  const Placement& made(std::optional<Placement>& placement, bool holds_weights = false) {
    if (placement) return *placement;
    const auto& calls = workload().schedule->as<CardCalls<Added>>();
    if (session_->deployment.memory_pattern && !pattern_) pattern_ = pattern_bytes(calls, workload().sizes);
    return placement.emplace(calls, calls.kept, holds_weights, workload(), pattern_);
  }

  const LoadedSession* session_;
  std::optional<Bytes> pattern_;
  std::optional<Placement> usual_;
  std::optional<Placement> shared_;
  std::optional<Placement> with_scratch_;
  std::optional<Placement> with_workspaces_;
};

}  // namespace

std::unique_ptr<Demand> card_demand(Workload workload) { return std::make_unique<CardDemand>(std::move(workload)); }

}  // namespace onnx_mem::ort
