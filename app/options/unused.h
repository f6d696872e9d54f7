#pragma once

#include <span>

#include "app/engine/result.h"
#include "app/options/settings.h"

namespace onnx_mem {

// A sentence for each option that none of the results had a use for, with the reason.
Strings unused_options(const OptionValues& options, std::span<const Result> results);
// Gives each result those sentences.
void note_unused_options(const OptionValues& options, std::span<Result> results);

}  // namespace onnx_mem
