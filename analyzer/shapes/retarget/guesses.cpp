#include "analyzer/shapes/retarget/guesses.h"

#include <algorithm>

namespace onnx_mem {

std::size_t Guesses::choose(Place place, std::size_t count) {
  if (const auto known = chosen_.find(place); known != chosen_.end()) return std::min(known->second, count - 1);
  if (std::ranges::none_of(open_, [&](const auto& entry) { return entry.first == place; }))
    open_.emplace_back(place, count);
  return 0;
}

std::vector<Guesses> Guesses::variants() const {
  std::vector<Guesses> variants;
  Guesses usual;
  usual.chosen_ = chosen_;
  for (const auto& [place, count] : open_) {
    for (std::size_t index = 1; index < count; ++index) variants.emplace_back(usual).chosen_[place] = index;
    usual.chosen_[place] = 0;
  }
  return variants;
}

}  // namespace onnx_mem
