#include "runtimes/onnxruntime/session.h"

#include "runtimes/onnxruntime/optimize/optimizers.h"
#include "runtimes/onnxruntime/plan.h"
#include "runtimes/onnxruntime/scratch.h"

namespace onnx_mem::ort {
namespace {

using enum OpId;

// Measured with ONNX Runtime 1.32: the pages of the library that a session touches, and what it keeps for each node
// and tensor of the file.
constexpr Bytes kLibraryPages = 11 * kMiB;
constexpr Bytes kForEachTensor = 4 * kKiB;

void optimize(Editor& editor, const Deployment& deployment) {
  const bool on_cpu = editor.on_cpu();
  expand_functions(editor);
  simplify(editor);
  fuse_matmul_add(editor);
  fuse_layer_norms(editor);
  fuse_quantized_groups(editor);
  push_transposes(editor);
  if (on_cpu) {
    widen_halves(editor);
    fuse_integer_products(editor);
    fuse_activations(editor);
  }
  fuse_transformer_layers(editor);
  if (!on_cpu) return;
  block_channels(editor, deployment.avx512);
  if (!deployment.avx512 && std::ranges::count(editor.by_index(), NchwcConv, &Node::op) > 0) {
    editor.graph().facts.record(
        {Basis::Guess, "the CPU has AVX2. The range covers AVX-512, which pads channels to 16 (--session avx512)",
         Reading::Avx512, true});
  }
  put_channels_last(editor);
  fuse_convolution_sums(editor);
}

// The weights that a kernel of the CPU's provider copies into a layout of its own.
ShortList<std::size_t> prepacked_slots(const Editor& e, const Node& node) {
  if (one_of(node.op, {LSTM, GRU, OrtDynamicQuantizeLSTM})) return {1, 2};
  if (one_of(node.op, {QLinearConv, OrtQLinearConv, QLinearMatMul, OrtQGemm})) return {3};
  if (one_of(node.op, {ConvTranspose, OrtMatMulNBits, OrtAttention, OrtQAttention})) return {1};
  if (is_matrix_product(node.op) && e[node.input(1)].rank() == 2) return {1};
  return {};
}

void prepack(Editor& e) {
  std::vector<int> packed_uses(e.graph().tensors.size());
  for (const Node& node : e.by_index()) {
    for (const std::size_t slot : prepacked_slots(e, node)) {
      const TensorId id = node.input(slot);
      if (!e.is_constant(id)) continue;
      e.weights().prepack(id, one_of(node.op, {ConvTranspose, QLinearConv, OrtQLinearConv}));
      if (++packed_uses[index_of(id)] == e.uses(id)) e.weights().release(id);
    }
  }
}

// A run reads all of the external data that is left, except in a table, of which it reads some rows.
Bytes read_external_data(Editor& e) {
  Bytes tables = 0;
  std::vector<bool> is_table(e.graph().tensors.size());
  for (const Node& node : e.by_index()) {
    for (std::size_t slot = 0; slot < node.inputs.size(); ++slot) {
      const TensorId id = node.inputs[slot];
      if (id == TensorId::None) continue;
      const bool looks_up =
          one_of(node.op, {Gather, OrtGatherBlockQuantized}) ? slot == 0 : node.op == OrtEmbedLayerNormalization;
      if (looks_up) {
        is_table[index_of(id)] = true;
      } else {
        e.weights().read(id);
      }
    }
  }
  for (std::size_t index = 0; index < is_table.size(); ++index) {
    if (is_table[index] && e.weights().is_unread(static_cast<TensorId>(index)))
      tables += e.graph().tensors[index].bytes();
  }
  return tables;
}

Bytes weights_in_use(const Editor& e) {
  Bytes total = 0;
  for (std::size_t index = 0; index < e.graph().tensors.size(); ++index) {
    const auto id = static_cast<TensorId>(index);
    if (e.uses(id) > 0 && e.is_constant(id)) total = checked_add(total, e[id].bytes());
  }
  return total;
}

void create(Graph& graph, Provider provider, const Deployment& deployment) {
  auto session = std::make_shared<LoadedSession>();
  session->deployment = deployment;
  session->bookkeeping = kLibraryPages + (kForEachTensor * std::ssize(graph.tensors));
  Editor editor(graph, provider, deployment.external_data);
  optimize(editor, deployment);
  if (editor.on_cpu()) {
    if (deployment.prepacking) prepack(editor);
    session->tables_on_disk = read_external_data(editor);
    session->weights = weights_in_use(editor);
    session->log = std::move(editor.weights().log);
    session->in_arena = std::move(editor.weights().in_arena);
    if (graph.file->file_bytes < editor.weights().in_file() / 2) {
      graph.facts.record(Basis::Guess,
                         "the weights are absent, and taken to lie inside the file; add --session external-data if "
                         "they lie beside it");
    }
  }
  plan_buffers(editor);
  session->precedes_result = add_scratch(graph, provider);
  session->has_half_convolutions = std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return is_convolution(node.op) && node.output(0) != TensorId::None &&
           graph[node.outputs[0]].dtype != DType::Float32;
  });
  graph.particulars = std::move(session);
}

}  // namespace

const Heaps& LoadedSession::heaps() const {
  std::call_once(replayed_, [&] { heaps_ = replay_loading(log); });
  return heaps_;
}

const LoadedSession& session_of(const std::shared_ptr<const Particulars>& particulars) {
  static const LoadedSession kEmpty;
  return particulars ? dynamic_cast<const LoadedSession&>(*particulars) : kEmpty;
}

Pass create_session(Provider provider, Deployment deployment) {
  return {"session", "final types", "ONNX Runtime's nodes in its order, with their buffers and their scratch",
          [provider, deployment](Graph& graph) { create(graph, provider, deployment); }};
}

}  // namespace onnx_mem::ort
