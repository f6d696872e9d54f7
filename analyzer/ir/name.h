#pragma once

#include <memory>
#include <string>
#include <utility>

namespace onnx_mem {

// The name of a tensor or a node. Every pass copies every name and few are ever read, so copies share their text.
class Name {
 public:
  Name() = default;
  Name(std::string text) : stem_(std::make_shared<const std::string>(std::move(text))) {}
  Name(const char* text) : Name(std::string(text)) {}

  // The name of something made from this one. `literal` is not copied.
  [[nodiscard]] Name suffixed(const char* literal) const {
    Name name = *suffix_ == '\0' ? *this : Name(text());
    name.suffix_ = literal;
    return name;
  }

  [[nodiscard]] std::string text() const { return stem_ ? *stem_ + suffix_ : suffix_; }

 private:
  std::shared_ptr<const std::string> stem_;
  const char* suffix_ = "";
};

inline std::string format_as(const Name& name) { return name.text(); }

}  // namespace onnx_mem
