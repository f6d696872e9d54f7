#pragma once

#include <string>
#include <string_view>

namespace onnx_mem {

// Text that is kept once for the life of the process. Passes copy every name, on several threads, so a copy
// must not touch a count of references.
class Symbol {
 public:
  Symbol() = default;
  Symbol(std::string_view text);
  Symbol(const std::string& text) : Symbol(std::string_view(text)) {}

  [[nodiscard]] bool empty() const { return text_ == nullptr; }
  [[nodiscard]] std::string_view view() const { return empty() ? std::string_view() : *text_; }
  [[nodiscard]] std::string text() const { return std::string(view()); }

 private:
  const std::string* text_ = nullptr;
};

// The name of a tensor or a node.
class Name {
 public:
  Name() = default;
  Name(const std::string& text) : stem_(text) {}
  Name(const char* text) : stem_(std::string_view(text)) {}

  // The name of something made from this one. `literal` is not copied.
  [[nodiscard]] Name suffixed(const char* literal) const {
    Name name = *this;
    name.suffix_ = *suffix_ == '\0' ? literal : joined(suffix_, literal);
    return name;
  }

  [[nodiscard]] std::string text() const { return stem_.text() + suffix_; }

 private:
  static const char* joined(const char* first, const char* second);

  Symbol stem_;
  const char* suffix_ = "";
};

inline std::string format_as(const Name& name) { return name.text(); }

}  // namespace onnx_mem
