#include "analyzer/ir/facts.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace onnx_mem {
namespace {

constexpr std::size_t kListedNodes = 50;

}  // namespace

bool Facts::has(const std::string& statement) const {
  return std::ranges::find(facts_, statement, &Fact::statement) != facts_.end();
}

void Facts::record(Fact fact) {
  if (!fact.statement.empty() && !has(fact.statement)) facts_.push_back(std::move(fact));
}

void Facts::record_of_node(Basis basis, std::string statement) {
  const bool listed = facts_.size() < kListedNodes || has(statement);
  record(basis, listed ? std::move(statement) : "there are more assumptions about single nodes than are listed");
}

void Facts::record(const Facts& others) {
  for (const Fact& fact : others.facts_) record(fact);
}

std::vector<std::string> Facts::statements() const {
  std::vector<std::string> statements(facts_.size());
  std::ranges::transform(facts_, statements.begin(), &Fact::statement);
  return statements;
}

std::string_view name_of(Basis basis) {
  return std::array{"guess", "evidence", "hint", "user"}[static_cast<std::size_t>(basis)];
}

std::string how_to_choose(Reading reading) {
  switch (reading) {
    case Reading::MathAttention:
      return fmt::format("{} math", setting::kAttention);
    case Reading::FusedAttention:
      return fmt::format("{} fused", setting::kAttention);
    case Reading::NoBatchNorm:
      return fmt::format("{} keep", setting::kBatchnorm);
    case Reading::CopyingActivations:
      return fmt::format("{} copy", setting::kActivations);
    case Reading::MaskedAttention:
      return fmt::format("{} masked", setting::kAttention);
    case Reading::WrittenAttention:
      return fmt::format("{} written", setting::kAttention);
    case Reading::MoreBatchNorm:
      return fmt::format("{} restore", setting::kBatchnorm);
    case Reading::ListedHeads:
      return fmt::format("{} listed", setting::kAuxHeads);
    case Reading::WithoutXla:
      return fmt::format("{} tensorflow", setting::kRuntime);
    case Reading::OlderPyTorch:
      return fmt::format("{} 2.10", setting::kPyTorch);
    case Reading::NewerPyTorch:
      return fmt::format("{} 2.16", setting::kPyTorch);
    case Reading::UsualDropout:
      return fmt::format("{} usual", setting::kDropout);
    case Reading::NoAutocast:
      return fmt::format("{} fp32", setting::kPrecision);
    case Reading::WholeBatch:
      return fmt::format("{} 1 and the batch of all cards", setting::kReplicas);
    case Reading::Distributed:
      return fmt::format("one card's name as {}, with {}", setting::kDevice, setting::kReplicas);
    case Reading::Avx512:
      return fmt::format("{} avx512", setting::kSession);
    case Reading::KbitPrepared:
      return fmt::format("{} prepared", setting::kKbit);
    case Reading::PaddedBatches:
      return fmt::format("{} padded", setting::kBatches);
    case Reading::AdapterDropout:
      return fmt::format("{} 0.05", setting::kLoraDropout);
    case Reading::TrainingBuffers:
      return fmt::format("{} train", setting::kBuffers);
  }
  return {};
}

}  // namespace onnx_mem
