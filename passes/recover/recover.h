#pragma once

#include <set>

#include "passes/pass.h"
#include "passes/recipe.h"

// Rebuilds the framework's operators from what the exporter made of them. Each pass first finds its facts on a graph
// that it does not change, and then rewrites the graph from those alone.
namespace onnx_mem {

Passes recovery_passes(const Graph& shaped, const RecoverOptions& options);

// The passes of that list, in its order.
Pass recover_splits();
Pass mark_parameters();
Pass hold_unread_weights();
Pass drop_python_arithmetic();
Pass recover_keras_layers(BatchNormChoice choice);
Pass recover_attention(AttentionKind kind);
// `faithful`: a pattern that the file shows to be written out by hand stays as it is.
Pass fuse_layers(bool faithful);
Pass restore_batch_norm(BatchNormChoice choice);
Pass restore_unit_scales();
Pass mark_in_place_activations(ActivationChoice choice);
Pass add_dropout(Strings patterns);

void insert_dropout(Graph& graph, const std::set<int>& after);  // these steps
std::int64_t count_parameters(const Graph& graph);              // the elements of the weights that train, or are frozen

}  // namespace onnx_mem
