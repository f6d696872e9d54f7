#pragma once

#include <span>
#include <string>

#include "app/options/settings.h"

namespace onnx_mem {

struct CommandName {
  std::string_view name;  // empty for the main command
  Command command;
};

// A script for bash, zsh or fish, made from the table of options and the catalogue.
std::string completion_script(const std::string& shell, std::span<const CommandName> commands);

}  // namespace onnx_mem
