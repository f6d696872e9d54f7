#pragma once

#include <filesystem>
#include <string>

#include "analyzer/ir/graph.h"

namespace onnx_mem {

// The model's graph, sorted and with its local functions inlined. Only stored tensors have shapes yet.
Graph load_model(const std::filesystem::path& path);
// The same from a serialized ModelProto. Small external tensors are looked for in `folder`.
Graph parse_model(const std::string& serialized, const std::filesystem::path& folder);

}  // namespace onnx_mem
