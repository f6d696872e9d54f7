#include "runtimes/pytorch/eager.h"

#include <algorithm>
#include "passes/base.h"
#include "passes/padding.h"
#include "passes/recover/habits.h"
#include "passes/serving.h"
#include "passes/training/training.h"
#include "passes/written_attention.h"
#include "runtimes/pytorch/gradient_sums.h"
#include "runtimes/pytorch/keras.h"
#include "runtimes/pytorch/loop.h"

namespace onnx_mem {

namespace {

void note_framework(Graph& graph) {
  if (habits_of(graph).from_pytorch || habits_of(graph).from_keras) return;
  graph.facts.record(Basis::Guess,
                     "not a PyTorch export: counted as the same layers in PyTorch, with norms and activations fused");
}

Pass compute_in_half(const Cuda& cuda) {
  Pass pass = assign_types(Precision::Bf16, cuda);
  pass.run = [cuda](Graph& graph) {
    const auto is_half_weight = [](const Tensor& tensor) {
      return tensor.stored() && tensor.rank() > 1 && is_half(tensor.dtype);
    };
    assign_types(std::ranges::any_of(graph.tensors, is_half_weight) ? Precision::Native : Precision::Bf16, cuda)
        .run(graph);
  };
  return pass;
}

}  // namespace

Passes eager_passes(const Recipe& recipe, const Cuda& cuda) {
  const bool trains = recipe.trains();
  Passes passes{{"framework", "a recovered graph", "a fact, if its layers are another framework's", note_framework}};
  if (recipe.as_float16) passes.push_back(load_as_float16());
  passes.push_back(cover_padding(recipe.batches));
  // Serving finds the cache at the Attention nodes, so they have to last until then.
  const bool writes_out = recipe.recovery.attention == AttentionKind::Written;
  const Pass write_out = write_out_attention(Basis::User, "attention is written out and keeps its scores");
  if (writes_out && !recipe.serves) passes.push_back(write_out);
  if (trains)
    passes.insert(passes.end(),
                  {cover_dropout(recipe), drop_replaced_loss(recipe.training), choose_trained(recipe.training)});
  const Training& training = recipe.training;
  const Precision precision = precision_beside(recipe.base, recipe.precision);
  // Sharded, mixed precision is no autocast: the whole model is gathered in 16 bits.
  const bool keeps_master = training.parallel.shard != Shard::None && precision == Precision::Amp;
  if (recipe.base != Base::Native || recipe.packs_as_config) passes.push_back(store_base(recipe));
  passes.push_back(keeps_master ? compute_in_half(cuda) : assign_types(precision, cuda));
  if (recipe.has_packed_base()) passes.push_back(quantize_base(recipe));
  if (training.adapters.rank > 0)
    passes.push_back(add_adapters(training, precision == Precision::Amp && !keeps_master));
  if (recipe.serves) passes.push_back(keep_cache(false));
  if (writes_out && recipe.serves) passes.push_back(write_out);
  if (trains) passes.push_back(add_loss(training));
  passes.insert(passes.end(),
                {lay_out_views(trains, cuda), run_as_keras(trains), record_autograd(trains), hold_variables()});
  if (trains) passes.insert(passes.end(), {add_backward(recipe.plan, training.step), sum_gradients_in_place()});
  if (training.parallel.shard != Shard::None) passes.push_back(shard_state(training.parallel, keeps_master));
  if (training.parallel.offloads_optimizer) passes.push_back(offload_optimizer());
  if (!trains) return passes;
  Passes around_step{cover_label_assignment(training), carry_over(training.step)};
  if (training.step.notebook_cards > 0) around_step.push_back(gather_on_first_card(recipe));
  for (Pass& pass : around_step) {
    pass.stage = passes.back().stage;
    passes.push_back(std::move(pass));
  }
  return passes;
}

}  // namespace onnx_mem
