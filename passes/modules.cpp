#include "passes/modules.h"

#include <algorithm>

#include "analyzer/ir/text.h"

namespace onnx_mem {

std::vector<Call> find_calls(const Graph& graph) {
  std::vector<Call> calls;
  std::vector<Call> open;
  const auto close_until = [&](ModuleId inner, int last) {
    for (; !open.empty() && !graph.is_inside(inner, open.back().module); open.pop_back())
      calls.push_back({open.back().module, open.back().first, last});
  };
  int step = 0;
  for (; step < std::ssize(graph.nodes) && graph.nodes[step].phase == Phase::Forward; ++step) {
    close_until(graph.nodes[step].module, step - 1);
    const ModuleId outer = open.empty() ? ModuleId::Root : open.back().module;
    const auto opened = std::ssize(open);
    for (ModuleId module = graph.nodes[step].module; module != outer; module = graph.module(module).parent)
      open.push_back({module, step, step});
    std::reverse(open.begin() + opened, open.end());
  }
  close_until(ModuleId::Root, step - 1);
  return calls;
}

bool path_matches(const std::string& pattern, const std::string& path) {
  return glob_matches(pattern, path) || glob_matches(pattern + ".*", path);
}

Strings outer_modules(const Graph& graph) {
  Strings paths;
  for (const Module& module : graph.file->modules) {
    if (!module.path.empty() && module.parent == ModuleId::Root) paths.push_back(module.path);
  }
  return paths;
}

}  // namespace onnx_mem
