#pragma once

#include <vector>

#include "analyzer/ir/graph.h"

namespace onnx_mem {

// One call of a module: the steps [first, last], in which it and its children run.
struct Call {
  ModuleId module = ModuleId::Root;
  int first = 0;
  int last = 0;
};

// Every call in the forward pass, each after the calls that it contains.
std::vector<Call> find_calls(const Graph& graph);

// Whether a glob matches a dotted path, or a module that holds it.
bool path_matches(const std::string& pattern, const std::string& path);
// The top of the module tree, for messages.
Strings outer_modules(const Graph& graph);

}  // namespace onnx_mem
