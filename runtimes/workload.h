#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <typeindex>

#include "analyzer/memory/liveness.h"

namespace onnx_mem {

using Use = Outside::Use;

// What a step allocates and when. The step's batches share it, and differ only in the sizes of its groups.
struct Allocations {
  // Buffers that have one size at every batch, and one use. A large graph has few groups.
  struct Group {
    Use use = Use::Certain;
    std::optional<Bytes> fixed;  // its size, unless that grows with the batch
  };
  // A Buffer, with its group in place of its size.
  struct Block {
    TensorId owner = TensorId::None;
    int begin = 0;
    int end = 0;
    int group = 0;
    Role role = Role::Activation;
    bool resident = false;
    Purpose purpose = Purpose::Result;
    Use use = Use::Certain;
  };

  std::vector<Group> groups;
  std::vector<Block> blocks;       // the certain ones come first
  std::size_t input_count = 0;     // the first blocks are the graph's inputs
  int optimizer_step = INT32_MAX;  // none in inference
  bool is_whole_program = false;   // it holds every turn of its loops, and is not repeated
  std::shared_ptr<const Particulars> particulars;

  [[nodiscard]] bool trains() const { return optimizer_step != INT32_MAX || is_whole_program; }
};

using Sizes = std::vector<Bytes>;  // by group

// The most bytes that are alive at once.
struct Peaks {
  Bytes live = 0;  // of the certain buffers. The next three add those of one other use
  Bytes with_possible = 0;
  Bytes with_scratch = 0;
  Bytes with_workspaces = 0;
  Bytes resident = 0;
  Bytes largest_workspace = 0;
};

// Allocations in their order in time. It keeps the work that does not depend on sizes, for use on one thread.
class Schedule {
 public:
  explicit Schedule(Allocations allocations);

  [[nodiscard]] const Allocations& allocations() const { return allocations_; }
  [[nodiscard]] const std::vector<Event>& events() const { return events_; }
  [[nodiscard]] bool has(Use use) const;
  [[nodiscard]] Peaks peaks(const Sizes& sizes) const;

  // A runtime's own form of the schedule. It is constructed from this one when it is first asked for.
  template <typename Form>
  [[nodiscard]] const Form& as() const {
    std::shared_ptr<const void>& form = forms_[typeid(Form)];
    if (!form) form = std::make_shared<const Form>(*this);
    return *static_cast<const Form*>(form.get());
  }

 private:
  struct Count {
    std::int64_t all = 0;
    std::int64_t resident = 0;
  };

  Allocations allocations_;
  std::vector<Event> events_;
  std::vector<std::uint32_t> changes_;  // for each event: twice its group, plus 1 for a free
  std::vector<Count> counts_;           // by group
  mutable std::map<std::type_index, std::shared_ptr<const void>> forms_;
};

// One step at one batch size.
struct Workload {
  Workload(std::shared_ptr<const Schedule> shared, Sizes own);

  std::shared_ptr<const Schedule> schedule;
  Sizes sizes;
  Peaks peaks;
  std::int64_t most_elements = 0;  // of one tensor that is not resident
  Bytes may_grow = 0;              // how far the peak moves under other readings of the model
  Bytes may_shrink = 0;
  // Where a compiler recomputes unasked: finds the peak if it does all that it can. That builds another graph.
  std::function<Bytes()> rematerialized_peak;

  [[nodiscard]] const Allocations& allocations() const { return schedule->allocations(); }
  [[nodiscard]] Buffers buffers(Use use = Use::Certain) const;  // a new list
};

}  // namespace onnx_mem
