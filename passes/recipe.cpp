#include "passes/recipe.h"

#include <algorithm>

namespace onnx_mem {

void Recipe::add_group(ParameterGroup group) {
  std::vector<ParameterGroup>& groups = training.groups;
  const auto place = std::ranges::upper_bound(groups, group.trains, {}, &ParameterGroup::trains);
  groups.insert(place, std::move(group));
}

Recipe Recipe::with(Reading reading) const {
  Recipe other = *this;
  switch (reading) {
    case Reading::MathAttention:
      other.recovery.attention = AttentionKind::Math;
      break;
    case Reading::FusedAttention:
      other.recovery.attention = AttentionKind::Fused;
      break;
    case Reading::NoBatchNorm:
      other.recovery.batchnorm = BatchNormChoice::Keep;
      break;
    case Reading::CopyingActivations:
      other.recovery.activations = ActivationChoice::Copy;
      break;
    case Reading::MaskedAttention:
      other.recovery.attention = AttentionKind::Masked;
      break;
    case Reading::WrittenAttention:
      other.recovery.attention = AttentionKind::Written;
      break;
    case Reading::MoreBatchNorm:
      other.recovery.batchnorm = BatchNormChoice::Restore;
      break;
    case Reading::ListedHeads:
      other.training.aux_heads = Training::kListedHeads;
      break;
    case Reading::WithoutXla:  // these two are no matter of the recipe
    case Reading::WholeBatch:
      break;
    case Reading::UsualDropout:
      other.training.usual_dropout = UsualDropout::Yes;
      break;
    case Reading::NoAutocast:
      other.precision = Precision::Native;
      break;
    case Reading::Distributed:
      other.training.step.notebook_cards = 0;
      break;
    case Reading::Avx512:
      other.deployment.avx512 = true;
      break;
    case Reading::KbitPrepared:
      other.training.kbit = Kbit::Prepared;
      other.precision = Precision::Amp;
      break;
    case Reading::PaddedBatches:
      other.batches = Batches::Padded;
      break;
    case Reading::AdapterDropout:
      other.training.adapter_dropout = 0.05;
      break;
    case Reading::OlderPyTorch:
      other.release = Release::Older;
      break;
    case Reading::NewerPyTorch:
      other.release = Release::Newer;
      break;
    case Reading::TrainingBuffers:
      other.training.buffers = BufferChoice::Train;
      break;
  }
  return other;
}

}  // namespace onnx_mem
