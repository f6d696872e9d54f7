#pragma once

#include <string>

namespace onnx_mem {

// Whether what the user typed is for the Python package to export: a config, its folder, an id on the hub or the name
// of a model. Otherwise it is a file to load. An Error gives the next step for a file of another kind.
bool names_pretrained_model(const std::string& argument);
bool is_hub_id(const std::string& argument);  // OWNER/NAME, and no likely path

}  // namespace onnx_mem
