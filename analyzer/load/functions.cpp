#include "analyzer/load/functions.h"

#include <fmt/format.h>

#include "analyzer/ir/error.h"
#include "analyzer/ir/limits.h"

namespace onnx_mem {

Functions::Functions(const onnx::ModelProto& model) {
  for (const auto& function : model.functions()) {
    by_name_[{function.domain(), function.name(), function.overload()}] = &function;
  }
  inlined_size(model.graph().node(), 0);
}

const onnx::FunctionProto* Functions::called_by(const onnx::NodeProto& node) const {
  if (by_name_.empty()) return nullptr;
  const auto found = by_name_.find({node.domain(), node.op_type(), node.overload()});
  return found != by_name_.end() ? found->second : nullptr;
}

std::size_t Functions::inlined_size(const Nodes& nodes, int depth) {
  std::size_t size = 0;
  for (const auto& node : nodes) {
    ++size;
    if (const onnx::FunctionProto* function = called_by(node)) {
      if (depth >= limits::kCallDepth) {
        throw Error(fmt::format("local function `{}` is recursive, or over {} calls deep", function->name(),
                                limits::kCallDepth),
                    "export the model without recursive functions");
      }
      if (!sizes_.contains(function)) sizes_[function] = inlined_size(function->node(), depth + 1);
      size += sizes_[function];
    }
    for (const auto& attribute : node.attribute()) size += inlined_size(attribute.g().node(), depth);
    if (size > limits::kNodes) {
      throw Error(fmt::format("the model is over the limit of {} nodes, with its functions inlined", limits::kNodes),
                  "analyze a part of it");
    }
  }
  return size;
}

}  // namespace onnx_mem
