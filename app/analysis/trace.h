#pragma once

#include <optional>

#include "devices/requirement.h"

namespace onnx_mem {

// A graph's buffers with their shapes. Two traces of one graph give its workload at any batch size.
class Trace {
 public:
  Trace(const Graph& graph, Runtime runtime, std::int64_t batch);

  [[nodiscard]] const Workload& workload() const { return workload_; }
  // Whether `other` has the same buffers, with every dimension a whole multiple of the batch further on.
  [[nodiscard]] bool lines_up_with(const Trace& other) const;
  [[nodiscard]] Workload at(std::int64_t batch, const Trace& other) const;

 private:
  struct Layout {
    DType dtype;
    Shape shape;
    bool feature_map;
  };
  [[nodiscard]] Bytes size_of(const Layout& layout, const Shape& shape) const;

  std::int64_t batch_;
  Workload workload_;
  std::vector<Layout> layouts_;
};

}  // namespace onnx_mem
