#pragma once

#include <optional>

#include "analyzer/ir/graph.h"
#include "analyzer/ir/text.h"

namespace onnx_mem {

// The terms of an Einsum, without spaces. They have not been checked.
struct Equation {
  explicit Equation(const Node& einsum) : text(einsum.attributes.text("equation")) {
    std::erase(text, ' ');
    const std::size_t arrow = text.find("->");
    operands = split(text.substr(0, arrow), ',');
    if (arrow != std::string::npos) result = text.substr(arrow + 2);
  }

  std::string text;
  Strings operands;
  std::optional<std::string> result;  // none without an arrow
};

}  // namespace onnx_mem
