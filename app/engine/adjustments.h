#pragma once

#include "app/engine/request.h"

// The changes that advice is made of.
namespace onnx_mem {

// One changed setting: as it is shown, and as it is made.
struct Adjustment {
  Setting setting;
  std::string value;  // empty for a switch
  std::function<void(Request&)> apply;
};
using Adjustments = std::vector<Adjustment>;

Adjustment to(Precision precision);
Adjustment to(Remat remat);
Adjustment to(Optimizer optimizer);
Adjustment to(Resolution size);
Adjustment to(ZeroGrad zero_grad);
Adjustment to(const Measurement& measurement);
Adjustment to(Base base);
Adjustment to(Shard shard);
Adjustment to(const Device& device);
Adjustment to_batch(std::int64_t batch);
Adjustment to_tokens(std::int64_t tokens);
Adjustment to_accumulate(std::int64_t count);
Adjustment to_adapters(std::int64_t rank);
Adjustment to_loss_chunks(std::int64_t count);
Adjustment to_replicas(std::int64_t count);
Adjustment to_train_only(const std::string& path);
Adjustment to_expand_segments();

// The same changes in Keras, as far as it has words for them.
Strings keras_code(const Adjustments& adjustments, const Device& device);

}  // namespace onnx_mem
