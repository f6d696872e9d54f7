#pragma once

#include <optional>
#include <vector>

#include "analyzer/ir/attributes.h"
#include "analyzer/ir/facts.h"
#include "passes/choices.h"

namespace onnx_mem {

// What the user knows of the model that its export may not show.
struct RecoverOptions {
  AttentionKind attention = AttentionKind::Auto;
  BatchNormChoice batchnorm = BatchNormChoice::Auto;
  ActivationChoice activations = ActivationChoice::Auto;
  Strings dropout;  // globs of the modules that a Dropout follows
  bool operator==(const RecoverOptions&) const = default;
};

// The parameters whose name or module matches a glob.
struct ParameterGroup {
  std::string match;
  bool trains = true;
  bool operator==(const ParameterGroup&) const = default;
};

struct StepOptions {
  Optimizer optimizer = Optimizer::AdamW;
  bool accumulates = false;  // gradients outlive the step
  bool weight_decay = true;
  bool ema = false;
  bool data_parallel = false;       // gradients are copied into buckets, to be summed across replicas
  std::int64_t notebook_cards = 0;  // that one process drives with nn.DataParallel, which has no buckets
  ZeroGrad zero_grad = ZeroGrad::Auto;
  Loop loop = Loop::Own;
  bool operator==(const StepOptions&) const = default;
};

// The nodes at positions [first, last], as one torch.utils.checkpoint call.
struct Segment {
  int first = 0;
  int last = 0;
  Strings modules;  // empty in a graph without module names
  std::string first_tensor;
  std::string last_tensor;
  bool reentrant = false;  // only a model's own checkpoints are
  bool operator==(const Segment&) const = default;
};
using Plan = std::vector<Segment>;

// LoRA, as peft applies it.
struct Adapters {
  std::int64_t rank = 0;  // none
  Strings targets;        // or else every linear layer but the output head
  bool operator==(const Adapters&) const = default;
};

struct Parallel {
  Shard shard = Shard::None;
  std::int64_t replicas = 1;  // that share the state; 1 without sharding
  bool offloads_optimizer = false;
  bool operator==(const Parallel&) const = default;
};

struct Training {
  static constexpr std::int64_t kListedHeads = -1;  // as many as the file lists the parameters of

  // A later group outranks an earlier one. If every group trains, all other parameters are frozen.
  std::vector<ParameterGroup> groups;
  BufferChoice buffers = BufferChoice::Auto;
  std::optional<Loss> loss;               // or else the file's own, or cross-entropy
  std::optional<std::int64_t> aux_heads;  // outputs like the first that only training makes
  std::int64_t loss_chunks = 1;
  std::optional<std::int64_t> boxes;  // the most in one image, for a detector
  UsualDropout usual_dropout = UsualDropout::Auto;
  Adapters adapters;
  std::optional<double> adapter_dropout;  // its probability
  Kbit kbit = Kbit::Auto;
  Parallel parallel;
  StepOptions step;
  bool operator==(const Training&) const = default;
};

// How a model is stored for ONNX Runtime, and the options of its session.
struct Deployment {
  enum class Arena : std::uint8_t { Doubling, Exact, Off };
  bool external_data = false;  // also where the file has its weights inside
  Arena arena = Arena::Doubling;
  bool memory_pattern = true;
  bool prepacking = true;
  bool avx512 = false;  // the host's CPU has it
  bool operator==(const Deployment&) const = default;
};

// Everything that decides which graph is built from a model of a given size. Recipes compare by value, so a cache or
// a baseline that is keyed by one cannot miss a field.
struct Recipe {
  Mode mode = Mode::Inference;
  Precision precision = Precision::Native;
  Base base = Base::Native;      // how frozen weights are stored
  bool packs_as_config = false;  // they are quantized as a pretrained model's config says
  bool as_float16 = false;       // bfloat16 weights are loaded in float16
  Batches batches = Batches::Auto;
  bool serves = false;  // inference keeps a cache of keys and values
  Release release = Release::Auto;
  RecoverOptions recovery;
  Training training;
  Deployment deployment;
  bool reuse = true;
  bool reorder = false;
  Remat remat = Remat::None;
  std::optional<Bytes> budget;
  Plan plan;  // what `remat` came to

  [[nodiscard]] bool trains() const { return mode == Mode::Train; }
  [[nodiscard]] bool has_packed_base() const { return packs_as_config || base == Base::Nf4 || base == Base::Int8; }
  // Whether it asks for what only PyTorch's libraries for large models do.
  [[nodiscard]] bool is_for_large_models() const {
    return base != Base::Native || packs_as_config || serves || training.adapters != Adapters() ||
           training.parallel != Parallel() || training.loss_chunks > 1;
  }
  void add_group(ParameterGroup group);  // groups that train stay after those that do not
  [[nodiscard]] Recipe with(Reading reading) const;
  bool operator==(const Recipe&) const = default;
};

}  // namespace onnx_mem
