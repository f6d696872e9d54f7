#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "analyzer/ir/tensor.h"

namespace onnx_mem {

using Floats = std::vector<float>;
using Strings = std::vector<std::string>;
using Attribute = std::variant<std::int64_t, float, std::string, Ints, Floats, Strings, TensorType>;

// A node's attributes. Copies share their storage, since every pass copies every node.
class Attributes {
 public:
  using Entries = std::vector<std::pair<std::string, Attribute>>;

  Attributes() = default;
  explicit Attributes(Entries entries) : entries_(std::make_shared<const Entries>(std::move(entries))) {}

  template <typename T>
  [[nodiscard]] const T* find(std::string_view name) const {
    for (const auto& [key, value] : entries()) {
      if (key == name) return std::get_if<T>(&value);
    }
    return nullptr;
  }
  [[nodiscard]] std::int64_t integer(std::string_view name, std::int64_t otherwise = 0) const {
    const auto* found = find<std::int64_t>(name);
    return found != nullptr ? *found : otherwise;
  }
  [[nodiscard]] Ints integers(std::string_view name, const Ints& otherwise = {}) const {
    const auto* found = find<Ints>(name);
    return found != nullptr && !found->empty() ? *found : otherwise;
  }
  [[nodiscard]] std::string_view text(std::string_view name, std::string_view otherwise = {}) const {
    const auto* found = find<std::string>(name);
    return found != nullptr ? *found : otherwise;
  }
  [[nodiscard]] const Entries& entries() const {
    static const Entries kNone;
    return entries_ ? *entries_ : kNone;
  }
  void set(const std::string& name, Attribute value) {
    Entries changed = entries();
    std::erase_if(changed, [&](const auto& entry) { return entry.first == name; });
    changed.emplace_back(name, std::move(value));
    *this = Attributes(std::move(changed));
  }

 private:
  std::shared_ptr<const Entries> entries_;
};

}  // namespace onnx_mem
