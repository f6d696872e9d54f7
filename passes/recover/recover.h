#pragma once

#include "analyzer/ir/graph.h"

namespace onnx_mem {

enum class AttentionKind : std::uint8_t { Auto, Fused, Math };
enum class BatchNormChoice : std::uint8_t { Auto, Restore, Keep };
enum class ActivationChoice : std::uint8_t { Auto, InPlace, Copy };

struct RecoverOptions {
  AttentionKind attention = AttentionKind::Auto;
  BatchNormChoice batchnorm = BatchNormChoice::Auto;
  ActivationChoice activations = ActivationChoice::Auto;
  Strings dropout;  // globs of the modules that a Dropout follows
};

// Rebuilds the framework's operators from what the exporter made of them, and marks parameters with requires_grad.
Graph recover(Graph graph, const RecoverOptions& options);

// The steps of recover(), in its order.
void mark_parameters(Graph& graph);
void fuse_layers(Graph& graph, bool only_framework_operators);
void recover_attention(Graph& graph, AttentionKind kind);
void restore_batch_norm(Graph& graph, BatchNormChoice choice);
void add_dropout(Graph& graph, const Strings& patterns);

std::int64_t count_parameters(const Graph& graph);  // the elements of the weights that require a gradient

}  // namespace onnx_mem
