#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "app/options/settings.h"

namespace onnx_mem {

// Text from a model or a file name, with control characters and invalid UTF-8 written as escapes.
std::string printable(std::string_view text);
std::size_t display_width(std::string_view text);
std::string shortened(const std::string& text, std::size_t width);  // keeps the end, where names differ
std::string wrapped(const std::string& text, std::size_t indent);   // to the width of one screen
std::string indented(const std::string& text);                      // wrapped, with two spaces before every line

constexpr std::size_t kScreenWidth = 100;
constexpr std::int64_t kScreenLines = 40;

// Rows under a header. Cells are plain text, and each format escapes them in its own way.
class Table {
 public:
  // One letter for each column: l or r.
  Table(Strings header, std::string alignment) : rows_{std::move(header)}, alignment_(std::move(alignment)) {}

  void add(Strings row) { rows_.push_back(std::move(row)); }
  [[nodiscard]] std::string render(Format format) const;

 private:
  [[nodiscard]] std::string as_text() const;

  std::vector<Strings> rows_;
  std::string alignment_;
};

std::string markdown_text(std::string_view text);

}  // namespace onnx_mem
