#pragma once

#include "app/engine/advice.h"

// The sentences that every text report opens with.
namespace onnx_mem {

// Whether it fits the result's first device, what it needs of that, and the batch to use.
std::string answer_text(const Result& result, bool colour);
// The best change for a job that does not fit, as whole lines.
std::string next_step_text(const Advice& advice);
std::string shell_flags(const Remedy& remedy);  // as they are typed

}  // namespace onnx_mem
