#include "app/options/values.h"

#include <absl/strings/charconv.h>
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>

#include "analyzer/ir/error.h"
#include "analyzer/ir/limits.h"
#include "analyzer/ir/text.h"

namespace onnx_mem {
namespace {

// The number that the text starts with, and the rest in lower case.
std::pair<double, std::string> number_and_unit(std::string_view text) {
  text = trimmed(text);
  double number = NAN;
  const char* end = std::to_address(text.end());
  const auto [rest, failure] = absl::from_chars(std::to_address(text.begin()), end, number);
  return {failure == std::errc() ? number : NAN, lowercase(trimmed({rest, end}))};
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  for (std::size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size())
    text.replace(at, from.size(), to);
  return text;
}

// The items of a list, with or without brackets around it and a comma after it.
Strings items_of(std::string_view text) {
  text = trimmed(text);
  if (text.size() > 1 && ((text.front() == '[' && text.back() == ']') || (text.front() == '(' && text.back() == ')')))
    text = trimmed(text.substr(1, text.size() - 2));
  if (text.ends_with(',')) text.remove_suffix(1);
  return text.empty() ? Strings() : split(text, ',');
}

}  // namespace

std::int64_t parse_count(std::string_view text, std::int64_t least) {
  text = trimmed(text);
  std::int64_t count = 0;
  const auto [end, failure] = std::from_chars(std::to_address(text.begin()), std::to_address(text.end()), count);
  if (failure != std::errc() || end != std::to_address(text.end()) || count < least ||
      count > limits::kTensorElements) {
    throw Error(fmt::format("`{}` is not a whole number from {} to 2^50", text, least),
                "write it in digits, such as 8");
  }
  return count;
}

Bytes parse_size(std::string_view text) {
  const auto [number, unit] = number_and_unit(text);
  const std::size_t power = unit.empty() ? std::string::npos : std::string_view("kmgt").find(unit.front());
  // No count of bytes has a fraction: 7.5 has lost its unit.
  double bytes = one_of(unit, {"", "b", "bytes"}) && number == std::floor(number) ? number : NAN;
  // 16G is binary, as `free` and Slurm mean it.
  if (power != std::string::npos && one_of(unit.substr(1), {"", "b", "ib", "i"}))
    bytes = number * std::pow(unit.substr(1) == "b" ? 1000 : 1024, power + 1);
  if (!(bytes >= 0 && bytes <= static_cast<double>(limits::kTotalBytes))) {
    throw Error(fmt::format("`{}` is not a size", text),
                "write 16GiB, 16G or 512MiB; GB and MB are decimal, and a bare number is bytes");
  }
  return std::llround(bytes);
}

bool is_decimal_size(std::string_view text) { return one_of(number_and_unit(text).second, {"kb", "mb", "gb", "tb"}); }

double parse_percent(std::string_view text) {
  const auto [number, unit] = number_and_unit(text);
  if (!(number >= 0 && number < 1e6) || (unit != "%" && !(unit.empty() && number == 0)))
    throw Error(fmt::format("`{}` is not a percentage", text), "write it with its sign, as in 5%");
  return number / 100;
}

Shape parse_shape(std::string_view text) {
  Shape shape;
  try {
    for (const std::string& item :
         items_of(replaced(replaced(replaced(lowercase(text), "×", ","), "x", ","), "*", ",")))
      shape.push_back(parse_count(item, 0));
    if (shape.empty() && !one_of(trimmed(text), {"[]", "()"})) parse_count(text);
  } catch (const Error&) {
    throw Error(fmt::format("`{}` is not a shape", text), "give every dimension as a number, as in 1x3x224x224");
  }
  if (shape.size() > limits::kRank) throw Error(fmt::format("the shape is over the limit of rank {}", limits::kRank));
  return shape;
}

NamedShape parse_named_shape(std::string_view text) {
  NamedShape result;
  std::size_t colon = text.rfind(':');
  if (const auto dtype = dtype_named(lowercase(trimmed(text.substr(colon + 1))));
      dtype && colon != std::string_view::npos) {
    result.dtype = *dtype;
    text = text.substr(0, colon);
    colon = text.rfind(':');
  }
  if (const std::size_t equals = text.rfind('=');
      equals != std::string_view::npos && (colon == std::string_view::npos || equals > colon))
    colon = equals;
  if (colon != std::string_view::npos) result.name = trimmed(text.substr(0, colon));
  result.shape = parse_shape(text.substr(colon + 1));
  return result;
}

std::int64_t parse_tokens(std::string_view text) {
  text = trimmed(text);
  const bool in_thousands = text.ends_with('k') || text.ends_with('K');
  return in_thousands ? checked_mul(parse_count(text.substr(0, text.size() - 1)), kKiB) : parse_count(text);
}

Resolution parse_resolution(std::string_view text) {
  const Shape sides = parse_shape(replaced(lowercase(text), "px", ""));
  if (sides.empty() || sides.size() > 3 || std::ranges::min(sides) == 0)
    throw Error(fmt::format("`{}` is not a resolution", text), "write 512, HEIGHTxWIDTH, or DEPTHxHEIGHTxWIDTH");
  if (sides.size() == 3) return {sides[1], sides[2], sides[0]};
  return {sides.front(), sides.back()};
}

Strings sweep_items(std::string_view text, bool are_lengths) {
  // Judged: a sweep of lengths or sides starts no lower.
  constexpr std::uint64_t kShortest = 32;
  const Strings items = split(trimmed(text), ',');
  const auto is_group = [](const std::string& item) { return item.size() == 3 && all_digits(item); };
  if (items.size() < 2 || items.size() > 3 || items[0].size() > 3 || !all_digits(items[0]) ||
      !std::all_of(items.begin() + 1, items.end(), is_group))
    return items;
  const std::string digits = replaced(std::string(trimmed(text)), ",", "");
  const std::uint64_t number = std::stoull(digits);
  const bool has_leading_zero =
      std::any_of(items.begin() + 1, items.end(), [](const std::string& item) { return item.starts_with('0'); });
  const bool is_round = are_lengths && std::stoull(items[0]) < kShortest && (number % 512 == 0 || number % 100 == 0);
  if (!has_leading_zero && !is_round && !std::has_single_bit(number)) return items;
  throw Error(fmt::format("`{}` could be one number or a list", trimmed(text)),
              fmt::format("write {} for the number, or put a space after each comma of a list", digits));
}

Values parse_values(std::string_view text) {
  Values values;
  for (const std::string& item : items_of(text)) {
    const auto [number, rest] = number_and_unit(item);
    if (!one_of(rest, {"true", "false"}) && (!std::isfinite(number) || !rest.empty()))
      throw Error(fmt::format("`{}` is not a number", item), "write a number, true or false");
    values.push_back(rest.empty() ? number : static_cast<double>(rest == "true"));
  }
  return values;
}

std::pair<std::string, std::string> parse_assignment(std::string_view text) {
  const std::size_t mark = contains(text, "=") ? text.rfind('=') : text.rfind(':');
  if (mark == std::string_view::npos || mark == 0)
    throw Error(fmt::format("`{}` has no name", text), "write NAME=VALUE");
  return {std::string(trimmed(text.substr(0, mark))), std::string(text.substr(mark + 1))};
}

}  // namespace onnx_mem
