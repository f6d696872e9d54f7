#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "analyzer/load/byte_source.h"
#include "analyzer/shapes/shaper.h"
#include "app/engine/scenario.h"

namespace onnx_mem {

// Judged: wider than the hidden state of any encoder.
constexpr std::int64_t kSmallestVocabulary = 16'000;

using Sources = std::vector<std::unique_ptr<ByteSource>>;

// One model, or the members of an ensemble, loaded once. Graphs are made on demand and kept for the batch sizes last
// used. Copies share those graphs, and each may work on a thread of its own.
class Session {
 public:
  // Exports a pretrained model again, for a length that its last export does not hold for.
  using Reopen = std::function<Sources(const SizeRequest&)>;

  Session(const Sources& sources, SizeRequest size, Reopen reopen = {});
  Session(std::string name, Graph model, SizeRequest size);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const SizeRequest& size() const { return size_; }
  [[nodiscard]] const BoundInputs& inputs() const { return inputs_; }
  [[nodiscard]] std::int64_t batch() const { return inputs_.batch().value_or(1); }
  void resize(SizeRequest size);
  void verify_passes() { verifies_ = true; }  // which debug builds always do

  // The request, with what the model says of its defaults.
  [[nodiscard]] Request adapted(Request request) const;
  [[nodiscard]] const Script* script() const { return members_.front().model->file->script.get(); }
  [[nodiscard]] std::shared_ptr<const Pretrained> pretrained() const;  // none for an ensemble
  bool is_language_model();  // it takes token ids, and gives logits over a vocabulary
  // The type of most of the weights: fp32, fp16, bf16, or else "native".
  [[nodiscard]] const std::string& native_precision() const { return native_precision_; }

  const Graph& shaped(std::int64_t batch);
  const Graph& recovered(std::int64_t batch, const RecoverOptions& options);
  // The scenario's graph as far as a stage. After the last, its liveness is the answer.
  Graph build(std::int64_t batch, const Scenario& scenario, Stage last = Stage::Compiled);
  // The first stage, which is kept since every plan starts from it. Valid until another graph is asked for.
  const Graph& forward(std::int64_t batch, const Scenario& scenario);

 private:
  struct Member {
    std::shared_ptr<const Graph> model;
    Shaper shaper{*model};
  };
  struct ForwardKey {
    std::int64_t batch;
    const Runtime* runtime;
    Recipe recipe;
    std::string device;
    bool operator==(const ForwardKey&) const = default;
  };
  struct Sized {
    std::mutex shaping;
    std::vector<Graph> members;
    std::optional<Graph> merged;
    std::mutex recovering;
    std::list<std::pair<RecoverOptions, Graph>> recovered;
  };
  struct Recent {
    std::int64_t batch;
    std::shared_ptr<Sized> sized;
  };
  // What any copy still holds, by batch.
  struct Store {
    std::mutex mutex;
    std::map<std::int64_t, std::weak_ptr<Sized>> sized;
  };
  static ForwardKey key_of(std::int64_t batch, const Scenario& scenario);
  void load(const Sources& sources);
  [[nodiscard]] std::string commonest_precision() const;
  Recent& recent(std::int64_t batch);
  Sized& sized(std::int64_t batch);
  Graph build_forward(std::int64_t batch, const Scenario& scenario, std::span<const Pass> passes);

  std::string name_;
  std::vector<Member> members_;
  Reopen reopen_;
  SizeRequest size_;
  BoundInputs inputs_;
  std::string native_precision_;
  std::shared_ptr<Store> store_;
  std::list<Recent> cache_;
  std::optional<std::pair<ForwardKey, std::shared_ptr<const Graph>>> forward_;
#ifdef NDEBUG
  bool verifies_ = false;
#else
  bool verifies_ = true;
#endif
};

}  // namespace onnx_mem
