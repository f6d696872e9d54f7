#pragma once

#include <vector>

#include "passes/training/training.h"

namespace onnx_mem {

// The steps [first, last] of an eager forward graph, which one checkpoint call could cover.
struct Span {
  int first = 0;
  int last = 0;
  std::vector<ModuleId> modules;
};

Segment segment_of(const Graph& forward, const Span& span);

// The calls of the innermost repeated blocks, whether or not they can be checkpointed.
std::vector<Span> repeated_blocks(const Graph& forward);

// One span for each innermost repeated block. A graph that has none is cut into about sqrt(n) equal parts.
std::vector<Span> block_spans(const Graph& forward);

// Every span that a user can apply: one module, or a run of numbered modules that feed each other. A graph without
// module names is cut at its cut points. They are in the order of their first steps, and then of their last.
std::vector<Span> candidate_spans(const Graph& forward);

}  // namespace onnx_mem
