#pragma once

#include "runtimes/runtime.h"

namespace onnx_mem {

// A graph's allocations, with the shape of each group. Two traces of one graph give its workload at any batch size.
class Trace {
 public:
  Trace(const Graph& graph, const Runtime& runtime, std::int64_t batch);

  // A trace that knows how each dimension grows with the batch. Nothing, unless `far` has the same blocks and all
  // growth is even.
  [[nodiscard]] std::optional<Trace> growing_to(const Trace& far) const;
  [[nodiscard]] std::int64_t batch() const { return batch_; }
  [[nodiscard]] Workload at(std::int64_t batch) const;  // another batch than its own needs a trace that grows

 private:
  struct Array {
    DType dtype = DType::UInt8;
    Layout layout = Layout::LastAxes;
    Shape shape;
    Shape per_sample;         // empty if it does not grow
    bool is_indexed = false;  // a kernel addresses its elements, and it is not resident
  };
  class Collector;

  Trace(const Runtime& runtime, std::int64_t batch) : runtime_(&runtime), batch_(batch) {}
  [[nodiscard]] std::optional<Shape> growth_of(const Shape& near, const Shape& far, std::int64_t distance) const;
  [[nodiscard]] Bytes size_of(const Array& array, std::int64_t batch) const;

  const Runtime* runtime_;
  std::int64_t batch_;
  std::vector<Array> arrays_;  // by group
  std::shared_ptr<const Schedule> schedule_;
};

}  // namespace onnx_mem
