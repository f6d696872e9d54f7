#pragma once

#include "app/platform.h"

namespace onnx_mem {

// Runs a module of the onnx_mem package, as `python -m` would, but with no import from the current folder.
platform::Ended run_python_module(const std::string& module, const Strings& arguments);

}  // namespace onnx_mem
