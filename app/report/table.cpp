#include "app/report/table.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "analyzer/ir/text.h"

namespace onnx_mem {
namespace {

bool starts_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) != 0x80U; }

// A number stays on the line of its unit, and the sentence with the batch to use stays on one line.
Strings unbroken_words(const std::string& text) {
  Strings words;
  for (std::string& word : split(text, ' ')) {
    const bool is_unit = word.size() >= 3 && word.substr(1, 2) == "iB";
    const bool continues_batch =
        !words.empty() && !words.back().ends_with('.') &&
        (words.back() + " " + word).starts_with(word == "safe" ? "The safe" : "The safe batch");
    if (!words.empty() && (is_unit || continues_batch)) {
      words.back() += " " + word;
    } else {
      words.push_back(std::move(word));
    }
  }
  return words;
}

// A spreadsheet runs a cell that starts like a formula, unless a quote stands before it.
std::string csv_cell(std::string_view raw) {
  std::string text = printable(raw);
  const std::string_view start = trimmed(text).substr(0, 1);
  if (one_of(start, {"=", "+", "-", "@"}) && !all_digits(text.substr(1))) text.insert(0, "'");
  if (text.find_first_of(",\";") == std::string::npos) return text;
  return fmt::format("\"{}\"", fmt::join(split(text, '"'), "\"\""));
}

}  // namespace

std::string printable(std::string_view text) {
  Strings parts = split(text, '"');  // quotes need no escape here
  for (std::string& part : parts) {
    part = fmt::format("{:?}", part);
    part = part.substr(1, part.size() - 2);
  }
  return fmt::format("{}", fmt::join(parts, "\""));
}

std::size_t display_width(std::string_view text) {
  return static_cast<std::size_t>(std::ranges::count_if(text, starts_character));
}

std::string shortened(const std::string& text, std::size_t width) {
  if (display_width(text) <= width) return text;
  std::size_t start = text.size();
  for (std::size_t kept = 1; kept < width; kept += starts_character(text[start]) ? 1 : 0) --start;
  return "…" + text.substr(start);
}

std::string wrapped(const std::string& text, std::size_t indent) {
  std::string result;
  std::size_t column = 0;
  for (const std::string& word : unbroken_words(text)) {
    if (column > indent && column + 1 + display_width(word) > kScreenWidth) {
      result += "\n" + std::string(column = indent, ' ');
    } else if (!result.empty()) {
      result += ' ';
      ++column;
    }
    result += word;
    column += display_width(word);
  }
  return result + "\n";
}

std::string indented(const std::string& text) { return " " + wrapped(". " + text, 2).substr(1); }

std::string markdown_text(std::string_view text) {
  std::string result;
  for (const char letter : printable(text)) {
    if (contains("\\`*_[]<>|&#~$@", {&letter, 1})) result += '\\';
    result += letter;
  }
  return result;
}

std::string Table::as_text() const {
  std::vector<std::size_t> widths(alignment_.size());
  for (const Strings& row : rows_) {
    for (std::size_t column = 0; column < row.size(); ++column)
      widths[column] = std::max(widths[column], display_width(printable(row[column])));
  }
  std::string text;
  for (const Strings& row : rows_) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      const std::string cell = printable(row[column]);
      const std::string space(widths[column] - display_width(cell), ' ');
      line += (column > 0 ? "  " : "") + (alignment_[column] == 'l' ? cell + space : space + cell);
    }
    line.erase(line.find_last_not_of(' ') + 1);
    if (!line.empty()) text += line + "\n";
  }
  return text;
}

std::string Table::render(Format format) const {
  if (format != Format::Markdown && format != Format::Csv) return as_text();
  std::string text;
  for (Strings row : rows_) {
    row.resize(alignment_.size());
    for (std::string& cell : row) cell = format == Format::Csv ? csv_cell(cell) : markdown_text(cell);
    const bool header = text.empty();
    text += format == Format::Csv ? fmt::format("{}\n", fmt::join(row, ","))
                                  : fmt::format("| {} |\n", fmt::join(row, " | "));
    if (!header || format == Format::Csv) continue;
    for (const char side : alignment_) text += side == 'l' ? "|---" : "|--:";
    text += "|\n";
  }
  return text;
}

}  // namespace onnx_mem
