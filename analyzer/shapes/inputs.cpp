#include "analyzer/shapes/inputs.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "analyzer/ir/error.h"
#include "analyzer/ir/limits.h"
#include "analyzer/ir/pretrained.h"
#include "analyzer/ir/text.h"

namespace onnx_mem {
namespace {

constexpr std::int64_t kUnbound = -1;
// Judged: an image has at most as many channels as RGBA, and no side that short.
constexpr std::int64_t kMostChannels = 4;
using Dims = std::vector<DeclaredDim>;

// Some exporters write one placeholder for every unknown dimension.
bool is_named(const DeclaredDim& dim) { return !dim.extent && !one_of(dim.symbol, {"", "?", "None", "*"}); }
bool is_channel_count(const DeclaredDim& dim) { return dim.extent && *dim.extent <= kMostChannels; }
bool channels_last(const Dims& dims) {
  return dims.size() >= 4 && is_channel_count(dims.back()) && !is_channel_count(dims[1]);
}

std::string to_text(const Dims& dims) {
  Strings parts;
  for (const DeclaredDim& dim : dims)
    parts.push_back(dim.extent ? std::to_string(*dim.extent) : is_named(dim) ? dim.symbol : "?");
  return fmt::format("[{}]", fmt::join(parts, ", "));
}

class Binder {
 public:
  Binder(const Graph& model, const SizeRequest& request) : model_(&model), request_(&request) {
    for (const TensorId id : model.inputs) {
      const Declared& declared = model.file->declared.at(id);
      names_.push_back(model[id].name.text());
      dims_.push_back(declared.dims.value_or(Dims()));
      TensorType type{.kind = declared.kind, .dtype = declared.dtype, .optional = declared.optional};
      for (const DeclaredDim& dim : dims_.back()) type.shape.push_back(dim.extent.value_or(kUnbound));
      bound_.types.push_back(type);
    }
    given_.resize(names_.size());
  }

  BoundInputs bind() {
    for (const NamedShape& input : request_->inputs) give(input);
    set_weights_aside();
    apply_resolution();
    apply_tokens();
    apply_symbols();
    apply_batch();
    follow_fixed_inputs();
    if (pretrained() != nullptr) follow_text();
    apply_example_sizes();
    require_everything_bound();
    if (pretrained() != nullptr) check_lengths();
    for (const auto& [name, values] : request_->values) give_values(find(name), values);
    return std::move(bound_);
  }

 private:
  [[nodiscard]] const Pretrained* pretrained() const { return model_->file->pretrained.get(); }
  Shape& shape(std::size_t input) { return bound_.types[input].shape; }
  [[nodiscard]] bool has_rank(std::size_t input) const {
    return model_->file->declared.at(model_->inputs[input]).dims.has_value();
  }

  [[nodiscard]] std::size_t find(const std::string& name) const {
    if (names_.empty())
      throw Error("the model has no inputs", fmt::format("leave out {} and {}", setting::kInput, setting::kValue));
    const auto found = name.empty() ? names_.begin() : std::ranges::find(names_, name);
    if (found != names_.end()) return static_cast<std::size_t>(found - names_.begin());
    throw Error(fmt::format("the model has no input `{}`", name),
                fmt::format("{}its inputs are {}", suggestion(name, names_), listing(names_)));
  }

  void give(const NamedShape& input) {
    const std::size_t index = find(input.name);
    TensorType& type = bound_.types[index];
    if (type.kind == Kind::Sequence) {
      type.elements.push_back({input.shape});
    } else if (given_[index]) {
      throw Error(fmt::format("input `{}` is given twice", names_[index]),
                  fmt::format("name each one, as in {} NAME:1x3x224x224", setting::kInput));
    } else if (has_rank(index) && input.shape.size() != dims_[index].size()) {
      throw Error(
          fmt::format("input `{}` is {}, but {} has {}", names_[index], to_text(dims_[index]),
                      onnx_mem::to_text(input.shape), counted(std::ssize(input.shape), "dimension")),
          fmt::format("give all {}, or use {} and {}", dims_[index].size(), setting::kBatch, setting::kResolution));
    } else {
      dims_[index].resize(input.shape.size());
      type.shape = in_model_layout(index, input.shape);
    }
    given_[index] = true;
  }

  // A weight has no batch and no sides. One whose size the user gives is data.
  void set_weights_aside() {
    for (std::size_t input = 0; input < dims_.size(); ++input) {
      if ((*model_)[model_->inputs[input]].role != Role::Weight || given_[input]) continue;
      bound_.weights.push_back(input);
      dims_[input].clear();
    }
    if (bound_.weights.empty()) return;
    bound_.notes.push_back(fmt::format("{}, such as `{}`, taken for weights; one that {} sizes is data",
                                       counted(std::ssize(bound_.weights), "input"), names_[bound_.weights.front()],
                                       setting::kInput));
  }

  Shape in_model_layout(std::size_t input, const Shape& given) {
    const Dims& dims = dims_[input];
    if (dims.size() != 4) return given;
    const bool last = channels_last(dims);
    const DeclaredDim& channels = dims[last ? 3 : 1];
    if (!is_channel_count(channels) || given[last ? 3 : 1] == channels.extent || given[last ? 1 : 3] != channels.extent)
      return given;
    const Shape turned =
        last ? Shape{given[0], given[2], given[3], given[1]} : Shape{given[0], given[3], given[1], given[2]};
    bound_.notes.push_back(fmt::format("input `{}` is channels-{}, so {} was read as {}", names_[input],
                                       last ? "last" : "first", onnx_mem::to_text(given), onnx_mem::to_text(turned)));
    return turned;
  }

  void apply_resolution() {
    for (std::size_t input = 0; input < dims_.size() && !bound_.height; ++input) {
      const Dims& dims = dims_[input];
      if (dims.size() < 4 || bound_.types[input].kind != Kind::Tensor) continue;
      // Beside token ids, a tensor of rank 4 is a cache, not an image.
      if (input > 0 && !is_channel_count(dims[1]) && !channels_last(dims)) continue;
      bound_.height = {input, dims.size() - (channels_last(dims) ? 3 : 2)};
      bound_.is_volume = dims.size() == 5;
    }
    if (!request_->resolution) return;
    if (pretrained() != nullptr && !pretrained()->resolution.empty()) {
      if (request_->resolution->sides() == pretrained()->resolution) return;
      throw Error(fmt::format("the model was exported for {} {}", setting::kResolution,
                              onnx_mem::to_text(pretrained()->resolution)),
                  "ask for one resolution at a time");
    }
    if (!bound_.height)
      throw Error(fmt::format("{} needs an image input, and the model has none", setting::kResolution),
                  fmt::format("use {} or {}", setting::kInput, setting::kDim));
    const Shape sides = request_->resolution->sides();
    if (sides.size() == 3 && !bound_.is_volume) {
      throw Error(
          fmt::format("{} {} is of a volume, but input `{}` is {}", setting::kResolution, onnx_mem::to_text(sides),
                      names_[bound_.height->input], to_text(dims_[bound_.height->input])),
          "write HEIGHTxWIDTH, without the channels");
    }
    const std::size_t first = bound_.height->input;
    const std::size_t axis = bound_.height->axis + 2 - sides.size();
    const auto plane = std::span(dims_[first]).subspan(axis, sides.size());
    for (std::size_t input = 0; input < dims_.size(); ++input) {
      // A second image or a mask of the same sides is resized too, unless its own shape is given.
      const bool alike = !given_[input] && bound_.types[input].kind == Kind::Tensor &&
                         dims_[input].size() == dims_[first].size() &&
                         std::ranges::equal(std::span(dims_[input]).subspan(axis, sides.size()), plane);
      if (input == first || alike) std::ranges::copy(sides, shape(input).begin() + axis);
    }
    for (std::size_t side = 0; side < sides.size(); ++side) set_extent(first, axis + side, sides[side]);
  }

  void find_token_axes() {
    for (std::size_t input = 0; input < dims_.size(); ++input) {
      const TensorType& type = bound_.types[input];
      if (type.kind != Kind::Tensor) continue;
      // Multiple choice has a sequence for each answer.
      const bool has_choices = dims_[input].size() == 3 && contains(names_[input], "ids");
      const bool holds_ids =
          (dims_[input].size() == 2 || has_choices) && one_of(name_of(type.dtype), {"int32", "int64"});
      if (holds_ids && !bound_.sequence) bound_.sequence = {input, dims_[input].size() - 1};
      const bool is_cache = dims_[input].size() == 4 && contains(lowercase(names_[input]), "past");
      if (is_cache && !bound_.past) bound_.past = {input, 2};
    }
    // Beside an image, integers of rank 2 are labels or sizes unless their name says otherwise.
    const bool follows_image = bound_.sequence && bound_.height && bound_.height->input < bound_.sequence->input;
    if (follows_image && !contains(names_[bound_.sequence->input], "ids")) bound_.sequence.reset();
  }

  void apply_tokens() {
    find_token_axes();
    if (request_->decodes && !bound_.past) {
      throw Error("the model takes no cache of keys and values, so it has no decode step",
                  "export it with its past, or serve it with prefill, which ends with the same cache");
    }
    if (!request_->tokens) return;
    if (!bound_.sequence) {
      throw Error(fmt::format("{} needs an input of token ids, and the model has none", setting::kTokens),
                  fmt::format("use {} or {}", setting::kInput, setting::kDim));
    }
    const std::int64_t all = *request_->tokens;
    const std::int64_t fresh = request_->decodes && bound_.past ? 1 : all;
    const Dims ids = dims_[bound_.sequence->input];
    for (std::size_t input = 0; input < dims_.size(); ++input) {
      const Dims& dims = dims_[input];
      if (bound_.types[input].kind != Kind::Tensor) continue;
      // A mask covers the cache too. Positions, and labels of the same length, follow the ids.
      const bool is_mask = bound_.past && dims.size() == 2 && contains(names_[input], "mask");
      const bool is_cache =
          bound_.past && dims.size() == 4 && dims[2] == dims_[bound_.past->input][2] && !dims[2].extent;
      const bool is_like_ids = dims == ids && !given_[input];
      if (is_mask) set_extent(input, 1, all);
      if (is_cache) set_extent(input, 2, all - fresh);
      if (!is_mask && (is_like_ids || input == bound_.sequence->input)) set_extent(input, bound_.sequence->axis, fresh);
    }
  }

  // It outranks a value for the dimension's name.
  void set_extent(std::size_t input, std::size_t axis, std::int64_t extent) {
    shape(input)[axis] = extent;
    if (const auto named = dim_values_.find(dims_[input][axis].symbol); named != dim_values_.end())
      named->second = extent;
  }

  template <typename Visit>
  void for_each_axis(Visit visit) {
    for (std::size_t input = 0; input < dims_.size(); ++input) {
      if (bound_.types[input].kind == Kind::Sequence) continue;
      for (std::size_t axis = 0; axis < dims_[input].size(); ++axis)
        visit(InputAxis{input, axis}, dims_[input][axis], shape(input)[axis]);
    }
  }

  void apply_symbols() {
    std::map<std::string, std::int64_t> symbols = dim_values_;
    Strings known;
    for_each_axis([&](InputAxis, const DeclaredDim& dim, const std::int64_t& extent) {
      if (!is_named(dim)) return;
      for (const std::string& term : terms_of(dim.symbol)) known.push_back(term);
      known.push_back(dim.symbol);
      if (extent != kUnbound) symbols.try_emplace(dim.symbol, extent);
    });
    std::ranges::sort(known);
    known.erase(std::ranges::unique(known).begin(), known.end());
    for (const auto& [symbol, extent] : request_->dims) {
      if (std::ranges::binary_search(known, symbol)) continue;
      throw Error(fmt::format("no input has a dimension `{}`", symbol),
                  known.empty() ? fmt::format("the model names none; use {}, {} or {}", setting::kInput,
                                              setting::kBatch, setting::kResolution)
                                : fmt::format("{}the dimensions are {}", suggestion(symbol, known), listing(known)));
    }
    for_each_axis([&](InputAxis, const DeclaredDim& dim, std::int64_t& extent) {
      if (!is_named(dim) || (extent != kUnbound && !request_->dims.contains(dim.symbol))) return;
      extent = symbols.contains(dim.symbol) ? symbols[dim.symbol] : sum_of(dim.symbol, symbols);
    });
  }

  static Strings terms_of(const std::string& symbol) {
    Strings terms;
    for (const std::string& term : split(symbol, '+')) terms.emplace_back(trimmed(term));
    return terms;
  }

  // "past_sequence_length + sequence_length"
  static std::int64_t sum_of(const std::string& symbol, const std::map<std::string, std::int64_t>& symbols) {
    std::int64_t sum = 0;
    for (const std::string& term : terms_of(symbol)) {
      const bool literal = all_digits(term) && term.size() < 10;
      if (!literal && !symbols.contains(term)) return kUnbound;
      sum = checked_add(sum, literal ? std::stoll(term) : symbols.at(term));
    }
    return sum;
  }

  void apply_batch() {
    if (const auto recorded = model_->file->listed_samples) {
      bound_.listed_samples = request_->batch.value_or(*recorded);
      return;
    }
    std::optional<InputAxis> lead;
    const auto says_batch = [](const DeclaredDim& dim) {
      return is_named(dim) && lowercase(dim.symbol).starts_with("batch");
    };
    for_each_axis([&](InputAxis at, const DeclaredDim& dim, const std::int64_t&) {
      if (!lead && says_batch(dim)) lead = at;
    });
    const bool by_name = lead.has_value();
    for_each_axis([&](InputAxis at, const DeclaredDim&, const std::int64_t&) {
      if (!lead && dims_[at.input].size() > 1) lead = at;
    });
    if (!lead) {
      if (request_->batch)
        throw Error(fmt::format("{} needs an input with a batch dimension, and the model has none", setting::kBatch),
                    fmt::format("use {} or {}", setting::kInput, setting::kDim));
      return;
    }
    const DeclaredDim first = dims_[lead->input][lead->axis];
    const std::int64_t was = bound_.extent(*lead);
    const std::int64_t batch = request_->batch.value_or(was);
    for_each_axis([&](InputAxis at, const DeclaredDim& dim, std::int64_t& extent) {
      const bool same_name =
          is_named(first) && dim.symbol == first.symbol && (by_name || at.axis == 0 || at.input != lead->input);
      const bool leading =
          at.axis == 0 && dims_[at.input].size() > 1 && dim.extent == first.extent && !(by_name && is_named(dim));
      if (!same_name && !leading && !says_batch(dim)) return;
      if (extent != was && extent != kUnbound && (given_[at.input] || !dim.extent)) return;
      if (batch != kUnbound) extent = batch;
      bound_.batch_axes.push_back(at);
    });
  }

  // In a fixed-size export, an input declared exactly as a resized one, such as an attention mask, is resized with it.
  void follow_fixed_inputs() {
    for (std::size_t input = 1; input < dims_.size(); ++input) {
      if (given_[0] && !given_[input] && bound_.types[input].kind == Kind::Tensor && dims_[input] == dims_[0])
        shape(input) = shape(0);
    }
  }

  // A decoder's labels are as long as the encoder's text, as far as the decoder's positions go.
  void follow_text() {
    if (!bound_.sequence || bound_.extent(*bound_.sequence) == kUnbound) return;
    const auto labels = static_cast<std::size_t>(std::ranges::find(names_, "labels") - names_.begin());
    if (labels == names_.size() || shape(labels).size() != 2 || shape(labels)[1] != kUnbound) return;
    const auto limit = pretrained()->limits.find("labels");
    shape(labels)[1] =
        std::min(bound_.extent(*bound_.sequence), limit != pretrained()->limits.end() ? limit->second.most : INT64_MAX);
  }

  void check_lengths() {
    for (std::size_t input = 0; input < names_.size(); ++input) {
      const auto limit = pretrained()->limits.find(names_[input]);
      if (limit == pretrained()->limits.end() || shape(input).empty()) continue;
      const std::int64_t length = shape(input).back();
      const auto [least, most] = limit->second;
      if (length > most) {
        throw Error(fmt::format("`{}` has {} tokens, and the model has only {} positions", names_[input], length, most),
                    fmt::format("use {} {} or fewer", setting::kTokens, most));
      }
      if (length < least) {
        throw Error(fmt::format("`{}` has {} tokens, and its image alone takes {}", names_[input], length, least - 1),
                    fmt::format("use {} {} or more, or a lower {}", setting::kTokens, least, setting::kResolution));
      }
    }
  }

  void apply_example_sizes() {
    const auto& sizes = model_->file->example_sizes;
    for_each_axis([&](InputAxis, const DeclaredDim& dim, std::int64_t& extent) {
      if (extent == kUnbound && sizes.contains(dim.symbol)) extent = sizes.at(dim.symbol);
    });
    if (!request_->tokens) return;
    for (const InputAxis at : bound_.batch_axes) {
      if (bound_.extent(at) == kUnbound) shape(at.input)[at.axis] = 1;
    }
  }

  void require_everything_bound() {
    Strings flags;
    std::set<std::string> said;
    std::string first;
    for (std::size_t input = 0; input < dims_.size(); ++input) {
      TensorType& type = bound_.types[input];
      const auto need = [&](const std::string& flag) {
        if (first.empty())
          first = fmt::format("input `{}`{}", names_[input], has_rank(input) ? " " + to_text(dims_[input]) : "");
        if (said.insert(flag).second) flags.push_back(flag);
      };
      if (type.kind == Kind::Map && !given_[input]) {
        type.shape = {1};
        bound_.notes.push_back(fmt::format("map input `{}` is counted with one entry; {} NAME:N sets the count",
                                           names_[input], setting::kInput));
      } else if (!given_[input] && (type.kind == Kind::Sequence || !has_rank(input))) {
        need(fmt::format("{} {}:SHAPE", setting::kInput, names_[input]));
      }
      if (type.kind == Kind::Sequence) type.shape.clear();
      if (type.dtype == DType::Undefined)
        throw Error(fmt::format("input `{}` has no element type", names_[input]), "export the model again");
      if (type.shape.size() > limits::kRank)
        throw Error(fmt::format("input `{}` is over the limit of rank {}", names_[input], limits::kRank));
      for (std::size_t axis = 0; axis < type.shape.size(); ++axis) {
        if (type.shape[axis] != kUnbound) continue;
        const DeclaredDim& dim = dims_[input][axis];
        const char* quote = contains(dim.symbol, " ") ? "'" : "";
        need(is_named(dim) ? fmt::format("{2} {0}{1}=N{0}", quote, dim.symbol, setting::kDim)
                           : fmt::format("{} {}:SHAPE", setting::kInput, names_[input]));
      }
    }
    if (!flags.empty())
      throw Error(fmt::format("{} has a dimension with no value", first), fmt::format("add {}", fmt::join(flags, " ")));
    for (const TensorType& type : bound_.types) static_cast<void>(type.bytes());
  }

  void give_values(std::size_t input, const Values& values) {
    TensorType& type = bound_.types[input];
    if (type.kind != Kind::Tensor || type.count() != std::ssize(values)) {
      throw Error(fmt::format("input `{}` has {}, but {} gives {}", names_[input], counted(type.count(), "element"),
                              setting::kValue, values.size()),
                  "separate the values with commas");
    }
    type.values = share(values);
  }

  const Graph* model_;
  const SizeRequest* request_;
  std::map<std::string, std::int64_t> dim_values_ = request_->dims;
  Strings names_;
  std::vector<Dims> dims_;
  std::vector<bool> given_;
  BoundInputs bound_;
};

}  // namespace

std::optional<std::int64_t> BoundInputs::batch() const {
  return batch_axes.empty() ? listed_samples : std::optional(extent(batch_axes.front()));
}

std::optional<Resolution> BoundInputs::resolution() const {
  if (!height) return std::nullopt;
  const auto [input, axis] = *height;
  return Resolution{extent(*height), extent({input, axis + 1}), is_volume ? extent({input, axis - 1}) : 0};
}

std::optional<std::int64_t> BoundInputs::tokens() const {
  if (!sequence) return std::nullopt;
  return extent(*sequence) + (past ? extent(*past) : 0);
}

BoundInputs bind_inputs(const Graph& model, const SizeRequest& request) { return Binder(model, request).bind(); }

BoundInputs at_exported_size(const Graph& model, BoundInputs inputs) {
  inputs.listed_samples = model.file->listed_samples;
  for (std::size_t input = 0; input < model.inputs.size(); ++input) {
    const Declared& declared = model.file->declared.at(model.inputs[input]);
    if (!declared.dims || declared.kind != Kind::Tensor) continue;
    TensorType& type = inputs.types[input];
    for (std::size_t axis = 0; axis < type.shape.size(); ++axis)
      type.shape[axis] = (*declared.dims)[axis].extent.value_or(type.shape[axis]);
    if (type.values && std::ssize(*type.values) != type.count()) type.values.reset();
  }
  return inputs;
}

}  // namespace onnx_mem
