#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "analyzer/ir/error.h"

namespace onnx_mem {

void fuzz(std::string_view input);  // each target defines it

// An Error is the right answer to bad input. Any other exception is a finding, and ends the process.
template <typename Action>
void unless_refused(Action action) {
  try {
    action();
  } catch (const Error&) {
    return;
  }
}

inline void require(bool holds, const char* claim) {
  if (holds) return;
  std::fprintf(stderr, "does not hold: %s\n", claim);
  std::abort();
}

}  // namespace onnx_mem
