#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace onnx_mem {

// Input that cannot be analyzed: the cause, and what the user can do about it.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& cause, std::string help = {}) : std::runtime_error(cause), help_(std::move(help)) {}
  [[nodiscard]] const std::string& help() const { return help_; }

 private:
  std::string help_;
};

// A node that cannot take the sizes that reach it. Another input size may work.
class SizeError : public Error {
 public:
  using Error::Error;
};

}  // namespace onnx_mem
