#pragma once

#include <optional>

#include "devices/requirement.h"

namespace onnx_mem {

// A graph's buffers with their shapes. Two traces of one graph give its workload at any batch size.
class Trace {
 public:
  Trace(const Graph& graph, Runtime runtime, std::int64_t batch);

  [[nodiscard]] const Workload& workload() const { return workload_; }
  // Learns how each dimension grows with the batch. False unless `other` has the same buffers, and all growth is even.
  bool learn_growth(const Trace& other);
  [[nodiscard]] Workload at(std::int64_t batch) const;

 private:
  struct Layout {
    DType dtype;
    Shape shape;
    bool feature_map;
  };
  struct Growth {
    std::size_t buffer;
    Shape per_sample;
    Bytes bytes_per_sample;  // 0 where the size is not a straight line
  };
  [[nodiscard]] Bytes size_of(const Layout& layout, const Shape& shape) const;

  std::int64_t batch_;
  Workload workload_;
  std::vector<Layout> layouts_;
  std::vector<Growth> growths_;
};

}  // namespace onnx_mem
