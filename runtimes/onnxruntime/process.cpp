// A host hands out addresses freely, so no allocation fails. What counts is the pages that were written.
#include <algorithm>

#include "runtimes/onnxruntime/arena.h"
#include "runtimes/onnxruntime/demands.h"
#include "runtimes/onnxruntime/session.h"

namespace onnx_mem::ort {
namespace {

// Judged from the measured processes: how far the replay may be off, either way.
constexpr double kSpread = 0.12;
constexpr Bytes kLeastSpread = 6 * kMiB;

// Without the arena, each buffer comes from malloc.
class Direct {
 public:
  explicit Direct(Heap& heap) : heap_(&heap) {}
  std::optional<int> take(Bytes bytes) {
    blocks_.push_back(heap_->take(bytes, true));
    return static_cast<int>(blocks_.size()) - 1;
  }
  void give_back(int block) { heap_->give_back(blocks_[block]); }

 private:
  Heap* heap_;
  std::vector<Heap::Block> blocks_;
};

// The caller owns the inputs.
struct HostCalls : RunCalls {
  explicit HostCalls(const Schedule& schedule) : RunCalls(own_blocks(schedule.allocations())) {}

  static std::span<const Allocations::Block> own_blocks(const Allocations& all) {
    const auto is_certain = [](const Allocations::Block& block) { return block.use == Use::Certain; };
    return {all.blocks.begin() + static_cast<std::ptrdiff_t>(all.input_count),
            std::ranges::partition_point(all.blocks, is_certain)};
  }
};

class ProcessDemand : public Demand {
 public:
  explicit ProcessDemand(Workload given)
      : Demand(std::move(given)), session_(&session_of(workload().allocations().particulars)) {}

  Details details(const Graph& /*graph*/, int /*peak_step*/) override {
    Details details{.process = process(session_->heaps().central, false)};
    if (session_->deployment.arena == Deployment::Arena::Off) return details;
    BfcArena arena = loaded_arena();
    runs().first(arena);
    details.arena = Replay{arena.most_in_use(), arena.reserved(), arena.reserved()};
    return details;
  }

 private:
  Requirement held(const Device& /*device*/, Bytes /*limit*/, const Environment& /*environment*/) override {
    if (need_) return *need_;
    const auto peak = [&](const Heap& heap, bool keeps_outputs) {
      const Process both = process(heap, keeps_outputs);
      return std::max(both.loading, both.running);
    };
    const Heaps& heaps = session_->heaps();
    const Bytes central = peak(heaps.central, false);
    // `outputs = session.run(...)` in a loop holds the last outputs while the next are made.
    const Bytes most = std::max(central, peak(heaps.high, false));
    // Demand counts what other readings add once. It is also in the pattern's block, beside the first run's pages.
    const Bytes in_pattern = session_->deployment.memory_pattern ? workload().may_grow : 0;
    const Bytes high = std::max(scaled(most, 1 + kSpread), peak(heaps.high, true)) + kLeastSpread + in_pattern +
                       session_->tables_on_disk;
    return need_.emplace(Requirement{scaled(std::min(least(heaps.low), central), 1 - kSpread), central, high, central});
  }

  // A process that runs once, with nothing wasted. The system can drop the pages of a mapped file.
  [[nodiscard]] Bytes least(const Heap& heap) const {
    const Bytes on_disk = std::min(workload().peaks.resident, heap.mapped() + session_->tables_on_disk);
    return session_->bookkeeping + std::max(heap.peak() - heap.mapped(), live() - on_disk);
  }

  [[nodiscard]] BfcArena loaded_arena() const {
    BfcArena arena(session_->deployment.arena == Deployment::Arena::Exact);
    for (const Bytes weight : session_->in_arena) arena.take(weight);
    return arena;
  }

  Runs runs() {
    const auto& calls = workload().schedule->as<HostCalls>();
    if (session_->deployment.memory_pattern && !pattern_) pattern_ = pattern_bytes(calls, workload().sizes);
    return {calls, workload().sizes, pattern_};
  }

  template <typename Allocator>
  void run_thrice(Allocator& allocator, bool keeps_outputs) {
    Runs all = runs();
    all.first(allocator, keeps_outputs);
    all.next(allocator, keeps_outputs);
    all.next(allocator, keeps_outputs);
  }

  Process process(Heap heap, bool keeps_outputs) {
    const Bytes fixed = session_->bookkeeping + std::max<Bytes>(workload().peaks.resident - session_->weights, 0);
    Bytes packed = 0;
    for (const Bytes weight : session_->in_arena) packed += weight;
    const Bytes loading = std::max(heap.peak(), heap.resident() + packed);
    heap.begin_runs();
    const Allocations& all = workload().allocations();
    for (const Allocations::Block& input : std::span(all.blocks).first(all.input_count))
      heap.take(workload().sizes[input.group], false);
    if (session_->deployment.arena == Deployment::Arena::Off) {
      Direct direct(heap);
      for (const Bytes weight : session_->in_arena) direct.take(weight);
      run_thrice(direct, keeps_outputs);
    } else {
      BfcArena arena = loaded_arena();
      run_thrice(arena, keeps_outputs);
      for (const BfcArena::Region& region : arena.regions()) {
        heap.take(region.size, true, region.touched);
        heap.take(region.table(), false);
      }
    }
    return {fixed + loading, fixed + heap.peak()};
  }

  const LoadedSession* session_;
  std::optional<Bytes> pattern_;
  std::optional<Requirement> need_;
};

}  // namespace

std::unique_ptr<Demand> process_demand(Workload workload) {
  return std::make_unique<ProcessDemand>(std::move(workload));
}

}  // namespace onnx_mem::ort
