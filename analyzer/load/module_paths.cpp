#include "analyzer/load/module_paths.h"

#include <algorithm>

#include "analyzer/ir/text.h"

namespace onnx_mem {
namespace {

// Deeper scopes are left in the module at this depth, which bounds the work that one name can cause.
constexpr std::size_t kDeepestModule = 32;

}  // namespace

ModuleId ModuleTree::child(ModuleId parent, const std::string& path) {
  const auto [found, added] = by_path_.try_emplace(path, static_cast<ModuleId>(modules_->size()));
  if (added) modules_->push_back({path, parent});
  return found->second;
}

ModuleId ModuleTree::from_node_name(std::string_view name) {
  // Most nodes are in the module of the node before them.
  const std::string_view folder = name.substr(0, name.rfind('/') + 1);
  if (folder == last_folder_) return last_module_;
  last_folder_ = folder;
  Strings scopes = split(name, '/');
  scopes.resize(std::min(scopes.size() - 1, kDeepestModule));
  ModuleId module = ModuleId::Root;
  std::string path;
  std::string_view previous;
  for (const std::string& scope : scopes) {
    if (scope.empty()) continue;
    // A numbered child repeats its parent's name: "blocks" holds "blocks.0", which holds "blocks.0.1".
    const bool repeats = !previous.empty() && scope.starts_with(previous) && scope[previous.size()] == '.';
    if (!repeats && !path.empty()) path += '.';
    path += repeats ? scope.substr(previous.size()) : scope;
    module = child(module, path);
    previous = scope;
  }
  return last_module_ = module;
}

ModuleId ModuleTree::from_name_scopes(std::string_view scopes) {
  const Strings parts = split(scopes, '\'');
  ModuleId module = ModuleId::Root;
  // The odd parts are the quoted ones, and the last of those names the operator.
  for (std::size_t i = 1; i + 2 < std::min(parts.size(), 2 * kDeepestModule); i += 2) {
    if (!parts[i].empty()) module = child(module, parts[i]);
  }
  return module;
}

ModuleId ModuleTree::from_weight_name(std::string_view name) {
  ModuleId module = ModuleId::Root;
  const std::size_t last = name.rfind('.');
  for (std::size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
    const std::string path(name.substr(0, dot));
    // A prefix that no other node named may be a list that is never called, so only the layer itself is added.
    if (dot == last || by_path_.contains(path)) module = child(module, path);
  }
  return module;
}

ModuleId common_module(const std::vector<Module>& modules, ModuleId a, ModuleId b) {
  // A parent is always added before its children.
  while (a != b) {
    ModuleId& later = a > b ? a : b;
    later = modules[static_cast<std::size_t>(later)].parent;
  }
  return a;
}

}  // namespace onnx_mem
