#pragma once

#include <filesystem>
#include <string>

namespace onnx_mem {

// The file's ModelProto, serialized, less the payload of every large tensor. Payloads are sought past, never read.
std::string read_without_weights(const std::filesystem::path& path);

}  // namespace onnx_mem
