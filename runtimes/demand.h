#pragma once

#include <memory>
#include <optional>

#include "analyzer/memory/arena.h"
#include "devices/requirement.h"
#include "runtimes/workload.h"

namespace onnx_mem {

struct Padding {
  struct Padded {
    Name name;
    Shape shape;
    Bytes wasted = 0;
    std::int64_t whole_width = 0;  // the channels that would fill its tiles
  };
  Bytes wasted = 0;                   // at the peak
  std::int64_t batch_multiple = 1;    // wastes nothing on the batch
  std::int64_t channel_multiple = 1;  // a batch that also spares narrow layers their padding
  std::vector<Padded> worst;
};

// The peak resident memory that a model adds to a process.
struct Process {
  Bytes loading = 0;
  Bytes running = 0;
};

// What a runtime can add to a report.
struct Details {
  std::optional<Arena> packing;
  std::optional<Replay> arena;
  std::optional<Padding> padding;
  std::optional<Process> process;
  std::optional<Bytes> late_zero_grad;  // what the peak gains if gradients are cleared after the forward pass
};

// What a workload needs of any device under one runtime. An instance keeps the figures that devices share, and
// no lists, since a search holds one for every batch that it has tried.
class Demand {
 public:
  explicit Demand(Workload workload) : workload_(std::move(workload)) {}
  virtual ~Demand() = default;

  [[nodiscard]] const Workload& workload() const { return workload_; }
  [[nodiscard]] Bytes live() const { return workload_.peaks.live; }  // the most bytes alive at once

  Requirement on(const Device& device, const Environment& environment);
  // The same for an allocator that wastes nothing. It is quick, and its high end is never above that of on().
  [[nodiscard]] Requirement at_least(const Device& device, const Environment& environment) const;
  // Whether on() is slow and nearly always equals at_least(), so that a search should start from that.
  [[nodiscard]] virtual bool is_nearly_ideal() const { return false; }
  [[nodiscard]] virtual bool can_index() const { return true; }  // whether the kernels can address every tensor
  virtual Details details(const Graph& /*graph*/, int /*peak_step*/) { return {}; }

 protected:
  // What the runtime holds, where the device leaves it `limit`.
  virtual Requirement held(const Device& device, Bytes limit, const Environment& environment) = 0;
  [[nodiscard]] virtual Requirement least_held(const Environment& /*environment*/) const {
    return in_one_block(live());
  }
  // The least of a device that the runtime may confine itself to, where the user has not said.
  [[nodiscard]] virtual double least_share() const { return 1; }
  [[nodiscard]] Requirement in_one_block(Bytes size) const;
  [[nodiscard]] Bytes workspace_over_peak() const;  // how far a convolution with its workspace passes live()

 private:
  [[nodiscard]] Requirement on_device(Requirement held, Range overhead, const Environment& environment) const;

  Workload workload_;
};

}  // namespace onnx_mem
