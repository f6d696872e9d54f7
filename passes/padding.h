#pragma once

#include "passes/choices.h"
#include "passes/pass.h"

namespace onnx_mem {

// A pretrained model is recorded on full sequences. Unless the recipe settles it, only the range covers padded ones.
Pass cover_padding(Batches batches);

}  // namespace onnx_mem
