#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "analyzer/ir/graph.h"

namespace onnx_mem {

// Builds the tree of modules from the names that exporters give to nodes.
class ModuleTree {
 public:
  explicit ModuleTree(std::vector<Module>& modules) : modules_(&modules) {}

  // TorchScript and tf2onnx: "/blocks/blocks.0/attn/MatMul".
  ModuleId from_node_name(std::string_view name);
  // Dynamo: "['', 'blocks', 'blocks.0', 'blocks.0.attn', 'matmul']".
  ModuleId from_name_scopes(std::string_view scopes);
  // A node that Dynamo's optimizer rebuilt keeps only its weight's name: "blocks.0.conv.weight".
  ModuleId from_weight_name(std::string_view name);

 private:
  ModuleId child(ModuleId parent, const std::string& path);

  std::vector<Module>* modules_;
  std::unordered_map<std::string, ModuleId> by_path_;
  std::string last_folder_;
  ModuleId last_module_ = ModuleId::Root;
};

// The innermost module that holds both.
ModuleId common_module(const std::vector<Module>& modules, ModuleId a, ModuleId b);

}  // namespace onnx_mem
