#pragma once

#include "passes/pass.h"
#include "passes/recipe.h"

// How the weights that do not train are stored.
namespace onnx_mem {

// An attribute of a layer of bitsandbytes, whose result has its input's type also under autocast.
constexpr const char* kKeepsInputType = "onnx-mem keeps the input's type";

// The precision in which a model runs that was loaded in the base's type.
Precision precision_beside(Base base, Precision asked);

// These two come before types are assigned. In inference every weight counts as frozen.
Pass load_as_float16();
Pass store_base(const Recipe& recipe);
// For a packed base, after that.
Pass quantize_base(const Recipe& recipe);

}  // namespace onnx_mem
