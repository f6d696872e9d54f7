#pragma once

#include <optional>

#include "analyzer/ir/tensor.h"
#include "analyzer/ir/words.h"

namespace onnx_mem {

// The type that autocast gives an operator's operands.
enum class Autocast : std::uint8_t { Unlisted, Half, Float, Widest };

// Whether torch.compile runs the model.
enum class Compiled : std::uint8_t { No, Default, CudaGraphs };
template <>
inline constexpr auto kWords<Compiled> = std::to_array<Word<Compiled>>(
    {{Compiled::No, "no"}, {Compiled::Default, "default"}, {Compiled::CudaGraphs, "cuda-graphs"}});

// What a recording knows of an operator, and a graph cannot say. docs/reference/hints.md has the stored form.
struct NodeHints {
  Autocast autocast = Autocast::Unlisted;
  std::optional<DType> region;        // the model's own autocast block. Undefined: one that switches it off
  bool fixed_type = false;            // the code names its result's type...
  TensorId type_of = TensorId::None;  // ...or takes that of another tensor
  int checkpoint = -1;                // which of the model's own checkpoints it runs in
  bool reentrant = false;
  TensorIds variables;  // what Python lets go of only after this operator
};

}  // namespace onnx_mem
