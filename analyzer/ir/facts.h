#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "analyzer/ir/setting.h"

namespace onnx_mem {

// Where a fact comes from, by rising trust.
enum class Basis : std::uint8_t { Guess, Evidence, Hint, User };

// What the model may be instead, where a fact is in doubt.
enum class Reading : std::uint8_t {
  MathAttention,
  FusedAttention,
  NoBatchNorm,
  CopyingActivations,
  TrainingBuffers,
  MaskedAttention,
  WrittenAttention,
  MoreBatchNorm,
  ListedHeads,
  WithoutXla,
  OlderPyTorch,
  NewerPyTorch,
  UsualDropout,
  NoAutocast,
  WholeBatch,  // one card gets every replica's samples
  Distributed,
  Avx512,
  KbitPrepared,
  PaddedBatches,
  AdapterDropout,
};

// Something that an answer rests on.
struct Fact {
  Basis basis = Basis::Guess;
  std::string statement;  // as the report prints it; empty where the fact changes nothing
  std::optional<Reading> otherwise;
  bool widens_range = false;  // the other reading is plausible enough for the range to cover it
};

// Every fact that a graph was built on. A report's assumptions are these, and nothing else.
class Facts {
 public:
  void record(Fact fact);  // once, however often it is said
  void record(Basis basis, std::string statement) { record({basis, std::move(statement)}); }
  void record_of_node(Basis basis, std::string statement);  // only the first few are listed
  void record(const Facts& others);

  [[nodiscard]] const std::vector<Fact>& all() const { return facts_; }
  [[nodiscard]] std::vector<std::string> statements() const;

 private:
  [[nodiscard]] bool has(const std::string& statement) const;
  std::vector<Fact> facts_;
};

// A finding about a model. The only way to its value is to record it, so no rewrite can rest on one in silence.
template <typename T>
class Known {
 public:
  Known() = default;
  Known(T value, Fact fact) : value_(std::move(value)), fact_(std::move(fact)) {}

  [[nodiscard]] const Fact& fact() const { return fact_; }
  [[nodiscard]] const T& adopt(Facts& facts) const {
    facts.record(fact_);
    return value_;
  }

 private:
  T value_{};
  Fact fact_;
};

std::string_view name_of(Basis basis);
std::string how_to_choose(Reading reading);  // the setting and its value

}  // namespace onnx_mem
