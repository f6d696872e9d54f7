#pragma once

#include <map>
#include <vector>

#include "analyzer/ir/tensor.h"

namespace onnx_mem {

// The places in one retargeting where a feature map's side of 1 could have gone to another axis.
class Guesses {
 public:
  using Place = std::pair<TensorId, int>;  // a Reshape's result, and which of its guesses

  // The index of the reading to take there, of `count`.
  std::size_t choose(Place place, std::size_t count);
  // After a run: each way to read one further place otherwise. Together these reach every combination once.
  [[nodiscard]] std::vector<Guesses> variants() const;

 private:
  std::map<Place, std::size_t> chosen_;
  std::vector<std::pair<Place, std::size_t>> open_;  // that were met and not chosen, with their counts
};

}  // namespace onnx_mem
