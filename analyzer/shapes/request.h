#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "analyzer/ir/tensor.h"

namespace onnx_mem {

struct NamedShape {
  std::string name;  // empty: the first input
  Shape shape;
  DType dtype = DType::Undefined;
  bool operator==(const NamedShape&) const = default;
};

struct Resolution {
  std::int64_t height = 0;
  std::int64_t width = 0;
  std::int64_t depth = 0;  // of a volume; 0 leaves it as it is

  [[nodiscard]] Shape sides() const { return depth > 0 ? Shape{depth, height, width} : Shape{height, width}; }
  bool operator==(const Resolution&) const = default;
};

// The size to analyze a model at, and what the user knows that the file does not say.
struct SizeRequest {
  std::vector<NamedShape> inputs;  // a sequence is named once for each element
  std::map<std::string, std::int64_t> dims;
  std::optional<std::int64_t> batch;
  std::optional<Resolution> resolution;
  std::optional<std::int64_t> tokens;
  bool decodes = false;  // of those tokens, one is new and the others are in the model's cache
  std::map<std::string, Values> values;
  std::map<std::string, std::int64_t> bounds;  // by node, output or operator name
  std::vector<NamedShape> output_shapes;       // of nodes that no rule can size
  bool strict = false;
  std::string task;  // of a pretrained model, in place of the one that its config names
  bool operator==(const SizeRequest&) const = default;
};

}  // namespace onnx_mem
