// ONNX's own inference neither broadcasts nor checks an Einsum, and crashes on ellipses of unequal rank.
#include <absl/strings/ascii.h>

#include <algorithm>
#include <map>

#include "analyzer/ir/einsum.h"
#include "analyzer/ir/text.h"
#include "analyzer/shapes/rules/rules.h"

namespace onnx_mem {
namespace {

constexpr char kEllipsis = '.';

// A term with its ellipsis as one character.
std::string compact_term(const Op& op, std::string term) {
  if (const std::size_t dots = term.find("..."); dots != std::string::npos) term.erase(dots, 2);
  const auto others = std::ranges::count_if(term, [](char letter) { return !absl::ascii_isalpha(letter); });
  const bool has_ellipsis = contains(op.attributes().text("equation"), "...") && contains(term, ".");
  if (others > (has_ellipsis ? 1 : 0))
    throw Error(fmt::format("its equation `{}` is malformed", op.attributes().text("equation")),
                "export the model again");
  return term;
}

// The axes that each letter, and the ellipsis, stand for.
using Sizes = std::map<char, Shape>;

void read_operand(const Op& op, const std::string& term, const Shape& shape, Sizes& sizes) {
  const std::int64_t spare = std::ssize(shape) - std::ssize(term);
  op.require(contains(term, ".") ? spare >= -1 : spare == 0, "the term `{}` does not match {}", term, shape);
  const auto* axis = shape.begin();
  for (const char letter : term) {
    const auto* end = axis + 1 + (letter == kEllipsis ? spare : 0);
    sizes[letter] = broadcast(op, sizes[letter], Shape(axis, end));
    axis = end;
  }
}

// Without an arrow, the result has the ellipsis and then the letters that occur once, in order.
std::string implied_result(const std::string& operands, const Sizes& sizes) {
  std::string term;
  for (const auto& [letter, size] : sizes) {
    if (letter == kEllipsis || std::ranges::count(operands, letter) == 1) term += letter;
  }
  return term;
}

}  // namespace

void einsum_rule(const Op& op) {
  const auto [equation, terms, result] = Equation(op.node());
  op.require(terms.size() == op.input_count(), "`{}` does not take {}", equation,
             counted(std::ssize(op.node().inputs), "input"));
  Sizes sizes;
  for (std::size_t slot = 0; slot < terms.size(); ++slot)
    read_operand(op, compact_term(op, terms[slot]), op.shape(slot), sizes);
  Shape shape;
  for (const char letter : result ? compact_term(op, *result) : implied_result(equation, sizes)) {
    op.require(letter == kEllipsis || sizes.contains(letter), "no operand of `{}` has the axis `{}`", equation, letter);
    shape.insert(shape.end(), sizes[letter].begin(), sizes[letter].end());
  }
  op.set(0, op.in(0).dtype, shape);
}

}  // namespace onnx_mem
