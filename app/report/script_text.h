#pragma once

#include "app/engine/result.h"

// The parts of a report that only a whole program has.
namespace onnx_mem {

std::string script_sentences(const ScriptReport& script);  // where its peak is, and its largest sizes
std::string script_section(const Result& result, const ScriptReport& script);

}  // namespace onnx_mem
